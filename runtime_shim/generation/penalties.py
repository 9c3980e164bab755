"""Changes logits by what has been written so far, in the order of transformers' processors."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from serialization.extras.generation import Settings


class Penalties:
    """The penalties for one reply. They apply to greedy decoding as well as to sampling."""

    def __init__(
        self,
        settings: Settings,
        prompt: Sequence[int],
        max_tokens: int,
        source: Sequence[int] | None = None,
    ) -> None:
        """`source` is the encoder's text. With no encoder, the prompt stands for it."""
        self._settings, self._prompt, self._max_tokens = settings, list(prompt), max_tokens
        self._source = list(prompt if source is None else source)
        self._biases = _Biases(settings.sequence_bias)
        # A stop token by itself is never a bad word.
        stops = [[token] for token in settings.stop_tokens]
        self._bad_words = _Biases((w, -np.inf) for w in settings.bad_words_ids if w not in stops)

    @property
    def only_lower(self) -> bool:
        """Whether every logit ends at or below the model's own."""
        settings = self._settings
        return settings.encoder_repetition_penalty <= 1 <= settings.repetition_penalty and not (
            settings.sequence_bias
            or settings.forced_bos_token_id
            or settings.forced_eos_token_id
            or settings.remove_invalid_values
            or settings.exponential_decay_length_penalty
        )

    def apply(self, logits: np.ndarray, history: Sequence[int]) -> None:
        """Change `logits` in place. `history` is the prompt, followed by the reply so far."""
        settings, prompt = self._settings, self._prompt
        written = len(history) - len(prompt)
        self._biases.add(logits, history)
        _penalise(logits, self._source, 1 / settings.encoder_repetition_penalty)
        _penalise(logits, history, settings.repetition_penalty)
        _forbid(logits, _repeats(history, history, settings.no_repeat_ngram_size))
        _forbid(logits, _repeats(self._source, history, settings.encoder_no_repeat_ngram_size))
        self._bad_words.add(logits, history)
        least = settings.min_new_tokens
        if written < (settings.min_length - len(prompt) if least is None else least):
            _forbid(logits, settings.stop_tokens)
        if settings.forced_bos_token_id and len(history) == 1:
            _force(logits, settings.forced_bos_token_id)
        if settings.forced_eos_token_id and written == self._max_tokens - 1:
            _force(logits, settings.forced_eos_token_id)
        if settings.remove_invalid_values:
            np.nan_to_num(logits, copy=False)
        if settings.exponential_decay_length_penalty:
            start, factor = settings.exponential_decay_length_penalty
            if written > start:
                _favour(logits, settings.stop_tokens, np.float64(factor) ** (written - start) - 1)
        _forbid(logits, settings.suppress_tokens)
        # The reply begins after a forced first token.
        if written == (1 if settings.forced_bos_token_id and len(prompt) == 1 else 0):
            _forbid(logits, settings.begin_suppress_tokens)


class _Biases:
    """Biases a sequence's last token when the history ends with its other tokens."""

    def __init__(self, biases: Iterable[Sequence]) -> None:
        self._after: dict[tuple[int, ...], dict[int, float]] = {}
        for tokens, bias in biases:
            self._after.setdefault(tuple(tokens[:-1]), {})[tokens[-1]] = bias
        self._lengths = sorted(set(map(len, self._after)))

    def add(self, logits: np.ndarray, history: Sequence[int]) -> None:
        for token, bias in self._matches(history):
            if token < len(logits):
                logits[token] += bias

    def _matches(self, history: Sequence[int]) -> Iterator[tuple[int, float]]:
        for length in self._lengths:
            if length <= len(history):
                yield from self._after.get(tuple(history[len(history) - length :]), {}).items()


def _repeats(text: Sequence[int], history: Sequence[int], size: int) -> list[int]:
    """The tokens that would make `history` end in one of the n-grams of `text`."""
    if not 0 < size <= len(text):
        return []
    ngrams = sliding_window_view(np.array(text), size)
    start = np.array(history[len(history) - size + 1 :])
    return list(ngrams[(ngrams[:, :-1] == start).all(axis=1), -1])


def _penalise(logits: np.ndarray, tokens: Sequence[int], penalty: float) -> None:
    if penalty != 1:
        old = logits[seen := np.array(tokens, np.intp)]
        logits[seen] = np.where(old < 0, old * penalty, old / penalty)


def _favour(logits: np.ndarray, tokens: Sequence[int], share: float) -> None:
    for token in set(_known(logits, tokens)):
        if np.isfinite(old := logits[token]) and old:
            # Stay finite, or the sampler would take this for an overflow in the model.
            logits[token] = min(old + abs(old) * share, np.finfo(logits.dtype).max)


def _forbid(logits: np.ndarray, tokens: Sequence[int]) -> None:
    if tokens:
        logits[_known(logits, tokens)] = -np.inf


def _force(logits: np.ndarray, tokens: Sequence[int]) -> None:
    logits[:] = -np.inf
    logits[_known(logits, tokens)] = 0


def _known(logits: np.ndarray, tokens: Sequence[int]) -> list[int]:
    return [token for token in tokens if token < len(logits)]
