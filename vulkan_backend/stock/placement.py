"""Give each tensor its storage, with the prepack calls and transitions, and its allocation."""

import math
from dataclasses import dataclass, replace
from typing import Any

import torch

from serialization.errors import ExportError
from serialization.stock.kernels import KERNELS
from serialization.vk.graph import VK_SCALAR_TYPES, VkGraph, VkTensor
from serialization.vk.operator_names import PREPACK
from vulkan_backend.ir.graph import IrCall, IrGraph, IrTensor, copy_call
from vulkan_backend.options import Options
from vulkan_backend.stock.storage import needs_texture, oversize, takes_raw

_ELEMENTWISE = {
    *("abs", "neg", "exp", "sqrt", "rsqrt", "sigmoid", "tanh", "relu", "clamp", "gelu"),
    *("hardswish", "hardsigmoid", "leaky_relu", "add", "sub", "mul", "div", "where"),
}
_SCALAR_COMPARISONS = {f"aten.{name}.Scalar" for name in ("lt", "le", "gt", "ge")}


def place(graph: IrGraph, options: Options) -> None:
    """Tensors are buffers, but for the operators that need a texture and those between them."""
    placer = _Placer(options)
    for state in graph.states:
        if state.update is None:
            raise ExportError(
                f"buffer '{state.name}' is read in one method and changed in another, and the "
                "stock runtime gives each its own copy"
            )
        placer.calls.append(IrCall(PREPACK, {"0": state.initial}, [state.value]))
    for call in graph.calls:
        placer.add(call)
    graph.outputs = [placer.held(value, texture=False) for value in graph.outputs]
    # One buffer's new value may be another's old one, so those are copied before any write.
    old = [state.value for state in graph.states]
    updates = [placer.held(state.update, texture=False) for state in graph.states]
    updates = [placer.copy(new, new.like()) if new in old else new for new in updates]
    for update, value in zip(updates, old, strict=True):
        placer.copy(update, value)
    graph.calls, graph.states = placer.calls, []


class _Placer:
    def __init__(self, options: Options) -> None:
        self.options = options
        self.calls: list[IrCall] = []
        self._twins: dict[tuple[IrTensor, bool], IrTensor] = {}

    def add(self, call: IrCall) -> None:
        if call.name in KERNELS:
            texture = needs_texture(call.name) or self._stays_in_textures(call)
            for (key, arg), slot in zip(call.args.items(), KERNELS[call.name].slots, strict=True):
                if not (takes_raw(call.name, slot) and getattr(arg, "constant", None)):
                    call.args[key] = self.held(arg, texture)
            for output in call.outputs:
                output.texture = texture
        self.calls.append(call)

    def held(self, value: Any, texture: bool) -> Any:
        if isinstance(value, list):
            return [self.held(item, texture) for item in value]
        if not isinstance(value, IrTensor) or (value.texture == texture and not value.constant):
            return value
        if (value, texture) not in self._twins:
            twin = self._twins[value, texture] = value.like()
            twin.texture, twin.node = texture, ""
            if value.constant and len(value.shape) > 4:
                # Prepacking stops at four axes.
                flat = self.held(replace(value, shape=(value.numel,)), texture)
                view = {"0": flat, "1": list(value.shape)}
                self.calls.append(IrCall("aten.view_copy.default", view, [twin]))
            elif value.constant:
                self.calls.append(IrCall(PREPACK, {"0": value}, [twin]))
            else:
                self.copy(value, twin)
        return self._twins[value, texture]

    def copy(self, source: IrTensor, target: IrTensor) -> IrTensor:
        self.calls.append(copy_call(source, target))
        return target

    def _stays_in_textures(self, call: IrCall) -> bool:
        if call.name.split(".")[1] not in _ELEMENTWISE and call.name not in _SCALAR_COMPARISONS:
            return False
        inputs = [value for value in call.inputs() if isinstance(value, IrTensor)]
        shape = call.output.shape
        # A texel's spare lanes could turn into NaN, which a convolution's zeros do not cancel.
        if len(shape) != 4 or shape[0] != 1 or shape[1] % 4 or 1 in call.output.dynamic:
            return False
        if not all(len(x.shape) == 4 and x.dtype != torch.int32 for x in inputs):
            return False
        as_texture = IrTensor(call.output.dtype, shape, texture=True)
        return any(x.texture for x in inputs) and not oversize(as_texture, self.options)


@dataclass
class _Allocation:
    index: int
    storage: int
    nbytes: int = 0
    last_use: int = -1


def plan_memory(graph: VkGraph) -> None:
    """The memory plan: tensors whose lives do not overlap share one of the runtime's allocations.

    Assign the shared allocations. Inputs, outputs, weights and state share none.
    """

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
