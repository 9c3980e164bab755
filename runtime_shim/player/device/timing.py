"""A recording that also notes when each of its dispatches ends."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

from runtime_shim.player.device.adapters import Adapter
from runtime_shim.player.device.native import check_result, vk
from runtime_shim.player.device.queue import Queue
from runtime_shim.player.device.recording import Command, Recording, Stamp


class TimedRecording(Recording):
    """Its dispatches never overlap, so the time between two timestamps belongs to one of them."""

    def __init__(self, queue: Queue, adapter: Adapter) -> None:
        super().__init__(queue)
        self._queries: Any = None
        self._count = 0
        self._tick_seconds = adapter.timestamp_ns * 1e-9
        families = vk.vkGetPhysicalDeviceQueueFamilyProperties(adapter.handle)
        self._wrap: int = 1 << families[adapter.queue_family].timestampValidBits

    def record(self, commands: Sequence[Command], stamp: Stamp | None = None) -> None:
        self._drop_queries()
        self._count = len(commands) + 1
        info = vk.VkQueryPoolCreateInfo(
            queryType=vk.VK_QUERY_TYPE_TIMESTAMP, queryCount=self._count
        )
        stage = vk.VK_PIPELINE_STAGE_BOTTOM_OF_PIPE_BIT
        with self._recording(stamp):
            self._queries = vk.vkCreateQueryPool(self._queue.device, info, None)
            sets = self._descriptor_sets(commands)
            vk.lib.vkCmdResetQueryPool(self.handle, self._queries, 0, self._count)
            vk.lib.vkCmdWriteTimestamp(self.handle, stage, self._queries, 0)
            for i, command in enumerate(commands):
                self._dispatch(command, sets + i)
                vk.lib.vkCmdWriteTimestamp(self.handle, stage, self._queries, i + 1)
                self._barrier()

    def seconds(self) -> list[float]:
        """Each dispatch's time in the last submit, which must have ended."""
        ticks = vk.ffi.new("uint64_t[]", self._count)
        flags = vk.VK_QUERY_RESULT_64_BIT | vk.VK_QUERY_RESULT_WAIT_BIT
        result = vk.lib.vkGetQueryPoolResults(
            self._queue.device, self._queries, 0, self._count, 8 * self._count, ticks, 8, flags
        )
        check_result(result, "reading timestamps")
        return [(end - start) % self._wrap * self._tick_seconds for start, end in pairwise(ticks)]

    def _drop_queries(self) -> None:
        queries, self._queries = self._queries, None
        if queries is not None:
            vk.vkDestroyQueryPool(self._queue.device, queries, None)

    def close(self) -> None:
        super().close()
        self._drop_queries()
