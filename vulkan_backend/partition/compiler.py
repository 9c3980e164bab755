"""Compile one partition from FX nodes to a delegate blob: read it, run the passes, build it."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace

from torch.fx import Node

from serialization.vk.delegate_blob import write_delegate
from vulkan_backend.emit import builder
from vulkan_backend.emit.blob import HashedConstant
from vulkan_backend.emit.handle_map import HandleMap, for_several_outputs, handle_map
from vulkan_backend.emit.provenance import Provenance, debug_handle, trace_partition
from vulkan_backend.frontend.half_ranges import Float32Values
from vulkan_backend.fx.reader import Partition, read_graph
from vulkan_backend.fx.signature import FxWeight
from vulkan_backend.ir.graph import IrCall, IrTensor
from vulkan_backend.partition.target import Target
from vulkan_backend.quantise.blocks import Quantised


@dataclass
class Compiled:
    payload: bytes
    blobs: list[HashedConstant]
    chain: list[IrCall]
    """The calls in the payload; a call's position here is its `node_id` there."""
    provenance: Provenance
    quantised: list[tuple[IrTensor, Quantised]]
    """Each weight that `quantize` changed, and what it became."""
    sources: Sequence[Node]
    """The partition's FX calls."""

    def debug_handles(self, outputs: int) -> HandleMap:
        """For ExecuTorch's own ETRecord, in which the delegate has this many outputs."""
        return for_several_outputs(handle_map(self.provenance, self.sources, debug_handle), outputs)


def compile_partition(
    partition: Partition,
    weights: Mapping[Node, FxWeight],
    state_names: Mapping[Hashable, str],
    target: Target,
    float32: Float32Values,
    remarks: Callable[[Sequence[HashedConstant]], Sequence[str]] = lambda blobs: (),
) -> Compiled:
    """`remarks` gives further strings for the graph to hold, once its weights have their keys."""
    graph = read_graph(partition, weights, state_names)
    # Nothing is known of what the host or another partition does with a result.
    inside = set(partition.calls)
    handed_on = {
        node.name
        for node in partition.outputs
        if any(user.op != "output" and user not in inside for user in node.users)
    }
    quantised = target.passes(graph, replace(float32, exact=float32.exact | handed_on))
    target.divide(graph, {weight.name for weight in weights.values() if weight.is_table})
    built, blobs = target.build(graph, partition.calls)
    built.values += remarks(blobs)
    chain = builder.chain(graph)
    payload = write_delegate(built)
    provenance = trace_partition(partition, weights, chain, built, payload)
    return Compiled(payload, blobs, chain, provenance, quantised, partition.calls)
