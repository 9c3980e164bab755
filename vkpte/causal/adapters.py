"""Leaves room in a model's linear layers for LoRA adapters, as weights of zeros."""

from typing import Any

import torch
from torch import nn
from torch.nn import functional

from serialization import InputError
from serialization.extras.adapters import DOWN, UP
from vulkan_backend.fx.signature import Replaceable, matching
from vulkan_backend.ir.paging import untouched_zeros

_MAX_RANK = 1024


def check_rank(rank: Any) -> None:
    if rank is not None and (type(rank) is not int or not 0 < rank <= _MAX_RANK):
        raise InputError(f"the LoRA rank is {rank!r}; give a whole number from 1 to {_MAX_RANK}")


def replaceable_in(twin: Any, wanted: Replaceable, lora_rank: int | None) -> dict[str, Any]:
    """The weights by their names in the model itself, and not in the modules that wrap it."""
    check_rank(lora_rank)
    weights = *twin.named_parameters(remove_duplicate=False), *twin.named_buffers()
    found = matching(weights, wanted)
    for name, tensor in found.items():
        if not tensor.is_contiguous():
            raise InputError(f"{name!r} cannot be replaceable, since the file holds it transposed")
    return found | (_add_room(twin, lora_rank) if lora_rank else {})


def _add_room(twin: Any, rank: int) -> dict[str, torch.Tensor]:
    """In every linear layer but the head, like PEFT's "all-linear"."""
    room, head = {}, twin.get_output_embeddings()
    for path, layer in twin.named_modules():
        if not isinstance(layer, nn.Linear) or layer is head:
            continue
        if not hasattr(layer, "lora_down"):
            layer.register_forward_hook(_adapted)
        layer.lora_down = room[path + DOWN] = _zeros(rank, layer.in_features)
        layer.lora_up = room[path + UP] = _zeros(layer.out_features, rank)
    return room


def _zeros(*shape: int) -> nn.Parameter:
    return nn.Parameter(untouched_zeros(shape), requires_grad=False)


def _adapted(layer: Any, inputs: tuple[torch.Tensor, ...], result: torch.Tensor) -> torch.Tensor:
    return result + functional.linear(functional.linear(inputs[0], layer.lora_down), layer.lora_up)
