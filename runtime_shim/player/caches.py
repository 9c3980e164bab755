"""Lets a program's key-value caches grow with the text, so that they cost what is used."""

import math
import sys
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from functools import partial

import numpy as np

from runtime_shim.compiler.compilation import Given, Shapes
from runtime_shim.compiler.graph import Graph, find_caches
from runtime_shim.player.playback import Value
from runtime_shim.player.resources import Resources
from runtime_shim.player.state import State

_FIRST_SLOTS = 256
"""They start with this many slots, and double. Each step costs new plans."""


class Caches:
    def __init__(self, resources: Resources) -> None:
        self._resources = resources
        self._states: dict[Graph, list[State]] = defaultdict(list)
        self._positions: dict[Graph, int] = {}
        self._written: Counter[Graph] = Counter()
        """The slots from this one on still have their initial values."""
        self._slots = self._wanted = self._most = _FIRST_SLOTS

    def shrink(self, graphs: Sequence[Graph], on_host: Iterable[State]) -> None:
        """Find the caches, before anything has run. A buffer with a second user stays whole."""
        users = Counter([*on_host, *(s for graph in graphs for s in graph.states.values())])
        for graph in graphs:
            for keys, values, at in find_caches(graph):
                is_own = users[keys] == users[values] == 1 and keys.size and values.size
                if is_own and self._positions.setdefault(graph, at) == at:
                    self._states[graph] += keys, values
                    self._most = max(self._most, keys.shape[-2])
        self._resize()

    def before_run(self, graph: Graph, inputs: Sequence[Value]) -> Collection[State]:
        """Grow to hold the positions among the inputs. Returns the caches that need no backup.

        Those are the ones to which a prompt only appends. A single token's backup costs nothing.
        """
        if graph not in self._positions:
            return ()
        positions, first, end = np.asarray(inputs[self._positions[graph]]), 0, sys.maxsize
        # A negative position counts from the end of the whole buffer.
        if positions.dtype.kind == "i" and positions.size and (least := int(positions.min())) >= 0:
            first, end = least, int(positions.max()) + 1
        if (wanted := min(1 << (end - 1).bit_length(), self._most)) > self._wanted:
            self._resources.admit(self._growth(wanted))
            self._wanted = wanted
        if self._wanted != self._slots:
            self._resize()
        written = self._written[graph]
        self._written[graph] = max(written, end)
        if first < written or positions.size < 2:
            return ()
        self._resources.journal.add(partial(self._clear_from, graph, written))
        return self._states[graph]

    def appended_at_first(self, graph: Graph, shapes: Shapes) -> Collection[State]:
        """What `before_run` would give for a first prompt of these shapes."""
        given = shapes[self._positions[graph]] if graph in self._positions else None
        return (
            self._states[graph] if isinstance(given, Given) and math.prod(given.shape) > 1 else ()
        )

    def reset(self) -> None:
        self._written.clear()

    def _clear_from(self, graph: Graph, slot: int) -> None:
        for state in self._states[graph]:
            state.clear_from(self._resources.device, min(slot, state.tensor.shape[-2]))
        self._written[graph] = slot

    def _all(self) -> list[State]:
        return [state for states in self._states.values() for state in states]

    def _growth(self, slots: int) -> int:
        """The bytes that this takes. One buffer at a time exists twice."""
        new = sum(s.nbytes // s.tensor.shape[-2] * min(slots, s.shape[-2]) for s in self._all())
        old = [state.resident_bytes for state in self._all()]
        return new - sum(old) + max(old)

    def _resize(self) -> None:
        """If Ctrl-C cuts this short, the next run finishes it."""
        resources = self._resources
        resources.epoch += 1
        for state in self._all():
            state.resize(resources.device, resources.pool, self._wanted)
        self._slots = self._wanted
