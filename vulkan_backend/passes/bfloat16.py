"""Express bfloat16, which VK00 lacks: weights keep their 16 bits, and casts still round."""

import torch

from serialization.operator_table import Trait, has_trait
from serialization.vk.operator_names import BFLOAT16_BITS
from vulkan_backend.ir.graph import IrCall, IrGraph, IrTensor, is_constant


def lower_bfloat16(graph: IrGraph) -> None:
    for state in graph.states:
        if state.initial.dtype == torch.bfloat16:
            state.initial.dtype = torch.float32

    widened = {
        value: value.like()
        for value in graph.users()
        if isinstance(value, IrTensor) and is_constant(value) and value.dtype == torch.bfloat16
    }
    graph.substitute(widened)
    calls = [IrCall(BFLOAT16_BITS, {"self": bits}, [value]) for bits, value in widened.items()]
    for call in graph.calls:
        if has_trait(call.name, Trait.CAST) and call.output.dtype == torch.bfloat16:
            source, rounded = call.args["self"], call.output
            if source.dtype != torch.float32:
                source = rounded.like(torch.float32)
                call.outputs = [source]
                calls.append(call)
            call = IrCall("vkpte.round_bfloat16.default", {"self": source}, [rounded], call.origins)
        calls.append(call)
    graph.calls = calls
