"""Decoders for the replies that are under way."""

from collections import deque
from collections.abc import Sequence
from typing import Protocol

from runtime_shim.generation.decoder import Decoder

_MAX_IDLE = 4  # Caches that no reply is using. They are kept for the prefixes that they hold.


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
