"""Lets a run change its mutable buffers wholly or not at all.

A run notes how to undo each write before it makes it, and drops the notes when it succeeds. Notes
that are left belong to a run that raised or was interrupted, and the next run undoes them first.
Nothing depends on an exception handler, which a second Ctrl-C could cut short.
"""

from collections.abc import Callable

Undo = Callable[[], object]
"""Undoes one write. It must be safe to call twice, since Ctrl-C may cause a retry."""


class Journal:
    def __init__(self) -> None:
        self._undos: list[Undo] = []
        self._fetch: Callable[[], list[Undo]] | None = None

    def add(self, undo: Undo) -> None:
        self.collect()
        self._undos.append(undo)

    def add_from_arena(self, fetch: Callable[[], list[Undo]]) -> None:
        """Note that a run keeps its old values in the arena. `fetch` reads them, and returns the
        undos.

        It is called only if the arena is reused before the run has succeeded, or if the run fails.
        """
        self.collect()
        self._fetch = fetch

    def collect(self) -> None:
        """Read any old values out of the arena. Call this before the arena is written or moved."""
        if self._fetch:
            self._undos, self._fetch = self._undos + self._fetch(), None

    def roll_back(self) -> None:
        self.collect()
        while self._undos:
            self._undos[-1]()
            self._undos.pop()

    def clear(self) -> None:
        self._undos, self._fetch = [], None
