"""Evaluate an FX graph in eager PyTorch, on demand, holding only what is still to be read."""

import contextlib
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_arg

from serialization import InputError
from serialization.errors import first_line
from vulkan_backend.compat import schemas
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
        self._flows: dict[Node, _Flow] = {}
        self._entered: set[Hashable] = set()

    def enter(self, graph: Graph, part: Hashable) -> "Evaluation | None":
        """The evaluation of `graph` in which `part` of it runs next, or None if there is none.

        The graph is this one, or the body of a branch or a loop at any depth. A loop moves on to
        its next turn when a part comes again, or when this turn does not reach the graph.
        """
        if graph is self._module.graph:
            is_new = part not in self._entered
            self._entered.add(part)
            return self if is_new else None
        node = self._owner_of(graph)
        if node is None or node in self._done:
            return None
        flow = self._flow(node)
        while flow.turn:
            if found := flow.turn.enter(graph, part):
                return found
            if node.target.name() == "cond":
                break
            flow.advance()
        return None

    def results(self) -> list[Any]:
        results = self._module.graph.output_node().args[0]
        return [self.value(r) if isinstance(r, Node) else r for r in nodes.leaves(results)]

    def value(self, wanted: Node) -> Any:
        """None if every reader of the node has been evaluated already."""
        if wanted.graph is not self._module.graph:
            return None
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
        elif is_flow(node):
            self._values[node] = self._flow(node).finish()
            del self._flows[node]
        else:
            args, kwargs = map_arg((node.args, node.kwargs), self._values.__getitem__)
            self._values[node] = self._call(node, list(args), kwargs)
        self._done.add(node)
        for source in node.all_input_nodes:
            self._readers[source] -= 1
            if not self._readers[source]:
                del self._values[source]

    def _owner_of(self, graph: Graph) -> Node | None:
        """The branch or loop among this graph's calls that `graph` lies in."""
        for source in self._module.graph.find_nodes(op="get_attr"):
            body = getattr(self._module, str(source.target))
            if isinstance(body, GraphModule) and any(
                part.graph is graph for part in nodes.graph_modules(body)
            ):
                return next(filter(is_flow, source.users), None)
        return None

    def _flow(self, node: Node) -> "_Flow":
        if node not in self._flows:
            self._flows[node] = _Flow(node, map_arg(node.args, self.value), self._rewrites)
        return self._flows[node]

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


class _Flow:
    """A `cond`, `map` or `scan` under way. A branch has one turn."""

    def __init__(self, node: Node, args: Any, rewrites: Mapping[Node, Rewrite]) -> None:
        self._node, self._args, self._rewrites = node, args, rewrites
        self._results: list[Any] = []
        self._turns = self._each_turn()
        self.advance()

    def advance(self) -> None:
        self.turn = next(self._turns, None)

    def finish(self) -> list[Any]:
        while self.turn:
            self.advance()
        return self._results

    def _each_turn(self) -> Iterator[Evaluation]:
        kind, args = self._node.target.name(), self._args
        if kind == "cond":
            yield (turn := self._start(args[1] if args[0] else args[2], args[3]))
            self._results = turn.results()
            return
        body, carried, stacks, others = args if kind == "scan" else (args[0], [], *args[1:])
        rows = []
        for items in zip(*stacks, strict=True):
            yield (turn := self._start(body, [*carried, *items, *others]))
            results = turn.results()
            carried = results[: len(carried)]
            rows.append(results[len(carried) :])
        stacked = [torch.stack(column) for column in zip(*rows, strict=True)]
        self._results = [*carried, *stacked] if rows else self._node.target(*args)

    def _start(self, body: GraphModule, operands: Any) -> Evaluation:
        given = dict(zip(body.graph.find_nodes(op="placeholder"), operands, strict=True))
        return Evaluation(body, given, self._rewrites)


def is_flow(node: Node) -> bool:
    return schemas.is_control_flow(node.target) and node.target.name() in (
        "cond",
        "map_impl",
        "scan",
    )


def _threads_for(args: list[Any]) -> contextlib.AbstractContextManager[None]:
    """After a short call torch's threads spin, which starves a driver that runs on the CPU."""
    size = sum(arg.numel() for arg in args if isinstance(arg, torch.Tensor))
    return contextlib.nullcontext() if size >= _THREADED_ELEMENTS else one_thread()
