"""Mutable buffers, which stay on the device between runs."""

import math
from collections.abc import Callable, Collection, Hashable, Iterator
from dataclasses import dataclass, field

import numpy as np

from runtime_shim.player.device import Device
from runtime_shim.player.device.memory import Allocation, Pool
from runtime_shim.player.weight import LazyWeight

Shape = tuple[int, ...]


class DeviceState:
    """It takes memory when it is first used. A cache takes only the slots that plans ask for."""

    def __init__(self, device: Device, pool: Pool, initial: LazyWeight, whole_shape: Shape) -> None:
        self._device, self._pool = device, pool
        self._initial, self._whole_shape = initial, whole_shape
        self._encoding = initial.packing.encoding
        self.shape: Shape | None = None
        """Of the part that is on the device."""
        self.memory: Allocation | None = None
        self.fresh = True
        """Whether it must be set to its initial value before its next use."""

    @property
    def resident_bytes(self) -> int:
        return self.memory.size if self.memory else 0

    def nbytes(self, shape: Shape) -> int:
        return math.prod(shape) * self._encoding.bits // 8

    def hold(self, shape: Shape, before_move: Callable[[], None]) -> None:
        """Be ready for a plan that uses this shape. A cache that grows keeps its contents."""
        if shape != self.shape and self.memory:
            before_move()
        self._acquire(shape)

    def _acquire(self, shape: Shape | None = None) -> Allocation:
        held, old = self.shape, self.memory
        shape = (held or self._whole_shape) if shape is None else shape
        if shape != held:
            new = self._pool.allocate(self.nbytes(shape))
            if old and held and not self.fresh:
                self._fill(new, shape, held[-2])
                heads = math.prod(shape[:-2])
                kept, step = self.nbytes(held) // heads, self.nbytes(shape) // heads
                for head in range(heads):
                    source, target = old.part(head * kept, kept), new.part(head * step, kept)
                    self._device.transfer.copy(source, target)
            self.shape, self.memory = shape, new
            if old:
                self._device.queue.wait()
                self._pool.free(old)
        assert self.memory is not None
        if self.fresh:
            self._fill(self.memory, shape)
            self.fresh = False
        return self.memory

    def clear_from(self, slot: int) -> None:
        """Give a cache's slots from this one on their initial values."""
        if self.memory and self.shape and not self.fresh:
            with self._device.exclusive():
                self._fill(self.memory, self.shape, min(slot, self.shape[-2]))

    def _fill(self, target: Allocation, shape: Shape, slot: int = 0) -> None:
        """Write the initial values of each head's slots, from `slot` on."""
        heads = 1 if shape == self._whole_shape and not slot else math.prod(shape[:-2])
        whole, held = self.nbytes(self._whole_shape) // heads, self.nbytes(shape) // heads
        skipped = slot and held // shape[-2] * slot
        for head in range(heads):
            start = head * held + skipped
            rest = target.part(start, target.size - start)
            self._initial.upload(self._device, rest, head * whole + skipped, held - skipped)

    def read(self) -> np.ndarray:
        with self._device.exclusive():
            memory = self._acquire()
            array = np.empty(self.shape or (), self._encoding.numpy)
            self._device.transfer.read(memory, 0, array)
        return array

    def write(self, values: np.ndarray) -> None:
        with self._device.exclusive():
            self._device.transfer.write(self._acquire(), 0, values)

    def slot_ranges(self, start: int, stop: int) -> Iterator[Allocation]:
        """The memory of these slots of a cache, for each head."""
        assert self.memory and self.shape
        heads, slot = math.prod(self.shape[:-2]), self.nbytes(self.shape[-1:])
        for head in range(heads):
            yield self.memory.part((head * self.shape[-2] + start) * slot, (stop - start) * slot)

    def release(self) -> None:
        """No recording may use it any more."""
        memory, self.memory, self.shape, self.fresh = self.memory, None, None, True
        if memory:
            self._pool.free(memory)

    def restore(self, addresses: np.ndarray, values: np.ndarray) -> None:
        whole = self.read()
        whole.reshape(-1)[addresses] = values
        self.write(whole)


@dataclass(eq=False)
class StateSet:
    """A value for each of a program's mutable buffers. Any number of sets share its weights."""

    lender: "StateSet | None" = None
    borrowed: Collection[str] = ()
    """The buffers that are the lender's, such as an encoder's result, which beams only read."""
    on_device: dict[str, DeviceState] = field(default_factory=dict)
    on_host: dict[Hashable, np.ndarray] = field(default_factory=dict)
    written: dict[Hashable, int] = field(default_factory=dict)
    """For each delegate's caches, the slot from which they still have their initial values."""

    def holder(self, name: str) -> "StateSet":
        return self.lender.holder(name) if self.lender and name in self.borrowed else self
