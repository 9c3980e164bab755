"""One partition's way from FX nodes to a delegate blob: read, run the passes, build."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass

from torch.fx import Node

from serialization.delegate_blob import write_delegate
from vulkan_backend import builder, passes
from vulkan_backend.blob import Blob
from vulkan_backend.ir import Call
from vulkan_backend.options import Options
from vulkan_backend.provenance import Provenance, trace_partition
from vulkan_backend.reader import Partition, read_graph
from vulkan_backend.signature import Weight
from vulkan_backend.stock.building import build_for_stock
from vulkan_backend.stock.naming import prefix_own_forms


@dataclass
class Compiled:
    payload: bytes
    blobs: list[Blob]
    chain: list[Call]
    """The calls in the payload; a call's position here is its `node_id` there."""
    provenance: Provenance

    def debug_handles(self) -> dict[int, tuple[int, ...]]:
        found = enumerate(self.provenance.handles)
        return {position: tuple(sorted(handles)) for position, handles in found if handles}


def compile_partition(
    partition: Partition,
    weights: Mapping[Node, Weight],
    state_names: Mapping[Hashable, str],
    options: Options,
) -> Compiled:
    graph = read_graph(partition, weights, state_names)
    passes.run(graph, options)
    built, blobs = build_for_stock(graph, options) if options.is_stock else builder.build(graph)
    chain = builder.chain(graph)
    if not options.is_stock:
        prefix_own_forms(built, chain, partition.calls)
    payload = write_delegate(built)
    provenance = trace_partition(partition, weights, chain, built, payload)
    return Compiled(payload, blobs, chain, provenance)
