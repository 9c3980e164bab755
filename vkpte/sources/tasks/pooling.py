"""Makes a sentence's embedding from its tokens' vectors, in modules that export can trace."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from vkpte.sources.sharing import shallow_twin
from vkpte.tasks.record import EMBEDDING


def _weighted(tokens: Tensor, weights: Tensor) -> Tensor:
    """The weights are divided first, so that the sum cannot overflow in float16."""
    return (tokens * (weights / weights.sum(1, keepdim=True).clamp(min=1))).sum(1)


def _last(tokens: Tensor, mask: Tensor, ranks: Tensor) -> Tensor:
    return _weighted(tokens, mask * (ranks == ranks.amax(1, keepdim=True)))


# Each takes the tokens' vectors, a mask of the tokens that count, and their ranks from 1 up.
POOLINGS: dict[str, Callable[[Tensor, Tensor, Tensor], Tensor]] = {
    "cls": lambda tokens, mask, _: _weighted(tokens, mask * (mask.cumsum(1) == 1)),
    "max": lambda tokens, mask, _: tokens.masked_fill(mask == 0, -torch.inf).amax(1),
    "mean": lambda tokens, mask, _: _weighted(tokens, mask),
    "mean_sqrt_len_tokens": lambda tokens, mask, _: _weighted(tokens, mask) * mask.sum(1).sqrt(),
    "weightedmean": lambda tokens, mask, ranks: _weighted(tokens, mask * ranks),
    "lasttoken": _last,
}


class SentenceHead(nn.Module):
    """Pools in each of the `modes`, joins the results, and applies the `layers`.

    Args:
        skipped: how many of the first tokens are a prompt that is not pooled.
        width: how many of the result's elements are kept. None is all.
    """

    def __init__(
        self, modes: Sequence[str], layers: Sequence[nn.Module], skipped: int, width: int | None
    ) -> None:
        super().__init__()
        self.modes, self.skipped, self.width = modes, skipped, width
        self.layers = nn.Sequential(*layers)

    def forward(self, tokens: Tensor, mask: Tensor | None) -> Tensor:
        mask = torch.ones_like(tokens[..., :1]) if mask is None else mask[..., None].float()
        ranks = mask.cumsum(1)
        if self.skipped:
            mask = mask * (ranks > self.skipped)
        pooled = torch.cat([POOLINGS[mode](tokens, mask, ranks) for mode in self.modes], dim=-1)
        return self.layers(pooled)[:, : self.width]


class DenseLayer(nn.Module):
    def __init__(self, linear: nn.Linear, activation: nn.Module, residual: nn.Module | None):
        super().__init__()
        self.linear, self.activation, self.residual = linear, activation, residual

    def forward(self, x: Tensor) -> Tensor:
        result = self.activation(self.linear(x))
        return result if self.residual is None else result + self.residual(x)


class UnitLength(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return nn.functional.normalize(x, dim=-1)


def make_embedder(base_model: Any, head: SentenceHead) -> Any:
    """A model with the same layers and inputs, whose one output is the embedding."""
    twin = shallow_twin(base_model)
    twin.sentence_head = head.eval().requires_grad_(False)

    def pool(module: Any, _: Any, inputs: dict[str, Any], outputs: Any) -> dict[str, Tensor]:
        return {EMBEDDING: module.sentence_head(outputs[0], inputs.get("attention_mask"))}

    twin.register_forward_hook(pool, with_kwargs=True)
    return twin
