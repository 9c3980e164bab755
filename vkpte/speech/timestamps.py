"""Whisper's timestamps: which may come next, and how they cut a window's tokens into segments.

A segment is a timestamp, some text and a later timestamp. The next one starts no earlier.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np


class Span(NamedTuple):
    """A segment. Its times are counted in timestamps from the start of its window."""

    tokens: list[int]
    start: int
    end: int


@dataclass(frozen=True)
class Timestamps:
    zero: int
    """The token of the first timestamp."""
    words: int
    """The tokens before this one are text."""
    latest_start: int | None

    def restrict(self, written: Sequence[int], logits: np.ndarray) -> None:
        """Rule out, in place, what cannot follow the tokens that are written."""
        others, times = logits[: self.zero], logits[self.zero :]
        others[-1] = -np.inf  # The token that turns timestamps off.
        given = [token - self.zero for token in written if token >= self.zero]
        if not written:
            others[:] = -np.inf
            if self.latest_start is not None:
                times[self.latest_start + 1 :] = -np.inf
        elif written[-1] < self.zero:
            times[: given[-1] + 1 if given else 0] = -np.inf
        elif len(written) > 1 and written[-2] < self.zero:  # A segment has ended.
            others[: self.words] = times[: given[-1]] = -np.inf
        else:
            times[:] = -np.inf
        # The chance of an end is spread over many timestamps, so they are weighed together.
        if np.logaddexp.reduce(times, dtype=np.float64) > others.max():
            others[:] = -np.inf

    def spans(self, tokens: list[int], length: int) -> tuple[list[Span], int | None]:
        """The whole segments of a window of this length.

        Also where the next window starts, if this one ends inside a segment.
        """
        is_time = [token >= self.zero for token in tokens]
        cuts = [at + 1 for at, pair in enumerate(pairwise(is_time)) if all(pair)]
        if not cuts:
            given = [token - self.zero for token in tokens if token >= self.zero]
            return [Span(tokens, 0, given[-1] if given and given[-1] else length)], None
        is_whole = is_time[-2:] == [False, True]
        spans = [
            Span(tokens[first:last], tokens[first] - self.zero, tokens[last - 1] - self.zero)
            for first, last in pairwise([0, *cuts, *[len(tokens)] * is_whole])
        ]
        if is_whole:
            return spans, None
        spans[-1].tokens.append(tokens[cuts[-1]])  # transformers keeps this timestamp too.
        return spans, spans[-1].end
