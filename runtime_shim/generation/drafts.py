"""Guesses a reply's next tokens, for the model to check in one call.

A guess is kept only if the sampler, given the model's own logits, picks that very token. So a draft
changes no reply, and only saves calls. Whether one pays is judged from counts and not from a clock,
so that a seed always gives the same calls.
"""

import itertools
import operator
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from runtime_shim.generation.decoder import CHECKED, Decoder
from runtime_shim.generation.pool import DecoderPool

_LENGTHS = 3, CHECKED - 1
# What each token of a draft adds to a call, which itself costs 1. A CPU driver is bound by its
# arithmetic, and a GPU by reading the weights.
_CPU_TOKEN, _GPU_TOKEN = 0.33, 0.08
_LEAST_GAIN = 1.1

# The chances that a guess is right, at first, after matches of 1, 2-3, 4-7, 8-15 and more tokens.
_MATCH_CHANCES = 0.15, 0.35, 0.55, 0.8, 0.9
_LONGEST_MATCH = 16
_MAX_PLACES = 64  # The latest of a token's places that are searched for a match.
_MODEL_CHANCE = 0.8
_LEARNING_RATE = 0.15
_RECOVERY_RATE = 0.01  # For each token that a small model sits out, so that it is tried again.


class DraftModel(NamedTuple):
    pool: DecoderPool
    cost: float
    """Of one of its calls, as a share of the large model's."""


class _Lookup:
    """Guesses that the text goes on as it did after an earlier match of its end."""

    def __init__(self) -> None:
        self.ids: list[int] = []
        self._places: dict[int, list[int]] = defaultdict(list)
        self._next = self._matched = 0
        self._chances = list(_MATCH_CHANCES)

    def follow(self, ids: Sequence[int]) -> None:
        """Every new token of the reply shows whether a guess would have been right."""
        is_prompt = not self.ids
        for token in ids[len(self.ids) :]:
            is_right = bool(self._matched) and self.ids[self._next] == token
            if self._matched:
                kind = _kind(self._matched)
                self._chances[kind] += _LEARNING_RATE * (is_right - self._chances[kind])
            self.ids.append(token)
            if is_right:
                self._next, self._matched = self._next + 1, self._matched + 1
            elif not is_prompt or len(self.ids) == len(ids):
                places = self._places[token][-_MAX_PLACES:]
                matches = ((self._match_before(at), at) for at in places)
                self._matched, self._next = max(matches, default=(0, 0))
            self._places[token].append(len(self.ids))

    def chances(self, count: int) -> list[float]:
        lengths = range(self._matched, self._matched + count) if self._matched else ()
        return [self._chances[_kind(length)] for length in lengths]

    def guess(self, count: int) -> list[int]:
        """A match that reaches the text's end goes round again. An image's tokens are no guess."""
        following = itertools.cycle(self.ids[self._next : self._next + count])
        return list(itertools.takewhile(_is_text, itertools.islice(following, count)))

    def _match_before(self, end: int) -> int:
        most = min(end, _LONGEST_MATCH)
        return next((n for n in range(most) if self.ids[end - 1 - n] != self.ids[-1 - n]), most)


def _kind(matched: int) -> int:
    return min(matched, _LONGEST_MATCH).bit_length() - 1


def _is_text(token: int) -> bool:
    return type(token) is int


class Drafter:
    """The drafts of one reply."""

    def __init__(self, on_gpu: bool, vocabulary: int, model: DraftModel | None = None) -> None:
        self._token_cost, self._vocabulary = _GPU_TOKEN if on_gpu else _CPU_TOKEN, vocabulary
        self._lookup, self._model = _Lookup(), model
        self._decoder: Decoder | None = None
        self._model_chance, self._model_guess = _MODEL_CHANCE, list[int]()

    def propose(self, ids: Sequence[int], room: int) -> list[int]:
        """Up to `room` tokens to follow the ids, or none if they are not likely to pay."""
        self._judge_model(ids[len(self._lookup.ids) :])
        self._lookup.follow(ids)
        gain, count = self._best(self._lookup.chances(room), 0)
        if self._model:
            model_gain, model_count = self._best([self._model_chance] * room, self._model.cost)
            if model_gain > max(gain, _LEAST_GAIN):
                self._model_guess = self._ask_model(ids, model_count)
                return self._model_guess
        return self._lookup.guess(count) if gain > _LEAST_GAIN else []

    def close(self) -> None:
        decoder, self._decoder = self._decoder, None
        if self._model and decoder:
            self._model.pool.take_back(decoder)

    def _best(self, chances: list[float], guess_cost: float) -> tuple[float, int]:
        """The most tokens to expect for the cost of one plain call, and the draft's length then."""
        kept = list(itertools.accumulate(chances, operator.mul))
        return max(
            ((1 + sum(kept[:n])) / (1 + n * (self._token_cost + guess_cost)), min(n, len(kept)))
            for n in _LENGTHS
        )

    def _judge_model(self, written: Sequence[int]) -> None:
        guesses, self._model_guess = self._model_guess, []
        if not guesses and self._model_chance < _MODEL_CHANCE:
            self._model_chance += _RECOVERY_RATE * (_MODEL_CHANCE - self._model_chance)
        for guess, token in zip(guesses, written, strict=False):
            self._model_chance += _LEARNING_RATE * ((guess == token) - self._model_chance)

    def _ask_model(self, ids: Sequence[int], count: int) -> list[int]:
        assert self._model
        small = self._decoder = self._decoder or self._model.pool.lend(ids)
        fits = len(ids) + count <= small.settings.context and max(ids) < small.vocabulary
        if not (fits and all(map(_is_text, ids))):
            self.close()
            self._model = None
            return []
        guesses: list[int] = []
        with small.turn():
            waiting = ids[small.rewind(ids) :]
            for _ in range(count):
                guesses += (waiting := [int(small.feed(waiting)[: self._vocabulary].argmax())])
        return guesses
