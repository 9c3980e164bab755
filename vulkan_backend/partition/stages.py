"""Cut a graph into stages that alternate between host and GPU, in time linear in its size.

Even stages run on the host, and each odd stage is one partition. Every node takes the earliest
stage of its kind that follows its inputs, which gives the fewest partitions and no cycles.
"""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, field

import torch
from torch.fx import Graph, Node

from serialization.operator_table import family
from vulkan_backend.fx import nodes, support
from vulkan_backend.partition import float64
from vulkan_backend.partition.target import Target


@dataclass(frozen=True)
class Selection:
    """Which calls one export delegates: the operator table, narrowed by the target and the user."""

    target: Target
    blocked: frozenset[str] = frozenset()
    allowed: frozenset[str] | None = None
    skip_bool: bool = False
    data_sizes: bool = False
    """Whether a delegate may be given sizes that depend on data."""
    wide: Collection[Node] = ()
    """The calls whose integers may pass the device's."""

    def refusal(self, node: Node) -> str | None:
        """Why this call stays on the CPU, if none of its inputs is a constant."""
        return self._refusal_for_any_target(node) or self.target.refusal(node)

    def refusals(
        self, graph: Graph, weights: Collection[Node]
    ) -> tuple[dict[Node, str], set[Node]]:
        """Each refused call's reason, and the calls that are taken only because they fold."""
        calls = nodes.operator_calls(graph)
        found = {node: reason for node in calls if (reason := self._refusal_for_any_target(node))}
        found |= dict.fromkeys(float64.float64_calls(graph, weights, found), float64.REASON)
        more, folded = self.target.refusals(graph, weights, found)
        found |= more
        return {node: found[node] for node in calls if node in found}, folded

    def _refusal_for_any_target(self, node: Node) -> str | None:
        if reason := support.refusal(node):
            return reason
        if not self.data_sizes and (reason := support.data_refusal(node)):
            return reason
        if node in self.wide:
            return "its int64 values may pass 32 bits"
        name = nodes.operator_name(node)
        if self.blocked and not self.blocked.isdisjoint([name, *_decomposed_from(node)]):
            return "it is in operator_blocklist"
        if self.allowed is not None and name.count(".") > 1 and name not in self.allowed:
            return "it is not in operator_allowlist"
        if self.skip_bool:
            values = nodes.leaves(nodes.example([node, *node.all_input_nodes]))
            if any(isinstance(v, torch.Tensor) and v.dtype == torch.bool for v in values):
                return "skip_bool_tensors is set"
        return None


def _decomposed_from(node: Node) -> Iterator[str]:
    """Blocking an operator also blocks the pieces that it was taken apart into."""
    pending = list(node.meta.get("from_node") or ())
    while pending:
        source = pending.pop()
        yield str(source.target)
        pending += source.from_node


@dataclass
class Stages:
    stage: dict[Node, int] = field(default_factory=dict)
    """For a floating node, the earliest stage at which its inputs exist."""
    floating: set[Node] = field(default_factory=set)
    """Size arithmetic and functions of constants: cheap, and placed wherever they are needed."""
    refusals: dict[Node, str] = field(default_factory=dict)
    folded: set[Node] = field(default_factory=set)
    """Functions of constants that the target has no kernel for, so export must compute them."""

    def on_gpu(self, node: Node) -> bool:
        return node not in self.floating and is_gpu(self.stage[node])


def is_gpu(stage: int) -> bool:
    return stage % 2 == 1


def next_gpu(stage: int) -> int:
    return stage | 1


def is_size(node: Node) -> bool:
    return node.op == "call_function" and family(nodes.operator_name(node)) == "Size"


def assign_stages(graph: Graph, constants: Collection[Node], selection: Selection) -> Stages:
    stages = Stages()
    stages.refusals, stages.folded = selection.refusals(graph, constants)
    taken: set[Node] = set()
    for node in graph.nodes:
        if nodes.is_getitem(node):
            if node.args[0] in taken:
                taken.add(node)
        elif node.op == "call_function" and node not in stages.refusals:
            taken.add(node)

    for node in graph.nodes:
        inputs = node.all_input_nodes
        earliest = max((stages.stage[source] for source in inputs), default=0)
        if node not in taken:
            stages.stage[node] = earliest + 1 if is_gpu(earliest) else earliest
        elif is_size(node) or (
            # Each partition gets its own copy of a floating call, and would draw other numbers.
            family(nodes.operator_name(node)) not in ("Check", "Random")
            and all(source in constants or source in stages.floating for source in inputs)
            and all(user in taken and not is_size(user) for user in node.users)
        ):
            stages.floating.add(node)
            stages.stage[node] = earliest
        else:
            stages.stage[node] = next_gpu(earliest)
    return stages
