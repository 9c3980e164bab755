"""Gives `rand` and `randn` the buffer that holds their seed, and counts the runs in it.

All partitions share the buffer, so no two runs of any of them draw the same numbers.
"""

import math

import torch

from serialization.operator_table import base_name, family
from serialization.vk.operator_names import RANDOM, RANDOM_STATE
from vulkan_backend.ir.constant import Constant
from vulkan_backend.ir.graph import IrCall, IrGraph, IrState, IrTensor


def seed_random_calls(graph: IrGraph) -> None:
    calls = [call for call in graph.calls if family(call.name) == "Random"]
    if not calls:
        return
    initial = _words(torch.frombuffer(bytearray(RANDOM_STATE.encode()), dtype=torch.int32))
    state = IrState(RANDOM_STATE, initial, initial.like(), initial.like())
    for stream, call in enumerate(calls):
        bits = min(1 - int(math.log2(torch.finfo(call.output.dtype).eps)), 24)
        normal = base_name(call.name) == "randn"
        kind = {"normal": normal, "bits": bits, "stream": stream}
        call.args = {"state": state.value, "size": call.args["size"], **kind}
        call.name = RANDOM
    step = _words(torch.tensor([0, 0, 1], dtype=torch.int32))
    arguments = {"self": state.value, "other": step, "alpha": 1}
    graph.calls.append(IrCall("aten.add.Tensor", arguments, [state.update]))
    graph.states.append(state)


def _words(values: torch.Tensor) -> IrTensor:
    return IrTensor(values.dtype, tuple(values.shape), constant=Constant.of(values))
