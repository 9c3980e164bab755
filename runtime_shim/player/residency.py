"""Which weights are on the device.

Without a memory budget, a weight stays once it is loaded, and programs share equal weights. With
one, weights are evicted to make room for others.
"""

import sys
from collections.abc import Callable, Collection, Hashable, Iterable
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

from runtime_shim.limits import Limits
from runtime_shim.player.device import Device
from runtime_shim.player.device.memory import Allocation, Pool
from runtime_shim.player.weight import LazyWeight
from serialization.errors import InputError
from serialization.plan import BufferRange

_RECORDING_BYTES = 16 << 20
_MAX_HEAT = 64
PIECES_IN_BUDGET = 8
"""A piece, and a recording's weights, may take an eighth of the budget. The running recording and
the next then leave most of the budget to weights that stay loaded.
"""


@dataclass(frozen=True, slots=True)
class Piece:
    """The part of a weight that is loaded at once: all of it, unless it is too large."""

    identity: Hashable
    start: int
    size: int
    weight: LazyWeight = field(compare=False)
    on_demand: bool = field(default=False, compare=False)
    """Whether only some runs use it, as with an expert."""

    @classmethod
    def of(cls, weight: LazyWeight, operand: BufferRange, most: int, on_demand: bool) -> "Piece":
        if weight.nbytes <= most and not on_demand:
            return cls(weight.identity, 0, weight.nbytes, weight)
        return cls(weight.identity, operand.start, operand.size, weight, on_demand)

    def load(self, device: Device, pool: Pool, allocation: Allocation) -> Allocation:
        try:
            self.weight.upload(device, allocation, self.start, self.size)
        except BaseException:
            device.queue.drain()
            pool.free(allocation)
            raise
        return allocation


