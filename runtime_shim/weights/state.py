"""Mutable buffers, which stay on the device between calls."""

from dataclasses import dataclass

import numpy as np

from runtime_shim.device import Device
from runtime_shim.device.memory import Allocation, Pool
from runtime_shim.tensor import Encoding, Storage, Tensor, dense_strides
from runtime_shim.weights.packing import Plain
from runtime_shim.weights.weight import Weight


class State(Storage):
    """A mutable buffer. Unlike weights, two buffers with equal initial bytes never share memory."""

    __slots__ = ("_allocation", "_initial", "fresh", "tensor")

    def __init__(self, initial: Tensor, dtype: Encoding) -> None:
        super().__init__(dtype, initial.count)
        assert isinstance(initial.storage, Weight)
        source = initial.storage.packing.source
        self._initial = Weight(initial.storage.blob, Plain(source, dtype, self.size))
        self._allocation: Allocation | None = None
        self.fresh = True
        """Whether it must be set to its initial value before its next use."""
        self.tensor = Tensor(self, dtype, initial.shape, dense_strides(initial.shape))

    @property
    def resident_bytes(self) -> int:
        return self._allocation.size if self._allocation else 0

    def acquire(self, device: Device, pool: Pool) -> Allocation:
        if self._allocation is None:
            self._allocation = pool.allocate(self.nbytes)
        if self.fresh:
            self._initial.upload(device, self._allocation, 0, self.nbytes)
            self.fresh = False
        return self._allocation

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
