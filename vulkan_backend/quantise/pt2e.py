"""Reads the calls with which PT2E and torchao dequantise a weight, all as one form."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch.export import ExportedProgram

from serialization.operator_table import DEQUANTISE, base_name
from vulkan_backend.fx import nodes
from vulkan_backend.ir.constant import Constant
from vulkan_backend.ir.graph import IrCall, IrTensor, derived, is_constant


def quantises(name: str) -> bool:
    return base_name(name).startswith("quantize_")


def dequantises(name: str) -> bool:
    return base_name(name).startswith("dequantize_")


@dataclass(frozen=True)
class AffineWeight:
    """Constants for (code - zero point) * scale. Each block of codes has its own of the two."""

    codes: IrTensor
    scales: IrTensor
    zeros: IrTensor | None
    block: tuple[int, ...]

    def spread(self, values: IrTensor, block: tuple[int, ...], dtype: torch.dtype) -> IrTensor:
        """The scales or the zero points for smaller blocks, with an axis for each of the codes'."""
        counts = [n // size for n, size in zip(self.codes.shape, self.block, strict=True)]
        shape = tuple(n // size for n, size in zip(self.codes.shape, block, strict=True))
        # Along each axis, a block is as it was or else was all of it.
        return derived(
            lambda v: v.reshape(counts).to(dtype).expand(shape), values, dtype=dtype, shape=shape
        )


def affine_weight(call: IrCall) -> AffineWeight | None:
    """What the call dequantises, if it does so and all of that is known at export."""
    if not dequantises(call.name) or not all(map(is_constant, call.inputs())):
        return None
    codes, *parameters = call.args.values()
    if not codes.numel:
        return None
    block, kind = list(codes.shape), base_name(call.name)
    if call.name == DEQUANTISE:
        block, *parameters = parameters
    elif kind == "dequantize_per_channel":
        block[call.args["axis"]] = 1
    elif kind == "dequantize_per_channel_group":
        block = [1, min(call.args["group_size"], block[1])]
    elif kind == "dequantize_per_token":
        block[:-1] = [1] * (len(block) - 1)
    scales, zeros = parameters[:2]
    scales, zeros = _as_tensor(scales), None if zeros is None else _as_tensor(zeros)
    blocks = codes.numel // math.prod(block)
    if scales.numel != blocks or (zeros and zeros.numel != blocks):
        return None
    return AffineWeight(codes, scales, zeros, tuple(block))


def _as_tensor(value: Any) -> IrTensor:
    if isinstance(value, IrTensor):
        return value
    tensor = torch.tensor(value, dtype=torch.float32 if isinstance(value, float) else torch.int32)
    return IrTensor(tensor.dtype, (), constant=Constant.of(tensor))


def is_quantised(program: ExportedProgram) -> bool:
    """Whether PT2E or torchao has been at the model. It must then round nowhere else."""
    calls = nodes.all_calls(program.graph_module)
    return any(dequantises(nodes.operator_name(node)) for node in calls)
