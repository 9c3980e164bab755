"""What quantisation costs, measured against the original model."""

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch

_WORST = 3
_MOST_DB = 150.0
"""About all that float32 can show. An exact result counts as this, which JSON can hold."""


class LayerErrors:
    """Each layer's own error: that of its result, for the same input."""

    def __init__(self) -> None:
        self._energies: dict[str, torch.Tensor] = defaultdict(lambda: torch.zeros(2).double())

    def add(self, name: str, got: torch.Tensor, expected: torch.Tensor) -> None:
        self._energies[name] += _energies(got, expected)

    def worst(self) -> dict[str, float]:
        ranked = sorted((_snr_db(energies), name) for name, energies in self._energies.items())
        return {name: snr for snr, name in ranked[:_WORST]}


@dataclass(frozen=True)
class QuantisationCost:
    inputs: str
    """What it was measured on, in words."""
    snr_db: float
    """The signal-to-noise ratio of the output where it is lowest."""
    worst_layers: dict[str, float]
    """The weights whose layers' own results have the lowest such ratio."""
    kl: float | None = None
    """For a language model, the mean divergence of its predictions from the original's, in nats."""
    top1: float | None = None
    """The share of positions at which the two have the same likeliest token."""
    tokens: int | None = None

    @classmethod
    def of(
        cls, outputs: Iterable[tuple[Any, Any]], logits: bool, layers: LayerErrors, inputs: str
    ) -> "QuantisationCost | None":
        """From pairs of a quantised output and the original's. None if none holds floats."""
        pairs = [
            (got, expected)
            for got, expected in outputs
            if isinstance(got, torch.Tensor) and got.is_floating_point() and got.numel()
            if got.shape == expected.shape
        ]
        if not pairs:
            return None
        snr = min(_snr_db(_energies(*pair)) for pair in pairs)
        if not logits:
            return cls(inputs, snr, layers.worst())
        got, expected = (side.reshape(-1, side.shape[-1]).float() for side in pairs[0])
        kl, top1 = divergences(got, expected).mean(), (got.argmax(1) == expected.argmax(1)).float()
        return cls(inputs, snr, layers.worst(), float(kl), float(top1.mean()), len(got))

    def lines(self) -> list[str]:
        cost = f"an SNR of {self.snr_db:.1f} dB, with {self.inputs}"
        if self.kl is not None:
            cost = (
                f"KL {self.kl:.3g} and top-1 agreement {self.top1:.0%}, over {self.tokens} tokens "
                f"of {self.inputs}"
            )
        worst = ", ".join(f"'{name}' {snr:.1f} dB" for name, snr in self.worst_layers.items())
        return [f"cost: {cost}", f"worst layers: {worst}"] if worst else [f"cost: {cost}"]


def divergences(got: torch.Tensor, expected: torch.Tensor) -> torch.Tensor:
    """For each row of logits, the KL divergence of `got` from `expected`."""
    original = expected.log_softmax(-1)
    terms = original.exp() * (original - got.log_softmax(-1))
    return terms.nan_to_num(0).sum(-1).clamp(min=0)


def _energies(got: torch.Tensor, expected: torch.Tensor) -> torch.Tensor:
    sides = (side.nan_to_num(0, 0, 0) for side in (expected.float(), got.float() - expected))
    norms = [torch.linalg.vector_norm(side, dtype=torch.float64) for side in sides]
    return torch.stack(norms).square()


def _snr_db(energies: torch.Tensor) -> float:
    signal, noise = energies.tolist()
    if not (signal and noise):
        return -_MOST_DB if noise else _MOST_DB
    return min(10 * math.log10(signal / noise), _MOST_DB)
