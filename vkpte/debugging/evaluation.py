"""Evaluate an FX graph in eager PyTorch, on demand, holding only what is still to be read."""

import contextlib
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from serialization import InputError
from serialization.errors import first_line
from vulkan_backend.fx import nodes
from vulkan_backend.quantise.threads import one_thread

Rewrite = Callable[[list[Any]], None]
"""Changes a call's positional arguments before it runs."""


_THREADED_ELEMENTS = 1 << 22


class Evaluation:
    def __init__(
        self, module: GraphModule, given: Mapping[Node, Any], rewrites: Mapping[Node, Rewrite]
    ) -> None:
        self._module, self._rewrites = module, rewrites
        self._values = dict(given)
        self._done = set(given)
        self._readers = {node: len(node.users) for node in module.graph.nodes}

    def value(self, wanted: Node) -> Any:
        """None if every reader of the node has been evaluated already."""
        pending = [wanted]
        while pending:
            node = pending[-1]
            missing = [source for source in node.all_input_nodes if source not in self._done]
            if missing:
                pending += reversed(missing)
            elif pending.pop() not in self._done:
                self._evaluate(node)
        return self._values.get(wanted)

    def replace(self, node: Node, values: torch.Tensor) -> None:
        """Later calls read `values` instead. A view follows its base, and is left alone."""
        base = node.args[0] if nodes.is_getitem(node) else node
        if node in self._values and not getattr(nodes.overload(base), "is_view", False):
            # With the same strides, which the views that follow rely on.
            with _threads_for([values]):
                self._values[node] = torch.empty_like(self._values[node]).copy_(values)

    def _evaluate(self, node: Node) -> None:
        if node.op == "get_attr":
            self._values[node] = getattr(self._module, str(node.target))
        else:
            args, kwargs = map_arg((node.args, node.kwargs), self._values.__getitem__)
            self._values[node] = self._call(node, list(args), kwargs)
        self._done.add(node)
        for source in node.all_input_nodes:
            self._readers[source] -= 1
            if not self._readers[source]:
                del self._values[source]

    def _call(self, node: Node, args: list[Any], kwargs: dict[str, Any]) -> Any:
        if node in self._rewrites:
            self._rewrites[node](args)
        # Eager kernels may choose other strides than tracing expected.
        target = torch.reshape if node.target is torch.ops.aten.view.default else node.target
        try:
            with torch.no_grad(), _threads_for(args):
                return target(*args, **kwargs)
        except (RuntimeError, IndexError, ValueError) as error:
            raise InputError(
                f"the model fails in {nodes.origin(node)} on these inputs: {first_line(error)}"
            ) from error


def _threads_for(args: list[Any]) -> contextlib.AbstractContextManager[None]:
    """After a short call torch's threads spin, which starves a driver that runs on the CPU."""
    size = sum(arg.numel() for arg in args if isinstance(arg, torch.Tensor))
    return contextlib.nullcontext() if size >= _THREADED_ELEMENTS else one_thread()
