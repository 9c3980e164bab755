"""The map from a delegate's calls to debug handles, in the form that ExecuTorch's Inspector needs.

The Inspector compares a call's result with that of the last node under the call's last handle. It
merges calls whose handles overlap, so here any two calls have the same handles or none in common.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence

from torch.fx import Node

from serialization.operator_table import base_name
from vulkan_backend.emit.provenance import Provenance
from vulkan_backend.fx import nodes

HandleMap = dict[int, tuple[int, ...]]

# With the shape unchanged, these give the values that they are given.
_KEEP_VALUES = {
    *("alias_copy", "clone", "_clone_dim_order", "_to_copy", "_to_dim_order_copy"),
    *("expand_copy", "slice_copy", "view_copy"),
}
_MOST_OUTPUTS = 1 << 16


def handle_map(
    provenance: Provenance, sources: Sequence[Node], handle_of: Callable[[Node], int]
) -> HandleMap:
    """Every call has an entry, since the Inspector takes "1" for a missing "12".

    `sources` are the partition's nodes, and `handle_of` gives 0 for one without a handle.
    """
    pieces: dict[int, list[Node]] = defaultdict(list)
    for node in sources:
        pieces[handle_of(node)].append(node)
    members = provenance.members
    ended = [
        handle_of(node) if node and _is_result_of(node, pieces[handle_of(node)]) else 0
        for node in provenance.results
    ]
    ends = set(ended) - {0}
    claimant = {node: at for at, group in enumerate(members) for node in group}

    # A call that only leads up to an operation's result counts as part of the call that gives it.
    leaders = list(ended)
    for at in reversed(range(len(members))):
        handles = [handle for node in members[at] if (handle := handle_of(node))]
        if handles and not leaders[at]:
            later = claimant.get(pieces[handles[0]][-1], at)
            leaders[at] = handles[0] if handles[0] in ends or later <= at else leaders[later]

    owners = {leader: leader for leader in leaders if leader}
    for leader, group in zip(leaders, members, strict=True):
        for handle in filter(None, map(handle_of, group)) if leader else ():
            owners.setdefault(handle, leader)
    others: dict[int, list[int]] = defaultdict(list)
    for handle, leader in sorted(owners.items()):
        if handle != leader:
            others[leader].append(handle)
    return {at: (*others[leader], leader) if leader else () for at, leader in enumerate(leaders)}


def for_several_outputs(handles: HandleMap, count: int) -> HandleMap:
    """For each call, the Inspector reads as many handles from the end as the whole delegate has
    outputs. It passes over those that no node has, so negative ones fill these places."""
    return {
        at: (*own[:-1], *(-own[-1] * _MOST_OUTPUTS - n for n in range(1, count)), own[-1])
        if own
        else ()
        for at, own in handles.items()
    }


def _is_result_of(node: Node, pieces: list[Node]) -> bool:
    """Whether the pieces that follow this one leave its value as it is."""
    if node not in pieces:
        return False
    shape = str(getattr(nodes.example(node), "shape", None))
    return all(
        nodes.is_getitem(later)
        or (
            base_name(nodes.operator_name(later)) in _KEEP_VALUES
            and str(nodes.example(later).shape) == shape
        )
        for later in pieces[pieces.index(node) + 1 :]
    )
