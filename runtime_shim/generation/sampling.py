"""Chooses the next token from its logits."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from functools import partial
from numbers import Integral, Real
from typing import Any, cast

import numpy as np

from runtime_shim.delegate import Shortlist
from runtime_shim.generation.penalties import Penalties
from runtime_shim.generation.truncation import candidates
from serialization import InputError, VkpteError
from serialization.extras.generation import Settings

LogitsProcessor = Callable[[Sequence[int], np.ndarray], np.ndarray | None]
"""Gets the ids so far and the next one's logits. It changes those in place, or returns others."""

Distribution = tuple[np.ndarray, np.ndarray]
"""The ids that may come next, and their probabilities."""

_LONGEST_SHORTLIST = 128
_SPARE = 15  # Shortlisted tokens past top-k's, to replace the ones that a penalty lowers.

# Each option's name in a message, its type, its range, and that range in words.
_OPTIONS: dict[str, tuple[str, type, Callable[[Any], bool], str]] = {
    "temperature": ("the temperature", Real, lambda v: 0 <= v < math.inf, "a number from 0 up"),
    "top_p": ("top-p", Real, lambda v: 0 < v <= 1, "a number above 0, and at most 1"),
    "seed": ("the seed", Integral, lambda v: v >= 0, "a whole number from 0 up"),
    "top_k": ("top-k", Integral, lambda v: v >= 0, "a whole number, or 0 for no limit"),
    "min_p": ("min-p", Real, lambda v: 0 <= v <= 1, "a number from 0 to 1"),
    "repetition_penalty": (
        "the repetition penalty",
        Real,
        lambda v: 0 < v < math.inf,
        "a number above 0; 1 is none",
    ),
}


def check_sampling(temperature: Any, top_p: Any, seed: Any, **others: Any) -> dict[str, Any]:
    """The options that were given, as Python's own numbers."""
    given = {"temperature": temperature, "top_p": top_p, "seed": seed, **others}
    checked = {}
    for name, value in given.items():
        label, kind, allows, wanted = _OPTIONS[name]
        if value is None:
            continue
        if not (isinstance(value, kind) and allows(value)):
            raise InputError(f"{label} is {value!r}; give {wanted}")
        checked[name] = (int if kind is Integral else float)(cast(Any, value))
    return checked


class Sampler:
    """Chooses the tokens of one reply. An option that is None takes the model's own setting."""

    def __init__(
        self,
        settings: Settings,
        temperature: Any,
        top_p: Any,
        seed: Any,
        prompt: Sequence[int] = (),
        max_tokens: int = 0,
        logits_processor: LogitsProcessor | None = None,
        source: Sequence[int] | None = None,
        **others: Any,
    ) -> None:
        options = check_sampling(temperature, top_p, seed, **others)
        self._random = np.random.default_rng(options.pop("seed", None))
        self._settings = dataclasses.replace(settings, **options)
        self._penalties = Penalties(self._settings, prompt, max_tokens, source)
        self._processor = logits_processor

    def shortlist(self, history: Sequence[int], vocabulary: int) -> Shortlist | None:
        """What a device may hand over in place of all the logits, if these settings allow it."""
        settings = self._settings
        count = settings.top_k if settings.temperature else 1
        if self._processor or settings.top_h is not None or not self._penalties.only_lower:
            return None
        if not 0 < count <= min(_LONGEST_SHORTLIST, vocabulary) - _SPARE:
            return None
        return Shortlist(count + _SPARE, partial(self._among, history, vocabulary, count))

    def _among(
        self,
        history: Sequence[int],
        vocabulary: int,
        count: int,
        values: np.ndarray,
        ids: np.ndarray,
    ) -> Distribution | None:
        """The distribution from the largest logits alone, unless another token may belong to it."""
        logits = np.zeros(vocabulary, np.float32)
        logits[ids] = values
        with np.errstate(over="ignore"):
            self._penalties.apply(logits, history)
            logits = logits[ids := np.sort(ids).astype(np.intp)]
            if not (np.isfinite(values.max()) and np.sort(logits)[-count] > values.min()):
                return None
            if not self._settings.temperature:
                return ids[[logits.argmax()]], np.ones(1)
            places, chances = candidates(logits, self._settings)
        return ids[places], chances

    def choose(self, found: np.ndarray | Distribution, history: Sequence[int]) -> int:
        """The next token, from logits, which this may overwrite, or from a shortlist's result."""
        ids, chances = found if isinstance(found, tuple) else self.distribution(found, history)
        if len(ids) == 1:
            return int(ids[0])
        running = chances.cumsum(dtype=np.float64)
        return int(ids[np.searchsorted(running, self._random.random() * running[-1], "right")])

    def distribution(self, logits: np.ndarray, history: Sequence[int]) -> Distribution:
        """This may overwrite `logits`."""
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
            if self._processor:
                logits = _processed(self._processor, logits, history)
                best = logits.argmax()
            if self._settings.temperature:
                return candidates(logits, self._settings)
        return np.array([best]), np.ones(1)


def _processed(processor: LogitsProcessor, logits: np.ndarray, ids: Sequence[int]) -> np.ndarray:
    returned = processor(tuple(ids), logits)
    result = logits if returned is None else np.array(returned, np.float32)
    if result.shape != logits.shape:
        raise InputError(f"the logits_processor gave the shape {result.shape}, not {logits.shape}")
    if not math.isfinite(largest := result.max()):
        raise InputError(f"the logits_processor left {largest} as the largest logit")
    return result
