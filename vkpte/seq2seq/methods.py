"""An encoder-decoder as two modules: one fills a memory, and one is a decoder that reads it."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import nn
from transformers import cache_utils
from transformers.modeling_outputs import BaseModelOutput

from vkpte.causal.cache import LayerBuffers, LayerLayout

TEXT = "input_ids"


class EncoderMemory(nn.Module):
    """The encoder's keys and values for each layer of the decoder, and its last position."""

    def __init__(self, layouts: Sequence[LayerLayout], slots: int) -> None:
        super().__init__()
        self.slots = slots
        self.layers: Any = nn.ModuleList(LayerBuffers(layout, slots) for layout in layouts)
        self.register_buffer("last", torch.from_numpy(np.zeros(1, np.int64)))

    def store(self, layers: Sequence[Any]) -> None:
        places = torch.arange(layers[0].keys.shape[-2])
        for layer, buffers in zip(layers, self.layers, strict=True):
            buffers.key.index_copy_(2, places, layer.keys)
            buffers.value.index_copy_(2, places, layer.values)
        self.last.copy_(places[-1:])


def first_step(model: Any, source: torch.Tensor) -> tuple[Any, list[Any]]:
    """The encoder's result, and the cache's layers in which the decoder has put it."""
    cache = cache_utils.EncoderDecoderCache(cache_utils.DynamicCache(), cache_utils.DynamicCache())
    token = torch.zeros(1, 1, dtype=torch.int64)
    result = model(
        **{model.main_input_name: source}, decoder_input_ids=token, use_cache=True, cache=cache
    )
    return result.encoder_last_hidden_state, cache.cross_attention_cache.layers


class Encode(nn.Module):
    """Takes one step of the whole model. Export drops all of it that the memory does not need."""

    def __init__(self, model: Any, memory: EncoderMemory) -> None:
        super().__init__()
        self.model, self.memory = model, memory

    def forward(
        self, input_ids: Any = None, pixel_values: Any = None, input_features: Any = None
    ) -> dict[str, Any]:
        (source,) = (each for each in (input_ids, pixel_values, input_features) if each is not None)
        _, layers = first_step(self.model, source)
        self.memory.store(layers)
        return {"length": self.memory.last + 1}


class Conditioned(nn.Module):
    """Looks like a decoder-only model. With a cache it reads the memory, and without, `encoded`."""

    def __init__(self, model: Any, memory: EncoderMemory, encoded: torch.Tensor) -> None:
        super().__init__()
        self.model, self.memory, self.config = model, memory, model.config
        self.architecture = type(model).__name__
        self._encoded = BaseModelOutput(last_hidden_state=encoded)
        self._width = encoded.shape[-1]

    def set_attn_implementation(self, name: str) -> None:
        self.model.set_attn_implementation(name)

    def forward(self, input_ids: torch.Tensor, use_cache: bool, cache: Any = None) -> Any:
        arguments = {"decoder_input_ids": input_ids, "use_cache": use_cache}
        if cache is None:
            return self.model(encoder_outputs=self._encoded, **arguments)
        memory = self.memory
        crossed = cache_utils.Cache(layers=[_filled(buffers) for buffers in memory.layers])
        if self.model.main_input_name == TEXT:
            arguments["attention_mask"] = (torch.arange(memory.slots) <= memory.last)[None]
        # The decoder reads only its shape, since the cache says that it has the keys.
        unread = BaseModelOutput(last_hidden_state=torch.zeros(1, memory.slots, self._width))
        both = cache_utils.EncoderDecoderCache(cache, crossed)
        return self.model(encoder_outputs=unread, cache=both, **arguments)


def _filled(buffers: LayerBuffers) -> Any:
    layer = cache_utils.DynamicLayer()
    layer.keys, layer.values, layer.is_initialized = buffers.key, buffers.value, True
    return layer
