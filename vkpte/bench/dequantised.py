"""The eager model that a quantised file should agree with."""

import copy
from typing import Any

import torch

from vulkan_backend.quantise.quantiser import GROUP_SIZE, Quantiser


def dequantised(model: Any, kind: str, group_size: int = GROUP_SIZE, target: str = "shim") -> Any:
    """A float32 copy whose linear layers and embeddings hold what `quantize=kind` stores."""
    quantiser = Quantiser(kind, group_size, stock=target == "stock")
    twin = copy.deepcopy(model).float()
    layers = (m for m in twin.modules() if isinstance(m, torch.nn.Linear | torch.nn.Embedding))
    for weight in {layer.weight for layer in layers}:
        weight.data = quantiser.dequantised(weight)
    return twin
