"""The modules that become a language model's methods. They share the model's weights."""

import contextlib
import inspect
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch import nn
from transformers import masking_utils

from runtime_shim.generation.vision import EMBEDDINGS, ENDS, MASK, OFFSETS, Vision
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
    images: "ImageFeed | None" = None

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


@dataclass(frozen=True)
class ImageFeed:
    """The inputs through which `decode` takes a tower's embeddings."""

    width: int
    """The size of one embedding."""
    planes: int
    """How many a token has. The first is its input, and each other is added after one layer."""
    block: int
    """How many tokens of an image all see each other, or 0 if they attend as text does."""
    three_axes: bool

    @classmethod
    def of(cls, vision: Vision, width: int, values: int) -> "ImageFeed":
        return cls(width, values // width, vision.tile_tokens * vision.two_way, vision.three_axes)

    def within(self, recipe: Recipe) -> Recipe:
        return replace(recipe, images=self, chunk=max(recipe.chunk, self.block))

    def examples(self, tokens: int) -> dict[str, torch.Tensor]:
        """The inputs for plain text."""
        inputs = {
            EMBEDDINGS: torch.zeros(tokens, self.planes * self.width),
            MASK: torch.zeros(tokens, dtype=torch.int64),
        }
        if self.three_axes:
            inputs[OFFSETS] = torch.zeros(tokens, 3, dtype=torch.int64)
        if self.block:
            inputs[ENDS] = torch.zeros(tokens, dtype=torch.int64)
        return inputs

    @contextlib.contextmanager
    def given(
        self, model: Any, embeddings: torch.Tensor, mask: Any, ends: torch.Tensor | None
    ) -> Iterator[None]:
        """Inside, the model reads these embeddings, and a token sees as far as its block's end."""
        own, *added = (
            embeddings[None, :, at * self.width : (at + 1) * self.width]
            for at in range(self.planes)
        )

        def replaced(_: Any, __: Any, rows: torch.Tensor) -> torch.Tensor:
            return torch.where(mask[:, None] != 0, own, rows)

        def increased(plane: torch.Tensor, _: Any, __: Any, states: torch.Tensor) -> torch.Tensor:
            return states + plane

        def visible(_: Any, __: Any, query: torch.Tensor, key: torch.Tensor) -> torch.Tensor:
            # The minimum shows the runtime that no later slot is read, so the cache may grow.
            last = torch.maximum(query, ends[:, None])  # type: ignore[index]
            return key <= torch.minimum(last, query[..., -1:, :])

        with contextlib.ExitStack() as stack:
            stack.enter_context(model.get_input_embeddings().register_forward_hook(replaced))
            for at, plane in enumerate(added):
                layer = model.get_decoder().layers[at]
                stack.enter_context(layer.register_forward_hook(partial(increased, plane)))
            if ends is not None:
                stack.enter_context(
                    mock.patch.object(masking_utils, "causal_mask_function", visible)
                )
            yield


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

    `length` is that of the whole text, for a model whose rotary embedding depends on it. The
    inputs after it are those of the recipe's `images`.
    """

    def __init__(self, model: Any, context: int, recipe: Recipe) -> None:
        super().__init__()
        self.model, self.context, self.recipe = model, context, recipe
        self.cache = nn.ModuleList(
            LayerBuffers(layer, recipe.slots(layer, context)) for layer in recipe.layers
        )

    def forward(
        self,
        input_ids: torch.Tensor,
        positions: torch.Tensor,
        length: torch.Tensor | None = None,
        image_embeddings: torch.Tensor | None = None,
        image_mask: torch.Tensor | None = None,
        position_offsets: torch.Tensor | None = None,
        block_ends: torch.Tensor | None = None,
    ) -> dict[str, Any]:
        model, accepted = self.model, inspect.signature(self.model.forward).parameters
        places, last = positions, None
        if self.recipe.consecutive:
            places = positions[0] + torch.arange(positions.shape[0])
            # Padding then sees the token that it repeats twice, so its logits are not that one's.
            last = positions[-1:] - positions[:1] if self.recipe.pads else None
        arguments = {"input_ids": input_ids, "use_cache": True, "position_ids": positions[None]}
        if position_offsets is not None:
            arguments["position_ids"] = (positions + position_offsets.T)[:, None]
        seeing: Any = contextlib.nullcontext()
        if self.recipe.images and image_embeddings is not None:
            seeing = self.recipe.images.given(model, image_embeddings, image_mask, block_ends)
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
            seeing,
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
