"""Mutable buffers, which stay on the device between calls."""

from runtime_shim.device import Device
from runtime_shim.device.memory import Allocation, Pool
from runtime_shim.tensor import Encoding, Storage, Tensor, dense_strides
from runtime_shim.weights.packing import Plain
from runtime_shim.weights.weight import Weight


class State(Storage):
    """Always its own memory: two buffers with equal initial bytes must not be one."""

    __slots__ = ("_allocation", "_initial", "fresh", "tensor")

    def __init__(self, initial: Tensor, dtype: Encoding) -> None:
        super().__init__(dtype, initial.count)
        assert isinstance(initial.storage, Weight)
        source = initial.storage.packing.source
        self._initial = Weight(initial.storage.blob, Plain(source, dtype, self.size))
        self._allocation: Allocation | None = None
        self.fresh = True
        """Whether it is to get its initial value before its next use."""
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
