"""A logical device, shared by every program that chose it."""

import atexit
import functools
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from runtime_shim.device.adapters import Adapter, choose
from runtime_shim.device.features import FeatureChain
from runtime_shim.device.instance import instance
from runtime_shim.device.limits import Limits, forced
from runtime_shim.device.memory import Memory
from runtime_shim.device.native import checked, vk
from runtime_shim.device.pipelines import Pipelines
from runtime_shim.device.queue import Queue
from runtime_shim.device.transfer import Transfer
from serialization.errors import DeviceError

_open: dict[tuple[int, Limits], "Device"] = {}
_opening = threading.Lock()


class Device:
    def __init__(self, adapter: Adapter, limits: Limits) -> None:
        self.adapter = adapter
        self.info = adapter.info
        self.limits = limits
        self.closed = False
        self._lock = threading.RLock()
        self._deferred: list[Callable[[], None]] = []
        queue = vk.VkDeviceQueueCreateInfo(
            queueFamilyIndex=adapter.queue_family, pQueuePriorities=[1.0]
        )
        features = FeatureChain(limits.features)
        required = adapter.extensions & {"VK_KHR_portability_subset"}  # If listed, it is a must.
        info = vk.VkDeviceCreateInfo(
            pNext=features.head,
            pQueueCreateInfos=[queue],
            ppEnabledExtensionNames=sorted(features.extensions | required),
        )
        with checked(f"opening {adapter.info.name}"):
            self.handle = vk.vkCreateDevice(adapter.handle, info, None)
        self.memory = Memory(self.handle, adapter, limits)
        self.queue = Queue(self.handle, adapter.queue_family)
        self.pipelines = Pipelines(self.handle, adapter.cache_id)
        self.transfer = Transfer(self.memory, self.queue)
        atexit.register(self.close)

    @contextmanager
    def exclusive(self) -> Iterator[None]:
        """Hold the device. However the block ends, no work is left running."""
        instance().check_process()
        with self._lock:
            if self.closed:
                raise DeviceError("the Vulkan device has been closed")
            try:
                while self._deferred:
                    self._deferred.pop()()
                yield
            finally:
                self.queue.drain()

    def later(self, action: Callable[..., None], *args: object) -> None:
        """Do something when the device is next held. Safe to call from a finalizer."""
        self._deferred.append(functools.partial(action, *args))

    def close(self) -> None:
        try:
            with self.exclusive():
                self.closed = True
                self.queue.drain()
                self.transfer.close()
                self.queue.close()
                self.pipelines.close()
                self.memory.close()
                if not instance().validating:  # It would list programs that were never closed.
                    vk.vkDestroyDevice(self.handle, None)
        except DeviceError:
            pass  # Already closed, or a forked child, which must leave its parent's device alone.


def open_device(wanted: int | str | None = None) -> Device:
    """The device by index or name. It stays open, with its pipelines, until the process ends."""
    with _opening:
        adapter = choose(wanted)
        limits = forced(adapter.limits)
        key = adapter.info.index, limits
        if key not in _open or _open[key].queue.lost:
            _open[key] = Device(adapter, limits)
        return _open[key]
