"""The model as one reply sees it: ids in, and the next token's logits out."""

import contextlib
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from runtime_shim.delegate import Shortlist
from runtime_shim.generation.decoder import Decoder
from runtime_shim.generation.drafts import Drafter
from runtime_shim.generation.pool import Lender


@dataclass(frozen=True)
class Request:
    prompt: list[int]
    before: list[int]
    """The ids whose text the reply continues."""
    source: np.ndarray | None = None
    """The encoder's input, if there is an encoder."""

    @property
    def source_tokens(self) -> list[int] | None:
        if self.source is None:
            return None
        return self.source.ravel().tolist() if self.source.dtype.kind == "i" else []


class Predictor:
    """It borrows a decoder from its first step until it is closed."""

    def __init__(
        self,
        request: Request,
        lender: Lender,
        hold: Callable[[], contextlib.AbstractContextManager[object]],
        drafter: Drafter | None = None,
    ) -> None:
        """`hold` keeps other threads out, and binds the reply's adapter."""
        self.request, self._lender, self._hold = request, lender, hold
        self._decoder: Decoder | None = None
        self._drafter = drafter
        self._ahead: deque[tuple[int, np.ndarray]] = deque()
        """The rest of a draft that has been checked: each token, and the logits after it."""
        self.cached = 0
        """How many of the prompt's tokens the cache already held."""
        self.prefilled_at: float | None = None

    @contextlib.contextmanager
    def turn(self) -> Iterator[tuple[Decoder, bool]]:
        """The decoder, and whether its cache is as this reply's last step left it."""
        with self._hold():
            decoder = self._decoder = self._decoder or self._lender.lend(self.request.prompt)
            with decoder.turn() as is_current:
                follows, decoder.user = is_current and decoder.user is self.request, None
                yield decoder, follows
                decoder.user = self.request

    def predict(self, ids: Sequence[int], shortlist: Shortlist | None = None) -> Any:
        """The logits after `ids`, or what the shortlist makes of them. Each call adds one id."""
        if self._ahead and self._ahead[0][0] == ids[-1]:
            return self._ahead.popleft()[1]
        self._ahead.clear()
        with self.turn() as (decoder, follows):
            if self.request.source is not None and not follows:
                decoder.encode(self.request.source)
            cached = len(ids) - 1 if follows else decoder.rewind(ids)
            decoder.keep(cached)
            room = decoder.draft_room(len(ids)) if follows and self._drafter else 0
            if room and self._drafter and (draft := self._drafter.propose(ids, room)):
                logits, *later = decoder.feed([ids[-1], *draft], every=True)
                self._ahead.extend(zip(draft, later, strict=False))
            else:
                logits = decoder.feed(ids[cached:], shortlist)
        if self.prefilled_at is None:
            self.cached, self.prefilled_at = cached, time.perf_counter()
        return logits

    def close(self) -> None:
        decoder, self._decoder = self._decoder, None
        if decoder:
            self._lender.take_back(decoder)
        if self._drafter:
            self._drafter.close()
