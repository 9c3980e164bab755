"""Chooses each activation's place in the arena by its lifetime."""

from collections.abc import Sequence
from dataclasses import dataclass

from runtime_shim.compiler.encoder import Dispatch
from runtime_shim.compiler.tensor import Scratch, Storage
from runtime_shim.player.device.limits import Limits
from runtime_shim.player.device.memory import FreeList
from serialization.rounding import round_up

_SMALL_BYTES = 1 << 20
_FEW_STEPS = 2000


@dataclass(frozen=True)
class Layout:
    places: dict[Storage, tuple[int, int]]
    """Each activation's chunk, and its offset there."""
    chunk_bytes: list[int]
    """There is more than one chunk only past the device's largest allocation."""


def lay_out(
    dispatches: Sequence[Dispatch],
    inputs: Sequence[Storage],
    outputs: Sequence[Storage],
    limits: Limits,
) -> Layout:
    """Give activations places. Two share memory only if no dispatch lies in both lifetimes."""
    uses = [inputs, *(dispatch.storages for dispatch in dispatches), outputs]
    scratch = [
        {s: round_up(s.nbytes or 1, limits.alignment) for s in storages if isinstance(s, Scratch)}
        for storages in uses
    ]
    layout = _in_order(scratch, limits)
    if (
        len(layout.chunk_bytes) == 1
        and layout.chunk_bytes[0] > _SMALL_BYTES
        and len(uses) <= _FEW_STEPS
    ):
        return min(layout, _largest_first(scratch), key=lambda each: each.chunk_bytes[0])
    return layout


def _largest_first(uses: Sequence[dict[Scratch, int]]) -> Layout:
    """Leaves fewer gaps, at a cost that can grow with the square of the steps."""
    lives: dict[Scratch, tuple[int, int, int]] = {}
    for step, sizes in enumerate(uses):
        for storage, size in sizes.items():
            lives[storage] = size, lives[storage][1] if storage in lives else step, step
    places: dict[Storage, tuple[int, int]] = {}
    busy: dict[tuple[int, int], int] = {}  # For each range of bytes, a bit for each step.
    for storage, (size, first, last) in sorted(lives.items(), key=lambda item: -item[1][0]):
        life, offset = (2 << last) - (1 << first), 0
        for start, end in sorted(span for span, steps in busy.items() if steps & life):
            if start >= offset + size:
                break
            offset = max(offset, end)
        places[storage] = 0, offset
        busy[offset, offset + size] = busy.get((offset, offset + size), 0) | life
    return Layout(places, [max(end for _, end in busy)])


def _in_order(uses: Sequence[dict[Scratch, int]], limits: Limits) -> Layout:
    """`uses` has, for each step, the activations that it needs and their sizes."""
    last_use = {storage: step for step, sizes in enumerate(uses) for storage in sizes}
    chunks: list[FreeList] = []
    layout = Layout({}, [])
    for step, sizes in enumerate(uses):
        for storage, size in sizes.items():
            index = 0
            while storage not in layout.places:
                if index == len(chunks):
                    chunks.append(FreeList(max(limits.max_allocation_bytes, size)))
                    layout.chunk_bytes.append(0)
                if (offset := chunks[index].take(size)) is not None:
                    layout.places[storage] = index, offset
                    layout.chunk_bytes[index] = max(layout.chunk_bytes[index], offset + size)
                index += 1
        for storage, size in sizes.items():
            if last_use[storage] == step:
                index, offset = layout.places[storage]
                chunks[index].give(offset, size)
    return layout
