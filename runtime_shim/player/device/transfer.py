"""Moving bytes between the host and device memory, mapped or through a staging buffer."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from runtime_shim.player.device.commands import CommandBuffer
from runtime_shim.player.device.memory import Allocation, Memory, Pool
from runtime_shim.player.device.queue import Queue

STAGING_BYTES = 1 << 20
_SLOW_READ_BYTES = 4096  # Past this, reading uncached memory costs more than a copy on the device.


@dataclass
class _Slot:
    """A staging buffer, the command buffer that copies it, and the ticket of its last copy."""

    allocation: Allocation
    commands: CommandBuffer
    ticket: int = 0

    def copy(self, *pairs: tuple[Allocation, Allocation]) -> None:
        self.commands.record_copies(pairs)
        self.ticket = self.commands.submit()


def _bytes_of(data: np.ndarray | memoryview) -> memoryview:
    return data if isinstance(data, memoryview) else data.reshape(-1).view(np.uint8).data


class Transfer:
    def __init__(self, memory: Memory, queue: Queue) -> None:
        self._queue = queue
        self._pool = Pool(memory, host=True, block_bytes=STAGING_BYTES)
        self._slots: list[_Slot] = []

    def write(self, target: Allocation, offset: int, data: np.ndarray | memoryview) -> None:
        """Copy contiguous data into memory that no running work uses."""
        source = _bytes_of(data)
        assert offset + len(source) <= target.size
        if target.block.mapped is not None:
            window = target.part(offset, len(source))
            window.mapped[:] = source
            window.flush()
            return
        for done in range(0, len(source), STAGING_BYTES):
            chunk = source[done : done + STAGING_BYTES]
            slot = self._next_slot()
            window = slot.allocation.part(0, len(chunk))
            window.mapped[:] = chunk
            window.flush()
            slot.copy((window, target.part(offset + done, len(chunk))))

    def read(self, source: Allocation, offset: int, array: np.ndarray) -> None:
        """Wait for all submitted work, then fill a contiguous array."""
        self._queue.wait()
        target, block = _bytes_of(array), source.block
        if block.mapped is not None and (block.cached or len(target) <= _SLOW_READ_BYTES):
            window = source.part(offset, len(target))
            window.invalidate()
            target[:] = window.mapped
            return
        for done in range(0, len(target), STAGING_BYTES):
            chunk = target[done : done + STAGING_BYTES]
            slot = self._next_slot()
            window = slot.allocation.part(0, len(chunk))
            slot.copy((source.part(offset + done, len(chunk)), window))
            self._queue.wait()
            window.invalidate()
            chunk[:] = window.mapped

    def copy(self, source: Allocation, target: Allocation) -> None:
        """Copy within the device, after all submitted work."""
        self.copy_all([(source, target)])

    def copy_all(self, pairs: Iterable[tuple[Allocation, Allocation]]) -> None:
        """The same for many sources and their targets, in one submit."""
        if copies := [pair for pair in pairs if pair[0].size]:
            self._next_slot().copy(*copies)

    def _next_slot(self) -> _Slot:
        """Two slots take turns, so the host fills one while the device copies the other."""
        if len(self._slots) < 2:
            allocation = self._pool.allocate(STAGING_BYTES)
            try:
                self._slots.append(_Slot(allocation, CommandBuffer(self._queue)))
            except BaseException:
                self._pool.free(allocation)
                raise
        else:
            self._slots.reverse()
        self._queue.wait(self._slots[-1].ticket)
        return self._slots[-1]
