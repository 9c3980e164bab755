"""A logical device, shared by every program that chose it."""

import atexit
import functools
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress

from runtime_shim.limits import Limits, forced
from runtime_shim.player.device.features import FeatureChain
from runtime_shim.player.device.instance import instance
from runtime_shim.player.device.memory import Memory, Pool
from runtime_shim.player.device.native import checked, vk
from runtime_shim.player.device.physical import PhysicalDevice, choose, free_memory
from runtime_shim.player.device.pipelines import Pipelines
from runtime_shim.player.device.queue import Queue
from runtime_shim.player.device.saved_choices import Avoidance, read_avoidance
from runtime_shim.player.device.transfer import Transfer
from serialization.errors import DeviceError

_open: dict[tuple[int, Limits], "Device"] = {}
_opening = threading.Lock()


class Device:
    """An open device, with its memory, pipelines and queue."""

    def __init__(self, physical: PhysicalDevice, limits: Limits) -> None:
        self.physical = physical
        self.info = physical.info
        self.limits = limits
        self.closed = False
        self._lock = threading.RLock()
        self._deferred: list[Callable[[], None]] = []
        queue = vk.VkDeviceQueueCreateInfo(
            queueFamilyIndex=physical.queue_family, pQueuePriorities=[1.0]
        )
        features = FeatureChain(limits.features)
        # Vulkan requires this extension to be enabled on any device that offers it.
        required = physical.extensions & {"VK_KHR_portability_subset"}
        info = vk.VkDeviceCreateInfo(
            pNext=features.head,
            pQueueCreateInfos=[queue],
            ppEnabledExtensionNames=sorted(features.extensions | required),
        )
        with checked(f"opening {physical.info.name}"):
            self.handle = vk.vkCreateDevice(physical.handle, info, None)
        self.memory = Memory(self.handle, physical, limits)
        with ExitStack() as teardown:
            teardown.callback(lambda: vk.vkDestroyDevice(self.handle, None))
            teardown.callback(self.memory.close)
            self.pipelines = teardown.enter_context(
                closing(Pipelines(self.handle, physical.cache_id))
            )
            self.queue = teardown.enter_context(closing(Queue(self.handle, physical.queue_family)))
            self._teardown = teardown.pop_all()
        self.transfer = Transfer(self.memory, self.queue)
        self.array_pool = Pool(self.memory, block_bytes=1 << 20)
        """Memory for `DeviceArray`s, which can outlive their program."""
        atexit.register(self.close)

    @contextmanager
    def exclusive(self) -> Iterator[None]:
        """Hold the device's lock. However the block ends, no work is left running."""
        instance().check_process()
        with self._lock:
            if self.closed:
                self.queue.check_alive()
                raise DeviceError("the Vulkan device has been closed")
            try:
                while self._deferred:
                    self._deferred.pop()()
                yield
            finally:
                self.queue.drain()

    def free_bytes(self) -> int | None:
        """How much more of its memory this process can take, or None if that is unknown."""
        return free_memory(self.physical, self.memory.used_bytes)

    def later(self, action: Callable[..., None], *args: object) -> None:
        """Run `action` the next time that the device is locked. Safe to call from a finalizer."""
        self._deferred.append(functools.partial(action, *args))

    def close(self) -> None:
        # `exclusive` raises if the device is already closed, or if this is a forked child, which
        # must leave its parent's device alone.
        with suppress(DeviceError), self.exclusive():
            self.closed = True
            atexit.unregister(self.close)
            self._teardown.close()


def open_device(
    wanted: int | str | None = None,
    *,
    avoiding: bool = True,
    also_avoiding: Avoidance | None = None,
) -> Device:
    """Open a device by index or name. It stays open, with its pipelines, until the process ends.

    With `avoiding`, its limits rule out the kernels that `vkpte doctor` found wrong.
    """
    with _opening:
        physical = choose(wanted)
        limits = forced(physical.limits)
        if avoiding:
            limits = read_avoidance(physical).applied_to(limits)
        if also_avoiding:
            limits = also_avoiding.applied_to(limits)
        key = physical.info.index, limits
        if key in _open and _open[key].queue.lost:
            _open.pop(key).close()
        if key not in _open:
            _open[key] = Device(physical, limits)
        return _open[key]