def piece_bytes(limits: Limits, budget: int | None) -> int:
    """The most bytes of a weight that are loaded at once."""
    most = limits.max_allocation_bytes
    return most if budget is None else min(budget // PIECES_IN_BUDGET, most)


class _Store:
    """A device's weights, each with the number of programs that hold it."""

    def __init__(self, device: Device) -> None:
        self.pool = Pool(device.memory)
        self.entries: dict[Piece, Allocation] = {}
        self.holders: dict[Piece, int] = {}


_stores: WeakKeyDictionary[Device, _Store] = WeakKeyDictionary()


class SharedWeights:
    """One program's share of the device's weights. A weight is freed when its last user closes."""

    stays_put = True
    capacity = sys.maxsize

    def __init__(self, device: Device) -> None:
        self._device = device
        if device not in _stores:
            _stores[device] = _Store(device)
        self._store = _stores[device]
        self._held: set[Piece] = set()
        self.recording_bytes = _RECORDING_BYTES
        self.resident_bytes = 0

    def held(self, pieces: Iterable[Piece]) -> int:
        """The bytes of device memory that it would not have to take for these."""
        return sum(piece.size for piece in pieces if piece in self._store.entries)

    def loaded(self) -> list[tuple[Piece, Allocation]]:
        return [(piece, self._store.entries[piece]) for piece in self._held]

    def keeps(self, pieces: Collection[Piece]) -> bool:
        """Whether the pieces are on the device, and will stay there."""
        return all(piece in self._store.entries for piece in pieces)

    def acquire(self, pieces: Collection[Piece], on_move: Callable[[], None]) -> list[Allocation]:
        store = self._store
        for piece in pieces:
            if piece not in store.entries:
                allocation = store.pool.allocate(piece.size)
                store.entries[piece] = piece.load(self._device, store.pool, allocation)
            if piece not in self._held:
                store.holders[piece] = store.holders.get(piece, 0) + 1
                self._held.add(piece)
                self.resident_bytes += piece.size
        return [store.entries[piece] for piece in pieces]

    def close(self) -> None:
        store = self._store
        while self._held:
            piece = self._held.pop()
            store.holders[piece] -= 1
            if not store.holders[piece]:
                del store.holders[piece]
                store.pool.free(store.entries.pop(piece))
        self.resident_bytes = 0


class StreamedWeights:
    """Weights in a pool of fixed size. A recording's weights load while the one before runs."""

    stays_put = False

    def __init__(self, device: Device, budget: int) -> None:
        self._device = device
        self.capacity = budget
        self._pool = Pool(device.memory, capacity=budget)
        self._entries: dict[Piece, Allocation] = {}
        self._clock = 0
        self._last_use: dict[Piece, int] = {}
        self._cycle_start = 0
        self._heat: dict[Piece, float] = {}
        """For those that are loaded on demand: how often each was used, lately above all."""
        self._tickets: dict[Piece, int] = {}
        self._watchers: dict[Piece, set[Callable[[], None]]] = {}
        self._running: Collection[Piece] = ()
        self.recording_bytes = min(piece_bytes(device.limits, budget), _RECORDING_BYTES)

    @property
    def resident_bytes(self) -> int:
        return self._pool.used_bytes

    def held(self, pieces: Iterable[Piece]) -> int:
        return self._pool.reserved_bytes

    def loaded(self) -> list[tuple[Piece, Allocation]]:
        return list(self._entries.items())

    def keeps(self, pieces: Collection[Piece]) -> bool:
        """Always False: `acquire` may evict, so the previous recording must be submitted first."""
        return False

    def acquire(self, pieces: Collection[Piece], on_move: Callable[[], None]) -> list[Allocation]:
        """Load a recording's weights. The previous call's recording has been submitted by now.

        `on_move` is called when one of them is evicted, once no running work uses it.
        """
        for piece in self._running:
            self._tickets[piece] = self._device.queue.submitted
        self._clock += 1
        self._note_uses(pieces)
        if not self._load(pieces):
            # The pool is fragmented by this recording's own weights, or Ctrl-C has leaked a range
            # of it. Start again from an empty pool.
            for piece in list(self._entries):
                self._evict(piece)
            self._pool.empty()
            if not self._load(pieces):
                raise InputError(f"memory_budget={self.capacity} is too small for one operator")
        self._running = pieces
        for piece in pieces:
            self._watchers.setdefault(piece, set()).add(on_move)
        return [self._entries[piece] for piece in pieces]

    def _note_uses(self, pieces: Collection[Piece]) -> None:
        for piece in pieces:
            if not piece.on_demand:
                self._cycle_start = self._last_use.get(piece, 0)
                continue
            self._heat[piece] = self._heat.get(piece, 0) + 1
            if self._heat[piece] > _MAX_HEAT:
                self._heat = {each: heat / 2 for each, heat in self._heat.items()}

    def _load(self, pieces: Collection[Piece]) -> bool:
        for piece in pieces:
            if piece not in self._entries:
                while (allocation := self._pool.try_allocate(piece.size)) is None:
                    if (victim := self._victim(piece, set(pieces))) is None:
                        return False
                    self._evict(victim)
                self._last_use[piece] = self._clock  # Set first, in case of Ctrl-C below.
                self._entries[piece] = piece.load(self._device, self._pool, allocation)
            self._last_use[piece] = self._clock
        return True

    def _victim(self, wanted: Piece, needed: set[Piece]) -> Piece | None:
        """Choose a piece to evict.

        A model reads its weights in a cycle, so the most recently used one is needed again last,
        and is the best to evict. There are three exceptions. Pieces that went unused for a whole
        cycle, such as another method's, go first. Those of the running recording go last, since
        evicting them means waiting. Experts and rows go before what every run uses, coldest first.
        """
        cycle_start = self._cycle_start if wanted.on_demand else self._last_use.get(wanted, 0)

        def preference(piece: Piece) -> tuple[bool, bool, bool, float, int]:
            used, is_idle = self._last_use[piece], self._last_use[piece] < self._clock - 1
            if piece.on_demand:
                return False, True, is_idle, -self._heat.get(piece, 0), -used
            return used < cycle_start, False, is_idle, 0, used

        return max((p for p in self._entries if p not in needed), key=preference, default=None)

    def _evict(self, piece: Piece) -> None:
        self._device.queue.wait(self._tickets.pop(piece, 0))
        for on_move in self._watchers.pop(piece, ()):
            on_move()
        self._pool.free(self._entries.pop(piece))

    def close(self) -> None:
        self._entries.clear()
        self._watchers.clear()
        self._pool.close()


Residency = SharedWeights | StreamedWeights
