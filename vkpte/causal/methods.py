"""The modules that become a language model's methods. They share the model's weights."""

from typing import Any

import numpy as np
import torch
import transformers
from torch import nn
from torch.nn import functional

_ATTENTION = "vkpte_cached"


class Forward(nn.Module):
    """Every position's logits, with no cache."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, input_ids: torch.Tensor, attention_mask: torch.Tensor) -> dict[str, Any]:
        result = self.model(input_ids=input_ids, attention_mask=attention_mask, use_cache=False)
        return {"logits": result.logits}


class Decode(nn.Module):
    """Stores the tokens' keys and values at `positions`, and gives the last token's logits.

    The model's own cache classes keep their length in state that export cannot follow. Its
    attention function can be replaced, though, and that is where this cache is written and read.
    """

    def __init__(self, model: Any, context: int) -> None:
        super().__init__()
        config = model.config
        heads = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
        depth = (
            getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        )
        self.model, self.context = model, context
        layers = range(config.num_hidden_layers)
        self.cache = nn.ModuleList(_LayerCache((1, heads, context, depth)) for _ in layers)
        transformers.AttentionInterface.register(_ATTENTION, _attend)

    def forward(self, input_ids: torch.Tensor, positions: torch.Tensor) -> dict[str, Any]:
        # In this form, the exporter turns masked attention into its cached kernel.
        visible = torch.arange(self.context) <= positions.unsqueeze(1)
        config = self.model.config
        usual, config._attn_implementation = config._attn_implementation, _ATTENTION
        try:
            hidden = self.model.base_model(
                input_ids=input_ids,
                position_ids=positions.unsqueeze(0),
                use_cache=False,
                vkpte_step=(self.cache, positions, visible),
            ).last_hidden_state
        finally:
            config._attn_implementation = usual
        return {"logits": self.model.get_output_embeddings()(hidden[:, -1])}


class _LayerCache(nn.Module):
    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__()
        for name in ("key", "value"):
            # numpy's zeros take no memory until they are written, and export only reads them.
            self.register_buffer(name, torch.from_numpy(np.zeros(shape, np.float32)))


def _attend(
    module: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    _mask: None,
    *,
    vkpte_step: tuple[Any, torch.Tensor, torch.Tensor],
    scaling: float | None = None,
    **_: Any,
) -> tuple[torch.Tensor, None]:
    layers, positions, visible = vkpte_step
    cache = layers[module.layer_idx]
    cache.key.index_copy_(2, positions, key)
    cache.value.index_copy_(2, positions, value)
    result = functional.scaled_dot_product_attention(
        query, cache.key, cache.value, visible, scale=scaling, enable_gqa=True
    )
    return result.transpose(1, 2), None
