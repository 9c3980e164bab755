"""Leaves room for LoRA adapters in a model's linear layers and token embeddings, as zeros."""

from typing import Any

import torch
from torch import nn
from torch.nn import functional

from serialization import InputError
from serialization.extras.adapters import DOWN, ROW_NORMS, UP
from vulkan_backend.fx.signature import Replaceable, matching
from vulkan_backend.ir.paging import untouched_zeros

_MAX_RANK = 1024
_ROWS_AT_ONCE = 1024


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


def row_norms(twin: Any, lora_rank: int | None) -> dict[str, bytes]:
    """The objects that describe the head and the embeddings, for a file with room for adapters."""
    objects = {}
    for path, layer in twin.named_modules() if lora_rank else ():
        is_head = isinstance(layer, nn.Linear) and layer is twin.get_output_embeddings()
        if is_head or _embeds_tokens(twin, layer):
            blocks = _weight(layer).detach().split(_ROWS_AT_ONCE)
            norms = torch.cat([block.float().norm(dim=1) for block in blocks])
            objects[path + ROW_NORMS] = norms.numpy().astype("<f4").tobytes()
    return objects


def _add_room(twin: Any, rank: int) -> dict[str, torch.Tensor]:
    room = {}
    for path, layer in twin.named_modules():
        if isinstance(layer, nn.Linear):
            hook, inputs, outputs = _adapted, layer.in_features, layer.out_features
        elif _embeds_tokens(twin, layer):
            hook, inputs, outputs = _adapted_embedding, layer.num_embeddings, layer.embedding_dim
        else:
            continue
        if not hasattr(layer, "lora_down"):
            layer.register_forward_hook(hook)
        layer.lora_down = room[path + DOWN] = _zeros(rank, inputs)
        layer.lora_up = room[path + UP] = _zeros(outputs, rank)
    return room


def _embeds_tokens(twin: Any, layer: Any) -> bool:
    """An encoder-decoder has several such layers, which share one weight."""
    if not isinstance(layer, nn.Embedding):
        return False
    try:
        first = twin.get_input_embeddings()
    except NotImplementedError:
        return False
    return isinstance(first, nn.Embedding) and (_weight(layer) is _weight(first))


def _weight(layer: Any) -> torch.Tensor:
    """As it is stored. The twin's attribute would be a float32 copy."""
    return dict(layer.named_parameters(recurse=False))["weight"]


def _zeros(*shape: int) -> nn.Parameter:
    return nn.Parameter(untouched_zeros(shape), requires_grad=False)


def _adapted(layer: Any, inputs: tuple[torch.Tensor, ...], result: torch.Tensor) -> torch.Tensor:
    return result + functional.linear(functional.linear(inputs[0], layer.lora_down), layer.lora_up)


def _adapted_embedding(
    layer: Any, inputs: tuple[torch.Tensor, ...], result: torch.Tensor
) -> torch.Tensor:
    change = functional.linear(layer.lora_down[:, inputs[0]].movedim(0, -1), layer.lora_up)
    return result + change * getattr(layer, "embed_scale", 1)
