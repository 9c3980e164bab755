"""Chooses the next token from its logits."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from functools import partial
from numbers import Integral, Real
from typing import Any

import numpy as np

from runtime_shim.delegate import Shortlist
from runtime_shim.generation.penalties import Penalties
from runtime_shim.generation.schemas import SchemaMask
from runtime_shim.generation.truncation import candidates
from serialization import InputError, VkpteError
from serialization.extras.generation import MAX_BEAMS, Settings

LogitsProcessor = Callable[[Sequence[int], np.ndarray], np.ndarray | None]
"""Gets the ids so far and the next one's logits. It changes those in place, or returns others."""

Distribution = tuple[np.ndarray, np.ndarray]
"""The ids that may come next, and their probabilities."""

_HUGE = 1e30
_LONGEST_SHORTLIST = 128
_SPARE = 15  # Shortlisted tokens past top-k's, to replace the ones that a penalty lowers.

# Each option's name in a message, its type, its range, and that range in words.
_OPTIONS: dict[str, tuple[str, Any, Callable[[Any], bool], str]] = {
    "temperature": ("the temperature", Real, lambda v: 0 <= v < _HUGE, "a number from 0 up"),
    "top_p": ("top-p", Real, lambda v: 0 < v <= 1, "a number above 0, and at most 1"),
    "seed": ("the seed", Integral, lambda v: v >= 0, "a whole number from 0 up"),
    "top_k": ("top-k", Integral, lambda v: v >= 0, "a whole number, or 0 for no limit"),
    "min_p": ("min-p", Real, lambda v: 0 <= v <= 1, "a number from 0 to 1"),
    "repetition_penalty": (
        "the repetition penalty",
        Real,
        lambda v: 0 < v < _HUGE,
        "a number above 0; 1 is none",
    ),
    "num_beams": (
        "the number of beams",
        Integral,
        lambda v: 0 < v <= MAX_BEAMS,
        f"a whole number from 1 to {MAX_BEAMS}",
    ),
    "length_penalty": (
        "the length penalty",
        Real,
        lambda v: abs(v) <= 10,
        "a number from -10 to 10",
    ),
    "early_stopping": (
        "early_stopping",
        bool | str,
        lambda v: v in (True, False, "never"),
        'True, False or "never"',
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
            raise InputError(f"{label} is {value!r:.40}; give {wanted}")
        checked[name] = int(value) if kind is Integral else float(value) if kind is Real else value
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
        schema: SchemaMask | None = None,
        **others: Any,
    ) -> None:
        options = check_sampling(temperature, top_p, seed, **others)
        self._random = np.random.default_rng(options.pop("seed", None))
        self.settings = dataclasses.replace(settings, **options)
        self._penalties = Penalties(self.settings, prompt, max_tokens, source)
        self._processor, self._schema = logits_processor, schema

    def shortlist(self, history: Sequence[int], vocabulary: int) -> Shortlist | None:
        """What a device may hand over in place of all the logits, if these settings allow it."""
        settings = self.settings
        count = settings.top_k if settings.temperature else 1
        is_changed = self._processor or self._schema or not self._penalties.only_lower
        if is_changed or settings.top_h is not None:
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
            if not self.settings.temperature:
                return ids[[logits.argmax()]], np.ones(1)
            places, chances = candidates(logits, self.settings)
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
        self._check(logits)
        with np.errstate(over="ignore"):
            if (processed := self._process(logits, history)) is None:
                raise _no_token_after(history)
            if self.settings.temperature:
                return candidates(processed, self.settings)
        return np.array([processed.argmax()]), np.ones(1)

    def beam_scores(self, logits: np.ndarray, history: Sequence[int], least: int) -> np.ndarray:
        """What each token adds to a beam's score. Sampling leaves at least `least` tokens in."""
        self._check(logits)
        settings, ruled_out = self.settings, np.full_like(logits, -np.inf)
        with np.errstate(over="ignore", invalid="ignore"):
            if (scores := self._process(_log_softmax(logits), history)) is None:
                return ruled_out
            if settings.temperature:
                kept = np.union1d(candidates(scores, settings)[0], _largest(scores, least))
                ruled_out[kept] = scores[kept] / max(settings.temperature, 1e-30)
                scores = ruled_out
            return _log_softmax(scores) if settings.renormalize_logits else scores

    def choose_several(self, scores: np.ndarray, count: int, history: Sequence[int]) -> np.ndarray:
        """The places of the best scores, or of ones drawn by their softmax, best first."""
        # The largest after adding Gumbel noise are a sample without replacement.
        noise = self._random.gumbel(size=len(scores)) if self.settings.temperature else 0
        places = _largest(scores + noise, count)
        if not len(places := places[np.isfinite(scores[places])]):
            raise _no_token_after(history)
        return places[np.argsort(-scores[places], kind="stable")]

    def _check(self, logits: np.ndarray) -> None:
        if not (self.settings.remove_invalid_values or math.isfinite(largest := logits.max())):
            raise VkpteError(
                f"the model gave {largest} as a logit; if it is in fp16, export it in fp32"
            )

    def _process(self, logits: np.ndarray, history: Sequence[int]) -> np.ndarray | None:
        """After the penalties, the caller's processor and the schema. None if no token is left."""
        if self._schema is None:
            return self._adjusted(logits, history)
        allowed = self._schema.allowed(history, len(logits))
        # Where a setting rules out all that the schema allows, the schema wins.
        for each in self._adjusted(logits.copy(), history), logits:
            if each is not None and math.isfinite((kept := np.where(allowed, each, -np.inf)).max()):
                return kept
        return None

    def _adjusted(self, logits: np.ndarray, history: Sequence[int]) -> np.ndarray | None:
        self._penalties.apply(logits, history)
        if not math.isfinite(logits.max()):
            return None
        return _processed(self._processor, logits, history) if self._processor else logits


def _no_token_after(history: Sequence[int]) -> InputError:
    return InputError(
        f"the model's generation settings leave no token to follow these {len(history)}; export "
        "it with a less strict generation config"
    )


def _log_softmax(logits: np.ndarray) -> np.ndarray:
    shifted = logits - logits.max()
    return np.asarray(shifted - np.log(np.exp(shifted).sum()))


def _largest(values: np.ndarray, count: int) -> np.ndarray:
    """Their places, in the order in which they lie."""
    return np.sort(np.argpartition(values, -min(count, len(values)))[-count:])


def _processed(processor: LogitsProcessor, logits: np.ndarray, ids: Sequence[int]) -> np.ndarray:
    returned = processor(tuple(ids), logits)
    result = logits if returned is None else np.array(returned, np.float32)
    if result.shape != logits.shape:
        raise InputError(f"the logits_processor gave the shape {result.shape}, not {logits.shape}")
    if not math.isfinite(largest := result.max()):
        raise InputError(f"the logits_processor left {largest} as the largest logit")
    return result
