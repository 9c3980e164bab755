"""Mutable buffers, which stay on the device between calls."""

import math
from dataclasses import dataclass

import numpy as np

from runtime_shim.compiler.tensor import Encoding, Shape, Storage, Tensor, dense_strides
from runtime_shim.player.device import Device
from runtime_shim.player.device.memory import Allocation, Pool
from runtime_shim.player.packing import Plain
from runtime_shim.player.weight import Weight


class State(Storage):
    """A mutable buffer. Unlike weights, two buffers with equal initial bytes never share memory.

    A cache is held only in part: `tensor` then has the first slots of the last axis but one.
    """

    __slots__ = ("_allocation", "_initial", "fresh", "shape", "tensor")

    def __init__(self, initial: Tensor, dtype: Encoding) -> None:
        super().__init__(dtype, initial.count)
        assert isinstance(initial.storage, Weight)
        source = initial.storage.packing.source
        self._initial = Weight(initial.storage.blob, Plain(source, dtype, self.size))
        self._allocation: Allocation | None = None
        self.fresh = True
        """Whether it must be set to its initial value before its next use."""
        self.shape = initial.shape
        """Of the whole buffer."""
        self.tensor = Tensor(self, dtype, initial.shape, dense_strides(initial.shape))

    @property
    def resident_bytes(self) -> int:
        return self._allocation.size if self._allocation else 0

    def acquire(self, device: Device, pool: Pool) -> Allocation:
        if self._allocation is None:
            self._allocation = pool.allocate(self.nbytes)
        if self.fresh:
            self._fill(device, self._allocation, self.tensor.shape)
            self.fresh = False
        return self._allocation

    def resize(self, device: Device, pool: Pool, slots: int) -> None:
        """Hold this many slots, or all. Plans that were made before no longer fit."""
        shape = (*self.shape[:-2], min(slots, self.shape[-2]), self.shape[-1])
        if shape == self.tensor.shape:
            return
        size, old, new = math.prod(shape), self._allocation, None
        nbytes = size * self.bits // 8
        if old and not self.fresh:
            new = pool.allocate(nbytes)
            self._fill(device, new, shape, self.tensor.shape[-2])
            heads = math.prod(shape[:-2])
            kept, step = self.nbytes // heads, nbytes // heads
            for head in range(heads):
                device.transfer.copy(old.part(head * kept, kept), new.part(head * step, kept))
        tensor = Tensor(self, self.encoding, shape, dense_strides(shape))
        self.tensor, self.size, self.nbytes, self._allocation = tensor, size, nbytes, new
        if old:
            device.queue.wait()
            pool.free(old)

    def clear_from(self, device: Device, slot: int) -> None:
        """Give a cache's slots from this one on their initial values."""
        if self._allocation and not self.fresh:
            with device.exclusive():
                self._fill(device, self._allocation, self.tensor.shape, slot)

    def _fill(self, device: Device, target: Allocation, shape: Shape, slot: int = 0) -> None:
        """Write the initial values of each head's slots, from `slot` on."""
        heads = 1 if shape == self.shape and not slot else math.prod(shape[:-2])
        whole, held = (math.prod(each) * self.bits // 8 // heads for each in (self.shape, shape))
        skipped = slot and held // shape[-2] * slot
        for head in range(heads):
            start = head * held + skipped
            rest = target.part(start, target.size - start)
            self._initial.upload(device, rest, head * whole + skipped, held - skipped)

    def read(self, device: Device, pool: Pool) -> np.ndarray:
        array = np.empty(self.tensor.shape, self.encoding.numpy)
        with device.exclusive():
            device.transfer.read(self.acquire(device, pool), 0, array)
        return array

    def write(self, device: Device, pool: Pool, values: np.ndarray) -> None:
        with device.exclusive():
            device.transfer.write(self.acquire(device, pool), 0, values)

    def restore(
        self, device: Device, pool: Pool, addresses: np.ndarray, values: np.ndarray
    ) -> None:
        whole = self.read(device, pool)
        whole.reshape(-1)[addresses] = values
        self.write(device, pool, whole)


@dataclass(frozen=True)
class Backup:
    """The elements of a buffer that a plan is about to overwrite."""

    state: State
    places: Tensor
    offsets: Tensor
    """Adding these to `places` gives the elements' addresses. INT_MIN marks one that is skipped."""
    values: Tensor
    ready: int = 0
    """How many of the plan's dispatches must have run for `values` to be complete."""
