"""What the C++ runtime can hold, and where each operator wants it."""

import math

import torch

from serialization.stock.kernels import KERNELS
from vulkan_backend.fx.nodes import dtype_name
from vulkan_backend.ir.graph import IrTensor
from vulkan_backend.options import Options

BUFFER_BYTES = 1 << 27
"""The largest buffer that every Vulkan device can bind. Many phones stop there."""

HELD = (torch.float32, torch.float16, torch.int32, torch.uint8, torch.bool)
_NARROWED = {torch.int64: torch.int32, torch.float64: torch.float32}


def stored(dtype: torch.dtype) -> torch.dtype:
    """The runtime casts 64-bit inputs and outputs on the host."""
    return _NARROWED.get(dtype, dtype)


def needs_texture(name: str) -> bool:
    return name in KERNELS and (KERNELS[name].channels_packed or "conv" in name)


def takes_raw(name: str, slot: str) -> bool:
    """Whether the operator packs this constant itself, so that it needs no prepack call."""
    return slot in "CcQ" or (slot == "E" and name in ("aten.mm.default", "aten.bmm.default"))


def most_elements(dtype: torch.dtype, options: Options) -> int:
    """In one buffer."""
    return options.buffer_limit or BUFFER_BYTES // dtype.itemsize


def oversize(tensor: IrTensor, options: Options) -> str | None:
    if tensor.texture:
        batch, channels, height, width = (1, 1, 1, 1, *tensor.shape)[-4:]
        extents = width, height, batch * math.ceil(channels / 4)
        if len(tensor.shape) > 4 or any(map(int.__gt__, extents, options.texture_limits)):
            return f"a tensor of shape {list(tensor.shape)} is past the texture limits"
    elif options.buffer_limit is None:
        if tensor.nbytes > BUFFER_BYTES:
            return f"a tensor of shape {list(tensor.shape)} is past the buffer limit of 128 MiB"
    elif tensor.numel > options.buffer_limit:
        return f"a tensor of shape {list(tensor.shape)} is past buffer_limit"
    return None


def unholdable(tensor: IrTensor, options: Options) -> str | None:
    """Why a delegate cannot take this tensor or give it."""
    if stored(tensor.dtype) not in HELD:
        return f"it has no kernels for {dtype_name(tensor.dtype)}"
    if not tensor.numel:
        return "it takes no empty tensor"
    return oversize(tensor.like(stored(tensor.dtype)), options)
