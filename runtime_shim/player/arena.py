"""The device memory for activations. Each gets its place there by its lifetime."""

from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

from runtime_shim.limits import Limits
from runtime_shim.player.device.memory import Allocation, FreeList, Pool
from serialization.errors import DeviceMemoryError
from serialization.plan import Activation, Plan
from serialization.rounding import round_up

_SMALL_BYTES = 1 << 20
_FEW_DISPATCHES = 2000


class Layout(NamedTuple):
    places: dict[int, tuple[int, int]]
    """Each activation's chunk and its offset there, by its index among the plan's buffers."""
    chunk_bytes: list[int]
    """There is more than one chunk only past the device's largest allocation."""


class _Life(NamedTuple):
    buffer: int
    size: int
    first: int
    last: int


def lay_out(plan: Plan, limits: Limits) -> Layout:
    """Two activations share memory only if no dispatch lies in both lifetimes."""
    lives = [
        _Life(index, round_up(each.nbytes or 1, limits.alignment), each.first + 1, each.last + 1)
        for index, each in enumerate(plan.buffers)
        if isinstance(each, Activation)
    ]
    layout = _in_order(lives, limits)
    is_large = len(layout.chunk_bytes) == 1 and layout.chunk_bytes[0] > _SMALL_BYTES
    if is_large and len(plan.dispatches) <= _FEW_DISPATCHES:
        return min(layout, _largest_first(lives), key=lambda each: each.chunk_bytes[0])
    return layout


def _largest_first(lives: list[_Life]) -> Layout:
    """Leaves fewer gaps, at a cost that can grow with the square of the dispatches."""
    places = {}
    busy: dict[tuple[int, int], int] = {}  # For each range of bytes, a bit for each dispatch.
    for buffer, size, first, last in sorted(lives, key=lambda life: -life.size):
        during, offset = (2 << last) - (1 << first), 0
        for start, end in sorted([span for span, used in busy.items() if used & during]):
            if start >= offset + size:
                break
            offset = max(offset, end)
        places[buffer] = 0, offset
        busy[offset, offset + size] = busy.get((offset, offset + size), 0) | during
    return Layout(places, [max(end for _, end in busy)])


def _in_order(lives: list[_Life], limits: Limits) -> Layout:
    chunks: list[FreeList] = []
    layout, ending, now = Layout({}, []), defaultdict[int, list[_Life]](list), 0
    for life in sorted(lives, key=lambda life: life.first):
        for ended in (each for step in range(now, life.first) for each in ending.pop(step, ())):
            index, start = layout.places[ended.buffer]
            chunks[index].give(start, ended.size)
        now, index = life.first, 0
        while life.buffer not in layout.places:
            if index == len(chunks):
                chunks.append(FreeList(max(limits.max_allocation_bytes, life.size)))
                layout.chunk_bytes.append(0)
            if (offset := chunks[index].take(life.size)) is not None:
                layout.places[life.buffer] = index, offset
                layout.chunk_bytes[index] = max(layout.chunk_bytes[index], offset + life.size)
            index += 1
        ending[life.last].append(life)
    return layout


class Arena:
    """It grows to fit the largest plan so far. Plans run one at a time, so they can share it."""

    def __init__(self, pool: Pool, device_bytes: int) -> None:
        self._pool, self._device_bytes = pool, device_bytes
        self._chunks: dict[int, Allocation] = {}

    @property
    def nbytes(self) -> int:
        return sum(chunk.size for chunk in self._chunks.values())

    def growth(self, layout: Layout) -> int:
        """The bytes that `reserve` would add."""
        held = {index: chunk.size for index, chunk in self._chunks.items()}
        return sum(max(size - held.get(at, 0), 0) for at, size in enumerate(layout.chunk_bytes))

    def reserve(self, layout: Layout, before_move: Callable[[], None]) -> None:
        # A driver that shares the host's memory may promise more than exists, and then be killed.
        if len(layout.chunk_bytes) > 1 and sum(layout.chunk_bytes) > self._device_bytes:
            raise DeviceMemoryError(
                f"the activations need {sum(layout.chunk_bytes):,} bytes, and the device has "
                f"{self._device_bytes:,}; use a smaller batch or shorter inputs"
            )
        for index, size in enumerate(layout.chunk_bytes):
            if index in self._chunks and self._chunks[index].size < size:
                before_move()
                self._pool.free(self._chunks.pop(index))
            if index not in self._chunks:
                self._chunks[index] = self._pool.allocate(size)

    def find(self, layout: Layout, buffer: int, start: int, size: int) -> Allocation:
        index, offset = layout.places[buffer]
        return self._chunks[index].part(offset + start, size)
