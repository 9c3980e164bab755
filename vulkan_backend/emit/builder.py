"""Encode an IR graph as a VK00 graph, with its constants as named blobs."""

from dataclasses import replace
from typing import Any

import torch

from serialization.stock.rules import BUFFER, CHANNELS_PACKED, TEXTURE, WIDTH_PACKED
from serialization.vk import graph as vk
from serialization.vk.operator_names import STATE
from vulkan_backend.emit.blob import HashedConstant, Hashes
from vulkan_backend.ir.graph import IrCall, IrGraph, IrTensor, Size, copy_call

_DATATYPES = {
    torch.bool: vk.VkDataType.BOOL,
    torch.uint8: vk.VkDataType.UINT8,
    torch.int8: vk.VkDataType.INT8,
    torch.int32: vk.VkDataType.INT32,
    torch.int64: vk.VkDataType.INT64,
    torch.float16: vk.VkDataType.FLOAT16,
    torch.float32: vk.VkDataType.FLOAT32,
    torch.float64: vk.VkDataType.FLOAT64,
    # VK00 has no bfloat16: such activations are computed in float32.
    torch.bfloat16: vk.VkDataType.FLOAT32,
}

# The runtime takes a result's dtype from its output tensor, and chooses layouts itself.
_UNSTATED = (torch.dtype, torch.layout, torch.device, torch.memory_format)


def chain(graph: IrGraph) -> list[IrCall]:
    """The graph's calls, between the declarations of its state and their write-backs."""
    declarations = [
        IrCall(STATE, {"initial": s.initial, "name": s.name}, [s.value]) for s in graph.states
    ]
    write_backs = [
        copy_call(s.update, s.value) for s in graph.states if s.update not in (None, s.value)
    ]
    return [*declarations, *graph.calls, *write_backs]


def build(graph: IrGraph, hashes: Hashes) -> tuple[vk.VkGraph, list[HashedConstant]]:
    builder = _Builder(hashes)
    built = builder.graph
    built.input_ids = [builder.index(value) for value in graph.inputs]
    for position, call in enumerate(chain(graph)):
        operands = [*call.args.values(), call.outputs if call.returns_list else call.output]
        built.chain.append(
            vk.OperatorCall(position, call.name, tuple(map(builder.index, operands)))
        )
    built.output_ids = [builder.index(value) for value in graph.outputs]
    built.values += graph.remarks
    return built, builder.blobs


class _Builder:
    def __init__(self, hashes: Hashes) -> None:
        self._hashes = hashes
        self.graph = vk.VkGraph()
        self.blobs: list[HashedConstant] = []
        self.indices: dict[Any, int] = {}

    def index(self, arg: Any) -> int:
        if isinstance(arg, IrTensor | Size):
            if arg not in self.indices:
                value = self._tensor(arg) if isinstance(arg, IrTensor) else vk.SymInt(_int32(arg))
                self._add(arg, value)
            return self.indices[arg]
        literal = self._list(arg) if isinstance(arg, list) else arg
        if isinstance(literal, _UNSTATED):
            literal = None
        # Literals are compared as text, because 1 == 1.0 == True and 0.0 == -0.0.
        key = repr(literal)
        if key not in self.indices:
            self._add(key, literal)
        return self.indices[key]

    def _add(self, key: Any, value: vk.VkValue) -> None:
        self.indices[key] = len(self.graph.values)
        self.graph.values.append(value)

    def _list(self, items: list[Any]) -> vk.VkValue:
        kinds = {type(item) for item in items}
        if kinds <= {int}:
            return vk.IntList(tuple(items))
        if kinds == {bool}:
            return vk.BoolList(tuple(items))
        if kinds <= {int, float}:
            return vk.DoubleList(tuple(map(float, items)))
        return vk.ValueList(tuple(map(self.index, items)))

    def _tensor(self, tensor: IrTensor) -> vk.VkValue:
        if tensor.constant is None:
            return describe(tensor, -1)
        blobs = self._hashes.of(tensor.constant, tensor.dtype, tensor.part_rows)
        if not tensor.part_rows:
            return self._constant(tensor, blobs[0])
        first, (rows, width) = len(self.graph.values), tensor.shape
        for blob in blobs:
            part = replace(tensor, shape=(blob.size * rows // tensor.nbytes, width))
            self.graph.values.append(self._constant(part, blob))
        return vk.ValueList(tuple(range(first, len(self.graph.values))))

    def _constant(self, tensor: IrTensor, blob: HashedConstant) -> vk.VkTensor:
        self.blobs.append(blob)
        self.graph.constants.append(vk.VkBytes(vk.NAMED_OFFSET, blob.size, blob.key))
        return describe(tensor, len(self.blobs) - 1)


def describe(tensor: IrTensor, constant_id: int) -> vk.VkTensor:
    datatype = _DATATYPES[tensor.dtype]
    if constant_id >= 0 and tensor.dtype == torch.bfloat16:
        # Only `vkpte.bfloat16_bits` reads it, and knows what the 16 bits mean.
        datatype = vk.VkDataType.FLOAT16
    place = (TEXTURE, CHANNELS_PACKED) if tensor.texture else (BUFFER, WIDTH_PACKED)
    staging = _DATATYPES[tensor.interface] if tensor.interface else vk.VkDataType.UNSET
    return vk.VkTensor(datatype, tensor.shape, constant_id, -1, *place, staging)


def _int32(size: Size) -> int:
    return max(-(2**31), min(size.bound, 2**31 - 1))
