"""The modules that become a language model's methods. They share the model's weights."""

import inspect
import math
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn

from serialization import ExportError
from serialization.extras.generation import USES_CACHE, Settings
from vkpte.causal.cache import LayerBuffers, LayerLayout, cache_at
from vkpte.causal.rope import scaled_for

CHUNK, LONG_CHUNK = 128, 512
_CACHE_ARGUMENTS = "cache", "past_key_values", "cache_params"


@dataclass(frozen=True)
class Recipe:
    """How a model is given a cache. `find_recipe` finds it by trying the model."""

    layers: tuple[LayerLayout, ...]
    chunk: int = CHUNK
    """The most tokens in one call."""
    pads: bool = True
    """Whether a call may repeat its last token, in the same position."""
    rings: bool = False
    """Whether layers with a window keep only that, and room for a chunk."""
    needs_mask: bool = False
    """Whether the model takes the length of its cache from an attention mask."""
    infinite_masks: bool = False
    """Whether an added mask may hide with minus infinity. Export can then turn it into a range."""
    consecutive: bool = False
    """Whether a call fills consecutive slots, padding included, so C++ can keep the cache."""
    branches_on_length: bool = False
    """Whether no one trace covers both a few tokens and many."""

    def with_long_chunks(self, context: int) -> "Recipe":
        """Where that costs no memory until a long chunk is fed, and takes no other path."""
        is_plain = not any(
            layer.convolutions or (layer.window or math.inf) <= LONG_CHUNK for layer in self.layers
        )
        if self.chunk < CHUNK or self.rings or not is_plain:
            return self
        return replace(self, chunk=min(LONG_CHUNK, context))

    def slots(self, layer: LayerLayout, context: int) -> int:
        ring = layer.window + self.chunk - 1 if layer.window and self.rings else context
        return min(ring, context)


class Forward(nn.Module):
    """Every position's logits, with no cache."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, input_ids: torch.Tensor, attention_mask: torch.Tensor) -> dict[str, Any]:
        with scaled_for(self.model, torch.ones_like(input_ids[0]).sum()):
            result = self.model(input_ids=input_ids, attention_mask=attention_mask, use_cache=False)
        return {"logits": result.logits}


class Decode(nn.Module):
    """Adds the tokens at `positions` to the cache, and gives the last token's logits.

    `length` is that of the whole text, for a model whose rotary embedding depends on it.
    """

    def __init__(self, model: Any, context: int, recipe: Recipe) -> None:
        super().__init__()
        self.model, self.context, self.recipe = model, context, recipe
        self.cache = nn.ModuleList(
            LayerBuffers(layer, recipe.slots(layer, context)) for layer in recipe.layers
        )

    def forward(
        self, input_ids: torch.Tensor, positions: torch.Tensor, length: torch.Tensor | None = None
    ) -> dict[str, Any]:
        model, accepted = self.model, inspect.signature(self.model.forward).parameters
        places, last = positions, None
        if self.recipe.consecutive:
            places = positions[0] + torch.arange(positions.shape[0])
            # Padding then sees the token that it repeats twice, so its logits are not that one's.
            last = positions[-1:] - positions[:1] if self.recipe.pads else None
        arguments = {"input_ids": input_ids, "use_cache": True, "position_ids": positions[None]}
        if "logits_to_keep" in accepted:
            arguments["logits_to_keep"], last = 1 if last is None else last, None
        if not any(
            name == "position_ids" or p.kind == p.VAR_KEYWORD for name, p in accepted.items()
        ):
            del arguments["position_ids"]
        if self.recipe.needs_mask:
            arguments["attention_mask"] = (torch.arange(self.context) <= positions[-1]).long()[None]
        if length is not None:
            length = torch.maximum(length[0], positions[-1] + 1)
        with (
            cache_at(
                list(self.cache), positions, self.context, self.recipe.infinite_masks, places
            ) as cache,
            scaled_for(model, length),
        ):
            logits = model(**arguments, **{cache_argument(model): cache}).logits
        return {"logits": (logits if last is None else logits[:, last])[:, -1]}


def cache_argument(model: Any) -> str:
    accepted = inspect.signature(model.forward).parameters
    for name in _CACHE_ARGUMENTS:
        if name in accepted:
            return name
    raise ExportError("its forward takes no transformers cache")


class _Returns(nn.Module):
    def __init__(self, value: Any) -> None:
        super().__init__()
        self.value = value

    def forward(self) -> Any:
        return self.value


def metadata_methods(model: Any, settings: Settings, chunk: int) -> dict[str, nn.Module]:
    """Methods without inputs, by the names under which ExecuTorch's LLM runner looks for them."""
    config = model.config.get_text_config(decoder=True)
    first = getattr(config, "bos_token_id", None)
    values = {
        USES_CACHE: True,
        "enable_dynamic_shape": chunk > 1,
        "get_max_seq_len": chunk,
        "get_max_context_len": settings.context,
        "get_vocab_size": config.vocab_size,
        "get_bos_id": first if type(first) is int else None,
        "get_eos_ids": tuple(settings.stop_tokens) or None,
    }
    return {name: _Returns(value).eval() for name, value in values.items() if value is not None}
