"""Lets a program's key-value caches grow with the text, so that they cost what is used."""

import sys
from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np

from runtime_shim.execution.plan import Value
from runtime_shim.execution.resources import Resources
from runtime_shim.lowering.caches import find_caches
from runtime_shim.lowering.graph import Graph
from runtime_shim.weights.state import State

_FIRST_SLOTS = 256
"""They start with this many slots, and double. Each step costs new plans."""


class Caches:
    def __init__(self, resources: Resources) -> None:
        self._resources = resources
        self._states: list[State] = []
        self._positions: dict[Graph, set[int]] = {}
        self._slots = self._wanted = self._most = _FIRST_SLOTS

    def shrink(self, graphs: Sequence[Graph], on_host: Iterable[State]) -> None:
        """Find the caches, before anything has run. A buffer with a second user stays whole."""
        users = Counter([*on_host, *(s for graph in graphs for s in graph.states.values())])
        for graph in graphs:
            for keys, values, positions in find_caches(graph):
                if users[keys] == users[values] == 1 and keys.size and values.size:
                    self._states += keys, values
                    self._positions.setdefault(graph, set()).add(positions)
                    self._most = max(self._most, keys.shape[-2])
        self._resize()

    def make_room(self, graph: Graph, inputs: Sequence[Value]) -> None:
        """Grow to hold the positions among a graph's inputs."""
        for at in self._positions.get(graph, ()) if self._slots < self._most else ():
            positions = np.asarray(inputs[at])
            # A negative position counts from the end of the whole buffer.
            is_plain = positions.dtype.kind == "i" and positions.min(initial=0) >= 0
            needed = 1 << int(positions.max(initial=0)).bit_length() if is_plain else sys.maxsize
            if (wanted := min(needed, self._most)) > self._wanted:
                self._resources.admit(self._growth(wanted))
                self._wanted = wanted
        if self._wanted != self._slots:
            self._resize()

    def _growth(self, slots: int) -> int:
        """The bytes that this takes. One buffer at a time exists twice."""
        new = sum(s.nbytes // s.tensor.shape[-2] * min(slots, s.shape[-2]) for s in self._states)
        old = [state.resident_bytes for state in self._states]
        return new - sum(old) + max(old)

    def _resize(self) -> None:
        """If Ctrl-C cuts this short, the next run finishes it."""
        resources = self._resources
        resources.epoch += 1
        for state in self._states:
            state.resize(resources.device, resources.pool, self._wanted)
        self._slots = self._wanted
