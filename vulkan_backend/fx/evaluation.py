"""Evaluates an FX graph in eager PyTorch, on demand, holding only what is still to be read."""

from collections import Counter
from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from serialization.errors import InputError, first_line
from vulkan_backend.fx import nodes


class Evaluation:
    """One run of a graph. Calibration, the search for float32 values and the debugger extend it.

    Args:
        given: the values of the placeholders.
        inputs: how an error names them, such as "a calibration sample".
        sources: what these nodes read, in place of their arguments.
    """

    def __init__(
        self,
        module: GraphModule,
        given: Mapping[Node, Any],
        inputs: str = "these inputs",
        sources: Mapping[Node, list[Node]] | None = None,
    ) -> None:
        self.module, self.values, self.done = module, dict(given), set(given)
        self._inputs, self._sources = inputs, sources or {}

    @cached_property
    def readers(self) -> Counter[Node]:
        """For each node, how many of the calls that read it are still to be evaluated."""
        return Counter(s for node in self.module.graph.nodes for s in self._sources_of(node))

    def results(self) -> list[Any]:
        return list(nodes.leaves(map_arg(self.module.graph.output_node().args[0], self.value)))

    def value(self, wanted: Node) -> Any:
        """The node's value, or None if it was dropped after its last reader."""
        pending = [wanted] if wanted.graph is self.module.graph else []
        while pending:
            node = pending[-1]
            missing = [source for source in self._sources_of(node) if source not in self.done]
            if missing:
                pending += reversed(missing)
            elif pending.pop() not in self.done:
                self.settle(node, self.compute(node))
        return self.values.get(wanted)

    def settle(self, node: Node, value: Any) -> None:
        """Record a node's value, and drop those of which it was the last reader."""
        self.values[node] = value
        self.done.add(node)
        for source in self._sources_of(node):
            self.readers[source] -= 1
            if not self.readers[source]:
                del self.values[source]

    def compute(self, node: Node) -> Any:
        if node.op == "get_attr":
            return getattr(self.module, str(node.target))
        args, kwargs = map_arg((node.args, node.kwargs), self.values.__getitem__)
        return self.call(node, list(args), kwargs)

    def call(self, node: Node, args: list[Any], kwargs: dict[str, Any]) -> Any:
        # Eager kernels may choose other strides than tracing expected.
        target = torch.reshape if node.target is torch.ops.aten.view.default else node.target
        try:
            return target(*args, **kwargs)
        except (RuntimeError, IndexError, ValueError) as error:
            raise self.failure(node, error) from error

    def failure(self, node: Node, error: Exception) -> InputError:
        place = nodes.origin(node)
        return InputError(f"the model fails in {place} on {self._inputs}: {first_line(error)}")

    def _sources_of(self, node: Node) -> Iterable[Node]:
        return self._sources.get(node, node.all_input_nodes)
