"""Evaluates a graph in step with a device, into its branches and through each turn of its loops."""

import contextlib
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_arg

from vulkan_backend.compat import schemas
from vulkan_backend.fx import nodes
from vulkan_backend.fx.evaluation import Evaluation
from vulkan_backend.quantise.blocks import one_thread

Rewrite = Callable[[list[Any]], None]
"""Changes a call's positional arguments before it runs."""


_THREADED_ELEMENTS = 1 << 22


class SteppedEvaluation(Evaluation):
    def __init__(
        self, module: GraphModule, given: Mapping[Node, Any], rewrites: Mapping[Node, Rewrite]
    ) -> None:
        super().__init__(module, given)
        self._rewrites = rewrites
        self._flows: dict[Node, _Flow] = {}
        self._entered: set[Hashable] = set()

    def enter(self, graph: Graph, part: Hashable) -> "SteppedEvaluation | None":
        """The evaluation of `graph` in which `part` of it runs next, or None if there is none.

        The graph is this one, or the body of a branch or a loop at any depth. A loop moves on to
        its next turn when a part comes again, or when this turn does not reach the graph.
        """
        if graph is self.module.graph:
            is_new = part not in self._entered
            self._entered.add(part)
            return self if is_new else None
        node = self._owner_of(graph)
        if node is None or node in self.done:
            return None
        flow = self._flow(node)
        while flow.turn:
            if found := flow.turn.enter(graph, part):
                return found
            if node.target.name() == "cond":
                break
            flow.advance()
        return None

    def replace(self, node: Node, values: torch.Tensor) -> None:
        """Later calls read `values` instead. A view follows its base, and is left alone."""
        base = node.args[0] if nodes.is_getitem(node) else node
        if node in self.values and not getattr(nodes.overload(base), "is_view", False):
            # With the same strides, which the views that follow rely on.
            with _threads_for([values]):
                self.values[node] = torch.empty_like(self.values[node]).copy_(values)

    def compute(self, node: Node) -> Any:
        if not is_flow(node):
            return super().compute(node)
        results = self._flow(node).finish()
        del self._flows[node]
        return results

    def call(self, node: Node, args: list[Any], kwargs: dict[str, Any]) -> Any:
        if node in self._rewrites:
            self._rewrites[node](args)
        with torch.no_grad(), _threads_for(args):
            return super().call(node, args, kwargs)

    def _owner_of(self, graph: Graph) -> Node | None:
        """The branch or loop among this graph's calls that `graph` lies in."""
        for source in self.module.graph.find_nodes(op="get_attr"):
            body = getattr(self.module, str(source.target))
            if isinstance(body, GraphModule) and any(
                part.graph is graph for part in nodes.graph_modules(body)
            ):
                return next(filter(is_flow, source.users), None)
        return None

    def _flow(self, node: Node) -> "_Flow":
        if node not in self._flows:
            self._flows[node] = _Flow(node, map_arg(node.args, self.value), self._rewrites)
        return self._flows[node]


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

    def _each_turn(self) -> Iterator[SteppedEvaluation]:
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

    def _start(self, body: GraphModule, operands: Any) -> SteppedEvaluation:
        given = dict(zip(body.graph.find_nodes(op="placeholder"), operands, strict=True))
        return SteppedEvaluation(body, given, self._rewrites)


def is_flow(node: Node) -> bool:
    kinds = "cond", "map_impl", "scan"
    return schemas.is_control_flow(node.target) and node.target.name() in kinds


def _threads_for(args: list[Any]) -> contextlib.AbstractContextManager[None]:
    """After a short call torch's threads spin, which starves a driver that runs on the CPU."""
    size = sum(arg.numel() for arg in args if isinstance(arg, torch.Tensor))
    return contextlib.nullcontext() if size >= _THREADED_ELEMENTS else one_thread()
