"""Chooses the next token from its logits."""

import math
from collections.abc import Sequence
from numbers import Integral, Real
from typing import Any

import numpy as np

from serialization import InputError, VkpteError
from serialization.generation import Settings


def check_sampling(temperature: Any, top_p: Any, seed: Any) -> None:
    if temperature is not None and not (
        isinstance(temperature, Real) and 0 <= float(temperature) < math.inf
    ):
        raise InputError(f"the temperature is {temperature!r}; give a number from 0 up")
    if top_p is not None and not (isinstance(top_p, Real) and 0 < float(top_p) <= 1):
        raise InputError(f"top-p is {top_p!r}; give a number above 0, and at most 1")
    if seed is not None and not (isinstance(seed, Integral) and int(seed) >= 0):
        raise InputError(f"the seed is {seed!r}; give a whole number from 0 up")


class Sampler:
    """An argument that is None takes the model's own setting."""

    def __init__(self, settings: Settings, temperature: Any, top_p: Any, seed: Any) -> None:
        temperature = settings.temperature if temperature is None else temperature
        top_p = settings.top_p if top_p is None else top_p
        check_sampling(temperature, top_p, seed)
        self._temperature, self._top_p = float(temperature), float(top_p)
        self._top_k, self._penalty = settings.top_k, settings.repetition_penalty
        self._random = np.random.default_rng(None if seed is None else int(seed))

    def choose(self, logits: np.ndarray, history: Sequence[int]) -> int:
        """May overwrite `logits`."""
        best = int(logits.argmax())
        if not math.isfinite(logits[best]):
            raise VkpteError(
                f"the model gave {logits[best]} as a logit; if it is in fp16, export it in fp32"
            )
        if not self._temperature:
            return best
        if self._penalty != 1:
            seen = np.array(history, np.intp)
            old = logits[seen]
            logits[seen] = np.where(old > 0, old / self._penalty, old * self._penalty)
        ids = None
        if 0 < self._top_k < len(logits):
            ids = np.argpartition(logits, -self._top_k)[-self._top_k :]
            logits = logits[ids]
        with np.errstate(over="ignore"):
            weights = np.exp((logits - logits.max()) / max(self._temperature, 1e-30))
        if self._top_p < 1:
            weights[weights < self._least_in_nucleus(weights)] = 0
        chosen = self._draw(weights)
        return chosen if ids is None else int(ids[chosen])

    def _least_in_nucleus(self, weights: np.ndarray) -> float:
        total = float(weights.sum())
        # All of the tokens below this bound weigh less than what top-p drops, so need no sorting.
        bound = (1 - self._top_p) * total / len(weights)
        ranked = np.sort(weights[weights >= min(bound, 1)])[::-1]
        last = int(np.searchsorted(ranked.cumsum(dtype=np.float64), self._top_p * total))
        return float(ranked[min(last, len(ranked) - 1)])

    def _draw(self, weights: np.ndarray) -> int:
        running = weights.cumsum(dtype=np.float64)
        return int(np.searchsorted(running, self._random.random() * running[-1], side="right"))
