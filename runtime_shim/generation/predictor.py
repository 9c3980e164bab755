"""The model as one reply sees it: ids in, and the next token's logits out."""

import contextlib
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from runtime_shim.delegate import Shortlist
from runtime_shim.generation.decoder import Decoder

_MAX_IDLE = 4  # Caches that no reply is using. They are kept for the prefixes that they hold.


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


class Lender(Protocol):
    def lend(self, prompt: Sequence[int]) -> Decoder: ...
    def take_back(self, decoder: Decoder) -> None: ...


class DecoderPool:
    """Gives each reply that is under way a cache of its own."""

    def __init__(self, first: Decoder) -> None:
        self._first, self._idle = first, deque([first])

    def lend(self, prompt: Sequence[int]) -> Decoder:
        """The idle one that holds most of the prompt. Callers hold the generator's lock."""
        if not (idle := list(self._idle)):
            return self._first.fork()
        best = max(idle, key=lambda each: (each.shared_with(prompt), each is self._first))
        self._idle.remove(best)
        return best

    def take_back(self, decoder: Decoder) -> None:
        """This takes no lock and does no work on the device, as the garbage collector may call."""
        if decoder is self._first or len(self._idle) < _MAX_IDLE:
            self._idle.append(decoder)


class Predictor:
    """It borrows a decoder from its first step until it is closed."""

    def __init__(
        self,
        request: Request,
        lender: Lender,
        hold: Callable[[], contextlib.AbstractContextManager[object]],
    ) -> None:
        """`hold` keeps other threads out, and binds the reply's adapter."""
        self.request, self._lender, self._hold = request, lender, hold
        self._decoder: Decoder | None = None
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
        with self.turn() as (decoder, follows):
            if self.request.source is not None and not follows:
                decoder.encode(self.request.source)
            cached = len(ids) - 1 if follows else decoder.rewind(ids)
            logits = decoder.feed(ids[cached:], shortlist)
        if self.prefilled_at is None:
            self.cached, self.prefilled_at = cached, time.perf_counter()
        return logits

    def close(self) -> None:
        decoder, self._decoder = self._decoder, None
        if decoder:
            self._lender.take_back(decoder)
