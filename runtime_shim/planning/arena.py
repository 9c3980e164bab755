"""Chooses each activation's place in the arena by its lifetime."""

from collections.abc import Sequence
from dataclasses import dataclass

from runtime_shim.device.free_list import FreeList
from runtime_shim.device.limits import Limits
from runtime_shim.planning.planner import Dispatch
from runtime_shim.tensor import Scratch, Storage
from serialization.rounding import round_up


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
    uses = [inputs, *([w.storage for w in d.windows if w] for d in dispatches), outputs]
    last_use = {storage: step for step, storages in enumerate(uses) for storage in storages}
    chunks: list[FreeList] = []
    layout = Layout({}, [])
    for step, storages in enumerate(uses):
        sizes = {
            storage: round_up(max(storage.nbytes, 1), limits.alignment)
            for storage in storages
            if isinstance(storage, Scratch)
        }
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
