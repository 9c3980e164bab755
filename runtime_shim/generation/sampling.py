"""Chooses the next token from its logits."""

import dataclasses
import math
from collections.abc import Sequence
from numbers import Integral, Real
from typing import Any

import numpy as np

from runtime_shim.generation.penalties import Penalties
from runtime_shim.generation.truncation import candidates
from serialization import InputError, VkpteError
from serialization.extras.generation import Settings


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
    """Chooses the tokens of one reply. An argument that is None takes the model's own setting."""

    def __init__(
        self,
        settings: Settings,
        temperature: Any,
        top_p: Any,
        seed: Any,
        prompt: Sequence[int] = (),
        max_tokens: int = 0,
    ) -> None:
        check_sampling(temperature, top_p, seed)
        self._settings = dataclasses.replace(
            settings,
            temperature=float(settings.temperature if temperature is None else temperature),
            top_p=float(settings.top_p if top_p is None else top_p),
        )
        self._penalties = Penalties(settings, prompt, max_tokens)
        self._random = np.random.default_rng(None if seed is None else int(seed))

    def choose(self, logits: np.ndarray, history: Sequence[int]) -> int:
        """The next token. This may overwrite `logits`."""
        ids, chances = self.distribution(logits, history)
        if len(ids) == 1:
            return int(ids[0])
        running = chances.cumsum(dtype=np.float64)
        return int(ids[np.searchsorted(running, self._random.random() * running[-1], "right")])

    def distribution(
        self, logits: np.ndarray, history: Sequence[int]
    ) -> tuple[np.ndarray, np.ndarray]:
        """The ids that may come next, and their probabilities. May overwrite `logits`."""
        if not (self._settings.remove_invalid_values or math.isfinite(largest := logits.max())):
            raise VkpteError(
                f"the model gave {largest} as a logit; if it is in fp16, export it in fp32"
            )
        with np.errstate(over="ignore"):
            self._penalties.apply(logits, history)
            if not math.isfinite(logits[best := logits.argmax()]):
                raise InputError(
                    f"the model's generation settings leave no token to follow these "
                    f"{len(history)}; export it with a less strict generation config"
                )
            if self._settings.temperature:
                return candidates(logits, self._settings)
        return np.array([best]), np.ones(1)
