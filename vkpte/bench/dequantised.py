"""The eager model that a quantised file should agree with."""

import copy
from typing import Any

import torch

from vulkan_backend.constant import Constant
from vulkan_backend.ir import Tensor
from vulkan_backend.options import GROUP_SIZE
from vulkan_backend.quantisation import quantise


def dequantised(model: Any, kind: str, group_size: int = GROUP_SIZE) -> Any:
    """A float32 copy whose linear layers and embeddings hold what `quantize=kind` stores."""
    twin = copy.deepcopy(model).float()
    layers = (m for m in twin.modules() if isinstance(m, torch.nn.Linear | torch.nn.Embedding))
    for weight in {layer.weight for layer in layers}:
        weight.data = dequantised_matrix(weight, kind, group_size)
    return twin


def dequantised_matrix(weight: torch.Tensor, kind: str, group_size: int) -> torch.Tensor:
    source = Tensor(weight.dtype, tuple(weight.shape), constant=Constant.of(weight))
    stored: Any = quantise(source, kind, group_size)
    codes = stored.codes.constant.load()
    if stored.is_packed:
        codes = torch.stack([codes & 15, codes >> 4], -1).flatten(1).float() - 8
    scales = stored.scales.constant.load().reshape(-1, len(weight)).t()
    return codes * scales.repeat_interleave(stored.group, 1)
