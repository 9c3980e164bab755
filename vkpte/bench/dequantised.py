"""The eager model that a quantised file should agree with."""

import copy
from typing import Any

import torch

from vulkan_backend.options import GROUP_SIZE
from vulkan_backend.quantise.blocks import dequantised_matrix


def dequantised(model: Any, kind: str, group_size: int = GROUP_SIZE) -> Any:
    """A float32 copy whose linear layers and embeddings hold what `quantize=kind` stores."""
    twin = copy.deepcopy(model).float()
    layers = (m for m in twin.modules() if isinstance(m, torch.nn.Linear | torch.nn.Embedding))
    for weight in {layer.weight for layer in layers}:
        weight.data = dequantised_matrix(weight, kind, group_size)
    return twin
