"""Which calls one export delegates: the operator table, narrowed by the target and the user."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass

import torch
from torch.fx import Graph, Node

from vulkan_backend.fx import nodes, support
from vulkan_backend.partition import float64
from vulkan_backend.partition.target import Target


@dataclass(frozen=True)
class Selection:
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
