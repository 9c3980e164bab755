"""The device's one queue: submitting command buffers in order, and waiting for them."""

from collections import deque
from collections.abc import Sequence
from typing import Any

from runtime_shim.player.device.native import check_result, checked, vk
from serialization.errors import DeviceLostError

_WAIT_NS = 100_000_000  # Short waits let Python handle Ctrl-C in between.


class Queue:
    """Each submit gets a ticket, counting from 1. Callers hold the device's lock."""

    def __init__(self, device: Any, family: int) -> None:
        self.device = device
        self._handle = vk.vkGetDeviceQueue(device, family, 0)
        info = vk.VkCommandPoolCreateInfo(
            flags=vk.VK_COMMAND_POOL_CREATE_RESET_COMMAND_BUFFER_BIT, queueFamilyIndex=family
        )
        with checked("creating a command pool"):
            self.command_pool = vk.vkCreateCommandPool(device, info, None)
        self._submit_info = vk.ffi.new("VkSubmitInfo*")
        self._submit_info.sType = vk.VK_STRUCTURE_TYPE_SUBMIT_INFO
        self._idle_fences: list[Any] = []
        self._pending: deque[tuple[int, Any]] = deque()
        self.command_buffers: set[Any] = set()
        """The open command buffers, which are closed with the queue."""
        self.submitted = 0
        self.lost = False

    def check_alive(self) -> None:
        if self.lost:
            raise DeviceLostError("the Vulkan device was lost earlier; load the program again")

    def submit(self, command_buffers: Sequence[Any]) -> int:
        """Run the command buffers in order, with one vkQueueSubmit, and return its ticket."""
        self.check_alive()
        info, array = self._submit_info, vk.ffi.new("VkCommandBuffer[]", command_buffers)
        info.commandBufferCount, info.pCommandBuffers = len(array), array
        if not self._idle_fences:
            with checked("creating a fence"):
                fence = vk.vkCreateFence(self.device, vk.VkFenceCreateInfo(), None)
            self._idle_fences.append(vk.ffi.new("VkFence[]", [fence]))
        fences = self._idle_fences[-1]
        self._check(vk.lib.vkResetFences(self.device, 1, fences), "resetting a fence")
        # The submit is listed before it is made, so that Ctrl-C cannot leave running work unlisted.
        self.submitted += 1
        self._pending.append((self.submitted, self._idle_fences.pop()))
        result = vk.lib.vkQueueSubmit(self._handle, 1, info, fences[0])
        if result:
            self._idle_fences.append(self._pending.pop()[1])
            self._check(result, "submitting work")
        return self.submitted

    def wait(self, ticket: int | None = None) -> None:
        """Block until the submit with this ticket is done; by default, until all are."""
        while self._pending and (ticket is None or self._pending[0][0] <= ticket):
            result = vk.lib.vkWaitForFences(self.device, 1, self._pending[0][1], 1, _WAIT_NS)
            if result != vk.VK_TIMEOUT:
                self._check(result, "waiting for work")
                self._idle_fences.append(self._pending.popleft()[1])

    def drain(self) -> None:
        """Wait for all submitted work, after an error or before a teardown. Never raises."""
        if self._pending:
            self.lost |= vk.lib.vkQueueWaitIdle(self._handle) == vk.VK_ERROR_DEVICE_LOST
            self._idle_fences += [fences for _, fences in self._pending]
            self._pending.clear()

    def _check(self, result: int, doing: str) -> None:
        self.lost |= result == vk.VK_ERROR_DEVICE_LOST
        check_result(result, doing)

    def close(self) -> None:
        self.drain()
        for each in list(self.command_buffers):
            each.close()
        for fences in self._idle_fences:
            vk.vkDestroyFence(self.device, fences[0], None)
        vk.vkDestroyCommandPool(self.device, self.command_pool, None)
