"""The device memory for activations, which all of a program's plans share."""

from runtime_shim.compiler.tensor import Storage
from runtime_shim.player.device.memory import Allocation, Pool
from runtime_shim.player.layout import Layout
from serialization.errors import DeviceMemoryError


class Arena:
    """It grows to fit the largest plan so far. Plans run one at a time, so they can share it."""

    def __init__(self, pool: Pool, device_bytes: int) -> None:
        self._pool, self._device_bytes = pool, device_bytes
        self._chunks: dict[int, Allocation] = {}
        self.generation = 0
        """Changes when a chunk moves, which makes every recording stale."""

    @property
    def nbytes(self) -> int:
        return sum(chunk.size for chunk in self._chunks.values())

    def growth(self, layout: Layout) -> int:
        """The bytes that `reserve` would add."""
        held = {index: chunk.size for index, chunk in self._chunks.items()}
        return sum(max(size - held.get(at, 0), 0) for at, size in enumerate(layout.chunk_bytes))

    def reserve(self, layout: Layout) -> None:
        # A driver that shares the host's memory may promise more than exists, and then be killed.
        if len(layout.chunk_bytes) > 1 and sum(layout.chunk_bytes) > self._device_bytes:
            raise DeviceMemoryError(
                f"the activations need {sum(layout.chunk_bytes):,} bytes, and the device has "
                f"{self._device_bytes:,}; use a smaller batch or shorter inputs"
            )
        for index, size in enumerate(layout.chunk_bytes):
            if index in self._chunks and self._chunks[index].size < size:
                self.generation += 1
                self._pool.free(self._chunks.pop(index))
            if index not in self._chunks:
                self._chunks[index] = self._pool.allocate(size)

    def find(self, layout: Layout, storage: Storage) -> Allocation:
        index, offset = layout.places[storage]
        return self._chunks[index].part(offset, storage.nbytes)
