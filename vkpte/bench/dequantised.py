"""The eager model that a quantised file should agree with."""

import copy
from typing import Any

import torch

from vulkan_backend.quantise.convolutions import with_rounded_rows
from vulkan_backend.quantise.quantiser import GROUP_SIZE, Quantiser


def dequantised(model: Any, kind: str, group_size: int = GROUP_SIZE, target: str = "shim") -> Any:
    """A float32 copy whose layers hold what `quantize=kind` stores."""
    quantiser = Quantiser(kind, group_size, stock=target == "stock")
    twin = copy.deepcopy(model).float()
    layers = (m for m in twin.modules() if isinstance(m, torch.nn.Linear | torch.nn.Embedding))
    for weight in {layer.weight for layer in layers}:
        weight.data = quantiser.dequantised(weight)
    kernels = {
        layer.weight: layer.groups if layer.transposed else None
        for layer in twin.modules()
        if hasattr(layer, "transposed") and target != "stock"
    }
    for weight, groups in kernels.items():
        weight.data = with_rounded_rows(weight.data, groups, Quantiser("int8").dequantised)
    return twin
