"""Which calls one export delegates: the operator table, narrowed by the target and the user."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, field

import torch
from torch.fx import Graph, Node

from vulkan_backend.compat import sizes
from vulkan_backend.fx import nodes, support
from vulkan_backend.options import Options
from vulkan_backend.stock import support as stock


@dataclass(frozen=True)
class Selection:
    options: Options = field(default_factory=Options)
    blocked: frozenset[str] = frozenset()
    allowed: frozenset[str] | None = None
    skip_bool: bool = False

    def refusal(self, node: Node) -> str | None:
        """Why this call stays on the CPU, if none of its inputs is a constant."""
        reason = self._refusal_for_any_target(node)
        return reason or (stock.refusal(node, self.options) if self.options.is_stock else None)

    def refusals(
        self, graph: Graph, weights: Collection[Node]
    ) -> tuple[dict[Node, str], set[Node]]:
        """Each refused call's reason, and the calls that are taken only because they fold."""
        calls = [n for n in graph.nodes if n.op == "call_function" and not nodes.is_getitem(n)]
        found = {node: reason for node in calls if (reason := self._refusal_for_any_target(node))}
        if not self.options.is_stock:
            return found, set()
        more, folded = stock.refusals(graph, self.options, weights, found)
        found |= more
        return {node: found[node] for node in calls if node in found}, folded

    def _refusal_for_any_target(self, node: Node) -> str | None:
        if reason := support.refusal(node):
            return reason
        name = nodes.operator_name(node)
        if self.blocked and not self.blocked.isdisjoint([name, *_decomposed_from(node)]):
            return "it is in operator_blocklist"
        if self.allowed is not None and name.count(".") > 1 and name not in self.allowed:
            return "it is not in operator_allowlist"
        limit = None if self.options.is_stock else self.options.buffer_limit
        if self.skip_bool or limit:
            for value in nodes.leaves(nodes.example([node, *node.all_input_nodes])):
                if not isinstance(value, torch.Tensor):
                    continue
                if self.skip_bool and value.dtype == torch.bool:
                    return "skip_bool_tensors is set"
                if limit and (sizes.bounds(value.numel())[1] or 0) > limit:
                    return "a tensor is past buffer_limit"
        return None


def _decomposed_from(node: Node) -> Iterator[str]:
    """Blocking an operator also blocks the pieces that it was taken apart into."""
    pending = list(node.meta.get("from_node") or ())
    while pending:
        source = pending.pop()
        yield str(source.target)
        pending += source.from_node
