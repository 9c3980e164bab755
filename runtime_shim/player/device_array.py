"""A tensor that stays in device memory between calls and between programs."""

import weakref
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from runtime_shim.player.device import Device


class DeviceArray:
    """An output of `Program.run_on_device`. It can be an input of any program on the same device.

    It never changes, and its memory is freed when it is dropped. `numpy()` copies it to the host.
    """

    def __init__(
        self, device: "Device", shape: tuple[int, ...], dtype: np.dtype, held_as: np.dtype
    ) -> None:
        self.shape = shape
        self.dtype = dtype
        self.device = device
        self.held_as = held_as
        nbytes = self.size * held_as.itemsize
        allocation = device.array_pool.allocate(nbytes)
        weakref.finalize(self, device.later, device.array_pool.free, allocation)
        self.memory = allocation.part(0, nbytes)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return int(np.prod(self.shape, dtype=np.int64))

    def numpy(self) -> np.ndarray:
        array = np.empty(self.shape, self.held_as)
        with self.device.exclusive():
            self.device.transfer.read(self.memory, 0, array)
        return array.astype(self.dtype, copy=False)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        if copy is False:
            raise ValueError("a DeviceArray can reach the host only as a copy")
        return self.numpy().astype(dtype or self.dtype, copy=False)

    def __repr__(self) -> str:
        return f"<DeviceArray {self.dtype.name}{list(self.shape)} on {self.device.info.name}>"
