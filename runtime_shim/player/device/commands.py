"""Command buffers that are recorded once and replayed.

These loops run once per dispatch, so they call the C functions directly: the binding's wrappers
cost ten times as much.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import pairwise
from typing import Any, NamedTuple

from runtime_shim.player.device.memory import Allocation
from runtime_shim.player.device.native import check_result, checked, vk
from runtime_shim.player.device.physical import PhysicalDevice
from runtime_shim.player.device.pipelines import CompiledPipeline
from runtime_shim.player.device.queue import Queue


class Command(NamedTuple):
    """One dispatch. The first binding is the parameters."""

    pipeline: CompiledPipeline
    bindings: Sequence[Allocation]
    groups: tuple[int, int, int]


Order = Sequence[tuple[int, bool]]
"""The commands to record, by index, each with whether it must wait for those before it. A loop's
commands come many times, and share their descriptors."""

Stamp = tuple[Allocation, int]
"""A 32-bit word of memory, and the number that a command buffer writes there when it starts."""


class CommandBuffer:
    """A command buffer. It waits for all earlier submits, and its writes reach the host."""

    def __init__(self, queue: Queue) -> None:
        self._queue = queue
        self._descriptors: Any = None
        info = vk.VkCommandBufferAllocateInfo(commandPool=queue.command_pool, commandBufferCount=1)
        with checked("allocating a command buffer"):
            self._buffers = vk.vkAllocateCommandBuffers(queue.device, info)
        queue.command_buffers.add(self)
        self.handle = self._buffers[0]
        self._memory_barrier = vk.ffi.new("VkMemoryBarrier*")
        self._memory_barrier.sType = vk.VK_STRUCTURE_TYPE_MEMORY_BARRIER
        self._memory_barrier.srcAccessMask = (
            vk.VK_ACCESS_SHADER_WRITE_BIT | vk.VK_ACCESS_TRANSFER_WRITE_BIT
        )

    def submit(self) -> int:
        return self._queue.submit([self.handle])

    def record(self, commands: Sequence[Command], order: Order, stamp: Stamp | None = None) -> None:
        """Replace what was recorded before, which must not be running."""
        with self._recording(stamp):
            sets = self._descriptor_sets(commands)
            for index, must_wait in order:
                if must_wait:
                    self._barrier()
                self._dispatch(commands[index], sets + index)

    def _dispatch(self, command: Command, descriptors: Any) -> None:
        point, pipeline = vk.VK_PIPELINE_BIND_POINT_COMPUTE, command.pipeline
        vk.lib.vkCmdBindPipeline(self.handle, point, pipeline.handle)
        vk.lib.vkCmdBindDescriptorSets(
            self.handle, point, pipeline.layout, 0, 1, descriptors, 0, vk.ffi.NULL
        )
        vk.lib.vkCmdDispatch(self.handle, *command.groups)

    def record_copies(self, pairs: Sequence[tuple[Allocation, Allocation]]) -> None:
        """From each source to its target. No target may overlap another range."""
        with self._recording():
            for source, target in pairs:
                region = vk.ffi.new("VkBufferCopy*", (source.offset, target.offset, source.size))
                buffers = source.block.buffer, target.block.buffer
                vk.lib.vkCmdCopyBuffer(self.handle, *buffers, 1, region)

    @contextmanager
    def _recording(self, stamp: Stamp | None = None) -> Iterator[None]:
        with checked("recording commands"):
            vk.vkResetCommandBuffer(self.handle, 0)
            self._drop_descriptors()
            vk.vkBeginCommandBuffer(self.handle, vk.VkCommandBufferBeginInfo())
            self._barrier()
            if stamp:
                word, number = stamp
                vk.lib.vkCmdFillBuffer(self.handle, word.block.buffer, word.offset, 4, number)
            yield
            self._barrier(to_host=True)
            vk.vkEndCommandBuffer(self.handle)

    def _barrier(self, to_host: bool = False) -> None:
        stages = vk.VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT | vk.VK_PIPELINE_STAGE_TRANSFER_BIT
        reads = vk.VK_ACCESS_SHADER_READ_BIT | vk.VK_ACCESS_TRANSFER_READ_BIT
        reads |= vk.VK_ACCESS_UNIFORM_READ_BIT
        if to_host:
            waiting, access = vk.VK_PIPELINE_STAGE_HOST_BIT, vk.VK_ACCESS_HOST_READ_BIT
        else:
            waiting, access = stages, reads | self._memory_barrier.srcAccessMask
        self._memory_barrier.dstAccessMask, null = access, vk.ffi.NULL
        vk.lib.vkCmdPipelineBarrier(
            self.handle, stages, waiting, 0, 1, self._memory_barrier, 0, null, 0, null
        )

    def _descriptor_sets(self, commands: Sequence[Command]) -> Any:
        device = self._queue.device
        uniform, storage = (
            vk.VK_DESCRIPTOR_TYPE_UNIFORM_BUFFER,
            vk.VK_DESCRIPTOR_TYPE_STORAGE_BUFFER,
        )
        total = sum(len(command.bindings) for command in commands)
        sizes = [
            vk.VkDescriptorPoolSize(type=uniform, descriptorCount=len(commands)),
            vk.VkDescriptorPoolSize(type=storage, descriptorCount=total - len(commands)),
        ]
        info = vk.VkDescriptorPoolCreateInfo(maxSets=len(commands), pPoolSizes=sizes)
        self._descriptors = vk.vkCreateDescriptorPool(device, info, None)
        layouts = [command.pipeline.set_layout for command in commands]
        info = vk.VkDescriptorSetAllocateInfo(descriptorPool=self._descriptors, pSetLayouts=layouts)
        sets = vk.vkAllocateDescriptorSets(device, info)

        bound = (each for command in commands for each in command.bindings)
        described = [(each.block.buffer, each.offset, each.size) for each in bound]
        ranges, null = vk.ffi.new("VkDescriptorBufferInfo[]", described), vk.ffi.NULL
        kind, writes, at = vk.VK_STRUCTURE_TYPE_WRITE_DESCRIPTOR_SET, [], 0
        for command, target in zip(commands, sets, strict=True):
            count = len(command.bindings)
            # A write goes on through the bindings after its first.
            writes.append((kind, null, target, 0, 0, 1, uniform, null, ranges + at))
            writes.append((kind, null, target, 1, 0, count - 1, storage, null, ranges + at + 1))
            at += count
        array = vk.ffi.new("VkWriteDescriptorSet[]", writes)
        vk.lib.vkUpdateDescriptorSets(device, len(writes), array, 0, null)
        return sets

    def _drop_descriptors(self) -> None:
        descriptors, self._descriptors = self._descriptors, None
        if descriptors is not None:
            vk.vkDestroyDescriptorPool(self._queue.device, descriptors, None)

    def close(self) -> None:
        if self not in self._queue.command_buffers:
            return
        self._queue.command_buffers.remove(self)
        vk.vkFreeCommandBuffers(self._queue.device, self._queue.command_pool, 1, self._buffers)
        self._drop_descriptors()


class TimedCommandBuffer(CommandBuffer):
    """Its dispatches never overlap, so the time between two timestamps belongs to one of them."""

    def __init__(self, queue: Queue, physical: PhysicalDevice) -> None:
        super().__init__(queue)
        self._queries: Any = None
        self._count = 0
        self._tick_seconds = physical.timestamp_ns * 1e-9
        families = vk.vkGetPhysicalDeviceQueueFamilyProperties(physical.handle)
        self._wrap: int = 1 << families[physical.queue_family].timestampValidBits

    def record(self, commands: Sequence[Command], order: Order, stamp: Stamp | None = None) -> None:
        self._drop_queries()
        self._count = len(order) + 1
        info = vk.VkQueryPoolCreateInfo(
            queryType=vk.VK_QUERY_TYPE_TIMESTAMP, queryCount=self._count
        )
        stage = vk.VK_PIPELINE_STAGE_BOTTOM_OF_PIPE_BIT
        with self._recording(stamp):
            self._queries = vk.vkCreateQueryPool(self._queue.device, info, None)
            sets = self._descriptor_sets(commands)
            vk.lib.vkCmdResetQueryPool(self.handle, self._queries, 0, self._count)
            vk.lib.vkCmdWriteTimestamp(self.handle, stage, self._queries, 0)
            for query, (index, _) in enumerate(order, 1):
                self._dispatch(commands[index], sets + index)
                vk.lib.vkCmdWriteTimestamp(self.handle, stage, self._queries, query)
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
