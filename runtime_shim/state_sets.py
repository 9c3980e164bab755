"""Several sets of one program's mutable buffers, as its conversations and beams need.

A key-value cache is copied and read only as far as it is filled. Any other buffer goes whole.
"""

import contextlib
from collections.abc import Collection, Iterator, Sequence

import numpy as np

from runtime_shim.compiler.tensor import State
from runtime_shim.delegate import Delegate, device_state
from runtime_shim.player.device.memory import Allocation
from runtime_shim.player.player import Player
from runtime_shim.player.state import DeviceState, StateSet
from serialization.vk.operator_names import RANDOM_STATE


class StateSets:
    """Callers hold the program's lock."""

    def __init__(self, player: Player, delegates: Sequence[Delegate]) -> None:
        self._player, self._delegates = player, delegates
        self.default = player.states
        """The set that `Program.run` and `reset` work on."""
        self._others: set[StateSet] = set()
        self.dropped: list[StateSet] = []
        """Any thread, and the garbage collector, may add a set here. `select` then frees it."""

    @property
    def resident_bytes(self) -> int:
        every = (self.default, *self._others)
        return sum(state.resident_bytes for each in every for state in each.on_device.values())

    def new(self, lender: StateSet | None = None, borrowed: Collection[str] = ()) -> StateSet:
        """A set with the buffers' initial values. It takes memory as runs need it."""
        self._others.add(states := StateSet(lender or self.default, {*borrowed, RANDOM_STATE}))
        return states

    def select(self, states: StateSet) -> None:
        """Later runs work on this set. A run that failed is undone first, in its own set."""
        player = self._player
        if states is player.states and not self.dropped:
            return
        with player.device.exclusive():
            player.journal.roll_back()
            player.states = states
            while self.dropped:
                self._free(self.dropped.pop())

    def buffers(self) -> dict[str, State]:
        """Those that each set has its own of."""
        every = (state for each in self._delegates for state in each.graph.states.values())
        return {state.name: state for state in every if state.name != RANDOM_STATE}

    def copy(self, source: StateSet, start: int, stop: int) -> None:
        """Give the selected set the values of `source`: of a cache, those of these slots.

        It must have run already, so that the memory limit has allowed its buffers.
        """
        player, caches = self._player, self._caches()
        with player.device.exclusive():
            player.journal.roll_back()
            pairs: list[tuple[Allocation, Allocation]] = []
            for name, target in player.states.on_device.items():
                slots = (start, stop) if name in caches else None
                if (own := source.holder(name).on_device[name]) is not target:
                    pairs += zip(_ranges(own, slots), _ranges(target, slots), strict=True)
            self._mark_written(stop)
            player.device.transfer.copy_all(pairs)
            player.device.queue.wait()

    def nbytes(self, name: str, slots: int) -> int:
        """The size of what `read` gives."""
        state = self.buffers()[name]
        whole = device_state(self._player, state).nbytes(state.whole_shape)
        return whole // state.whole_shape[-2] * slots if name in self._caches() else whole

    def read(self, name: str, slots: int) -> Iterator[np.ndarray]:
        """The bytes of one of the selected set's buffers, in pieces. A cache has `slots` filled."""
        with self._memory(name, slots) as ranges:
            for memory in ranges:
                self._player.device.transfer.read(memory, 0, piece := np.empty(memory.size, "u1"))
                yield piece

    def write(self, name: str, slots: int, content: bytes) -> None:
        """The reverse of `read`. The caches must have grown to that many slots."""
        with self._memory(name, slots) as ranges:
            self._mark_written(slots)
            left = memoryview(content)
            for memory in ranges:
                self._player.device.transfer.write(memory, 0, left[: memory.size])
                left = left[memory.size :]
            self._player.device.queue.wait()

    @contextlib.contextmanager
    def _memory(self, name: str, slots: int) -> Iterator[list[Allocation]]:
        player = self._player
        with player.device.exclusive():
            player.journal.roll_back()
            state = device_state(player, self.buffers()[name])
            if state.fresh:  # No run has used it yet.
                state.hold(
                    state.shape or self.buffers()[name].whole_shape, player.forget_recordings
                )
            yield _ranges(state, (0, slots) if name in self._caches() else None)

    def _caches(self) -> set[str]:
        return {state.name for each in self._delegates for state in each.graph.caches}

    def _mark_written(self, slots: int) -> None:
        for caches in (each.caches for each in self._delegates if each.caches):
            caches.written = max(caches.written, slots)

    def _free(self, states: StateSet) -> None:
        self._player.device.queue.wait()
        for delegate in self._delegates:
            delegate.forget(states)
        for state in states.on_device.values():
            state.release()
        self._others.discard(states)


def _ranges(state: DeviceState, slots: tuple[int, int] | None) -> list[Allocation]:
    assert state.memory and state.shape is not None
    if slots is None:
        return [state.memory.part(0, state.nbytes(state.shape))]
    return list(state.slot_ranges(*slots))
