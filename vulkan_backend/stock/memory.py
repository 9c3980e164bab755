"""The memory plan: tensors whose lives do not overlap share one of the runtime's allocations."""

import math
from dataclasses import dataclass, replace

from serialization.vk.graph import VK_SCALAR_TYPES, VkGraph, VkTensor
from serialization.vk.operator_names import PREPACK


@dataclass
class _Allocation:
    index: int
    storage: int
    nbytes: int = 0
    last_use: int = -1


def plan_memory(graph: VkGraph) -> None:
    """Assign the shared allocations. Inputs, outputs, weights and state share none."""

    last_use = {i: at for at, call in enumerate(graph.chain) for i in graph.leaves(call.args)}
    own = {*graph.input_ids, *graph.output_ids}
    own.update(call.args[-1] for call in graph.chain if call.name == PREPACK)
    allocations: list[_Allocation] = []
    for position, call in enumerate(graph.chain):
        for index in graph.leaves(call.args[-1:]):
            tensor = graph.values[index]
            if index in own or not isinstance(tensor, VkTensor):
                continue
            nbytes = math.prod(tensor.dims) * VK_SCALAR_TYPES[tensor.datatype].itemsize
            free = [
                a for a in allocations if a.last_use < position and a.storage == tensor.storage_type
            ]
            if not free:
                free = [_Allocation(len(allocations), tensor.storage_type)]
                allocations += free
            # The smallest that is large enough, or else the one that grows least.
            chosen = min(free, key=lambda a: (a.nbytes < nbytes, abs(a.nbytes - nbytes)))
            chosen.nbytes, chosen.last_use = max(chosen.nbytes, nbytes), last_use[index]
            graph.values[index] = replace(tensor, mem_obj_id=chosen.index)
