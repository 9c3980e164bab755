"""Say which of the model's operations each delegate call stands for."""

import hashlib
import zlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch.fx import Node

from serialization.debug_info import DelegateInfo, MethodOperations, Operation, outline
from serialization.vk.graph import VkGraph
from vulkan_backend.fx import nodes
from vulkan_backend.fx.reader import Partition
from vulkan_backend.fx.signature import FxWeight
from vulkan_backend.ir.constant import chunks
from vulkan_backend.ir.graph import IrCall, IrTensor


@dataclass
class Provenance:
    """Which of the model's nodes the calls and values of one compiled partition stand for."""

    digest: str
    outline: str
    handles: list[list[int]]
    values: dict[int, Node]
    """The node whose result each value of the VK00 graph equals."""
    checksums: dict[int, int]
    members: list[list[Node]]
    """The nodes that each call stands for."""
    results: list[Node | None]
    """The node that each call's result equals. Of several results, it is the last that is read."""


def trace_partition(
    partition: Partition,
    weights: Mapping[Node, FxWeight],
    chain: Sequence[IrCall],
    built: VkGraph,
    payload: bytes,
) -> Provenance:
    by_name = {node.name: node for node in partition.calls}
    members = _members(partition, [[by_name[o.node] for o in call.origins] for call in chain])
    # Where several calls name one node, the earlier ones only lead up to its value.
    indices = dict(zip(partition.inputs, built.input_ids, strict=False))
    for call, encoded in zip(chain, built.chain, strict=True):
        ids = built.leaves(encoded.args[-1:])
        for output, index in zip(call.outputs if call.origins else (), ids, strict=False):
            if isinstance(output, IrTensor) and output.node in by_name:
                indices[by_name[output.node]] = index
    values = {index: node for node, index in indices.items()}
    read = {*built.output_ids, *(i for call in built.chain for i in built.leaves(call.args[:-1]))}
    written = ([i for i in built.leaves(call.args[-1:]) if i in read] for call in built.chain)
    results = [values.get(ids[-1]) if ids else None for ids in written]
    folded = {
        debug_handle(node)
        for group in members
        for node in group[1:]
        if nodes.module_path(node) != nodes.module_path(group[0])
    }
    return Provenance(
        hashlib.sha256(payload).hexdigest(),
        outline(built),
        [list(dict.fromkeys(filter(None, map(debug_handle, group)))) for group in members],
        values,
        checksums([node for node in partition.calls if debug_handle(node) in folded], weights),
        members,
        results,
    )


def _members(partition: Partition, groups: list[list[Node]]) -> list[list[Node]]:
    """Each node that the passes removed joins the first call that would have read it."""
    removed = {node for node in partition.calls if not nodes.is_getitem(node)}
    removed.difference_update(node for group in groups for node in group)

    def claim(group: list[Node], pending: list[Node]) -> None:
        while pending:
            if (node := pending.pop()) in removed:
                removed.remove(node)
                group.append(node)
                pending += node.all_input_nodes
            elif nodes.is_getitem(node):
                pending += node.all_input_nodes

    for group in groups:
        claim(group, [source for node in group for source in node.all_input_nodes])
    # What is left lies between a result and the call that computes it.
    owner = {node: group for group in groups for node in group}
    for node in partition.calls:
        found = next((owner[source] for source in node.all_input_nodes if source in owner), None)
        if found is not None and node not in owner:
            owner[node] = found
            if node in removed:
                found.append(node)
    return groups


def checksums(calls: Iterable[Node], weights: Mapping[Node, FxWeight]) -> dict[int, int]:
    """A checksum by debug handle of the float weights that the calls read, taken in float32."""
    read: dict[int, dict[Node, None]] = {}
    for node in calls:
        for source in node.all_input_nodes:
            if source in weights and weights[source].tensor.is_floating_point():
                read.setdefault(debug_handle(node), {})[source] = None
    found = dict.fromkeys(read, 0)
    for handle, sources in read.items():
        for chunk in (chunk for source in sources for chunk in chunks(weights[source].tensor)):
            dense = chunk.detach().float().resolve_neg().contiguous()
            found[handle] = zlib.crc32(dense.numpy().tobytes(), found[handle])
    return found


def operations(calls: Iterable[Node]) -> tuple[dict[int, Operation], dict[Node, tuple[int, int]]]:
    """The operations behind the nodes, by handle; and each tensor node's handle and piece."""
    found: dict[int, Operation] = {}
    places = {}
    for node in calls:
        if not (handle := debug_handle(node)):
            continue
        if handle not in found:
            origin = nodes.origin(node)
            found[handle] = Operation(handle, origin.module, _traced_as(node), origin.source)
        if isinstance(nodes.example(node), torch.Tensor):
            places[node] = handle, len(found[handle].pieces)
            pieces = found[handle].pieces
            pieces.append(
                f"[{node.args[1]}]" if nodes.is_getitem(node) else nodes.operator_name(node)
            )
    return found, places


def describe_method(
    name: str | None, calls: Iterable[Node], partitions: Sequence[Provenance]
) -> MethodOperations:
    found, places = operations(calls)
    delegates = []
    for part in partitions:
        for handle in part.checksums.keys() & found.keys():
            found[handle].checksum = part.checksums[handle]
        values = [[index, *places[node]] for index, node in part.values.items() if node in places]
        delegates.append(DelegateInfo(part.digest, part.outline, part.handles, values))
    return MethodOperations(name, list(found.values()), delegates)


def debug_handle(node: Node) -> int:
    """The node's debug handle, or 0 if it has none."""
    return int(node.meta.get("debug_handle") or 0)


def _traced_as(node: Node) -> str:
    source = nodes.first_source(node)
    target: str = (
        source.target if source else str(nodes.overload(node) or nodes.operator_name(node))
    )
    # A Python function's text may hold its address.
    return target.removesuffix(">").split(" at 0x")[0].split()[-1] if target.strip() else ""
