"""Lets a run change its mutable buffers wholly or not at all.

A run notes how to undo each write before it makes it, and drops the notes when it succeeds. Notes
that are left belong to a run that raised or was interrupted, and the next run undoes them first.
Nothing depends on an exception handler, which a second Ctrl-C could cut short.
"""

from collections.abc import Callable

Undo = Callable[[], object]
"""Calling it twice does no more than calling it once."""


class Journal:
    def __init__(self) -> None:
        self._undos: list[Undo] = []
        self._fetch: Callable[[], list[Undo]] | None = None

    def add(self, undo: Undo) -> None:
        self.collect()
        self._undos.append(undo)

    def add_from_arena(self, fetch: Callable[[], list[Undo]]) -> None:
        """The old values stay on the device, and a run that succeeds seldom has to read them."""
        self.collect()
        self._fetch = fetch

    def collect(self) -> None:
        """Must be called before the arena is written or moved."""
        if self._fetch:
            self._undos, self._fetch = self._undos + self._fetch(), None

    def roll_back(self) -> None:
        self.collect()
        while self._undos:
            self._undos[-1]()
            self._undos.pop()

    def clear(self) -> None:
        self._undos, self._fetch = [], None
