"""Device memory: blocks, and pools that sub-allocate them."""

import bisect
from contextlib import suppress
from typing import Any

import msgspec

from runtime_shim.limits import LANES, Limits
from runtime_shim.player.device.native import checked, vk
from runtime_shim.player.device.physical import MemoryType, PhysicalDevice
from serialization.errors import DeviceMemoryError
from serialization.rounding import round_up


class FreeList:
    def __init__(self, size: int) -> None:
        self.size = size
        self._ranges = [(0, size)]  # (start, end), sorted and never touching.

    @property
    def unused(self) -> bool:
        return self._ranges == [(0, self.size)]

    def take(self, size: int) -> int | None:
        """Take `size` bytes from the smallest range that fits. Returns the offset, or None."""
        fits = [
            (end - start, i) for i, (start, end) in enumerate(self._ranges) if end - start >= size
        ]
        if not fits:
            return None
        room, index = min(fits)
        start, end = self._ranges[index]
        self._ranges[index : index + 1] = [(start + size, end)] if room > size else []
        return start

    def give(self, start: int, size: int) -> None:
        """Free a range, and merge it with its free neighbours."""
        end = start + size
        first = last = bisect.bisect(self._ranges, (start, end))
        if first and self._ranges[first - 1][1] == start:
            first -= 1
            start = self._ranges[first][0]
        if last < len(self._ranges) and self._ranges[last][0] == end:
            end = self._ranges[last][1]
            last += 1
        self._ranges[first:last] = [(start, end)]


_LOCAL, _VISIBLE, _COHERENT, _CACHED = 1, 2, 4, 8  # VkMemoryPropertyFlagBits
_BLOCK_BYTES = 16 << 20
_WINDOW_PARTS = 16  # One block may take this part of a small heap beside a large one.
_PROMISED_BLOCKS = 4096


class Memory:
    """One device's memory types, its live blocks, and how many bytes are in use."""

    def __init__(self, handle: Any, physical: PhysicalDevice, limits: Limits) -> None:
        self.handle = handle
        self.limits = limits
        self._types = physical.memory_types
        self.max_blocks = physical.max_allocations
        self.blocks: set[Block] = set()
        self.allocations = 0
        self.used_bytes = 0
        self.peak_bytes = 0

    def ranked_types(self, allowed: int, host: bool, size: int = 0) -> list[MemoryType]:
        """The memory types to try for `size` bytes, best first."""
        plain = _LOCAL | _VISIBLE | _COHERENT | _CACHED
        types = [t for t in self._types if allowed >> t.index & 1 and not t.flags & ~plain]
        # A discrete GPU's mappable heap may be 256 MiB, and its driver needs that too.
        largest = max((t.heap_bytes for t in types if t.flags & _LOCAL), default=0)
        windows = [t for t in types if t.flags & _LOCAL and t.heap_bytes < largest]
        types = [t for t in types if size <= t.heap_bytes // (_WINDOW_PARTS if t in windows else 1)]
        if host:
            types = [t for t in types if t.flags & _VISIBLE]
            return sorted(types, key=lambda t: (not t.flags & _CACHED, -t.heap_bytes))
        types.sort(key=lambda t: -(t.flags & (_VISIBLE | _CACHED)))
        return sorted(types, key=lambda t: (t in windows, not t.flags & _LOCAL, -t.heap_bytes))

    def count(self, change: int) -> None:
        self.used_bytes += change
        self.peak_bytes = max(self.peak_bytes, self.used_bytes)

    def close(self) -> None:
        for block in list(self.blocks):
            block.close()


class Block:
    """One VkDeviceMemory under one VkBuffer. `mapped` is None if the host cannot reach it."""

    def __init__(self, memory: Memory, size: int, host: bool) -> None:
        self._owner = memory
        self.free = FreeList(size)
        self.buffer: Any = None
        self._memory: Any = None
        self.mapped: memoryview | None = None
        self.cached = False
        self.address = 0
        self._coherent = True
        if len(memory.blocks) >= memory.max_blocks:
            raise DeviceMemoryError(
                f"the Vulkan device allows {memory.max_blocks:,} allocations, and all are in use; "
                "close programs or drop device arrays"
            )
        try:
            with checked(f"allocating {size:,} bytes"):
                self._create(size, host)
        except BaseException:
            self.close()
            raise
        memory.blocks.add(self)
        memory.allocations += 1

    def _create(self, size: int, host: bool) -> None:
        device, limits = self._owner.handle, self._owner.limits
        usage = (
            vk.VK_BUFFER_USAGE_STORAGE_BUFFER_BIT
            | vk.VK_BUFFER_USAGE_UNIFORM_BUFFER_BIT
            | vk.VK_BUFFER_USAGE_TRANSFER_SRC_BIT
            | vk.VK_BUFFER_USAGE_TRANSFER_DST_BIT
        )
        flags = None
        if LANES in limits.features:
            usage |= vk.lib.VK_BUFFER_USAGE_SHADER_DEVICE_ADDRESS_BIT
            flags = vk.VkMemoryAllocateFlagsInfo(flags=vk.lib.VK_MEMORY_ALLOCATE_DEVICE_ADDRESS_BIT)
        self.buffer = vk.vkCreateBuffer(device, vk.VkBufferCreateInfo(size=size, usage=usage), None)
        needs = vk.vkGetBufferMemoryRequirements(device, self.buffer)
        for kind in self._owner.ranked_types(needs.memoryTypeBits, host, needs.size):
            info = vk.VkMemoryAllocateInfo(
                pNext=flags, allocationSize=needs.size, memoryTypeIndex=kind.index
            )
            try:
                self._memory = vk.vkAllocateMemory(device, info, None)
                break
            except vk.VkErrorOutOfDeviceMemory:
                continue
        else:
            raise vk.VkErrorOutOfDeviceMemory
        vk.vkBindBufferMemory(device, self.buffer, self._memory, 0)
        if flags is not None:
            function = vk.lib.vkGetDeviceProcAddr(device, b"vkGetBufferDeviceAddressKHR")
            info = vk.VkBufferDeviceAddressInfo(buffer=self.buffer)
            address_of = vk.ffi.cast("PFN_vkGetBufferDeviceAddress", function)
            self.address = address_of(device, vk.ffi.addressof(info))
        if kind.flags & _VISIBLE and (host or not limits.staging):
            self.mapped = memoryview(vk.vkMapMemory(device, self._memory, 0, size, 0))
            # When its own mmap() fails, lavapipe reports success and returns MAP_FAILED.
            if int(vk.ffi.cast("intptr_t", vk.ffi.from_buffer(self.mapped))) in (0, -1):
                raise vk.VkErrorOutOfHostMemory
            self.cached = bool(kind.flags & _CACHED)
            self._coherent = bool(kind.flags & _COHERENT) and not limits.noncoherent

    def synchronise(self, offset: int, size: int, to_device: bool) -> None:
        """Make the host's writes to a mapped range visible to the device, or the reverse."""
        if self._coherent or not size:
            return
        atom = self._owner.limits.alignment
        start, end = offset // atom * atom, round_up(offset + size, atom)
        ranges = [vk.VkMappedMemoryRange(memory=self._memory, offset=start, size=end - start)]
        call = vk.vkFlushMappedMemoryRanges if to_device else vk.vkInvalidateMappedMemoryRanges
        with checked("synchronising mapped memory"):
            call(self._owner.handle, 1, ranges)

    def close(self) -> None:
        self._owner.blocks.discard(self)
        self.mapped = None
        if self.buffer is not None:
            vk.vkDestroyBuffer(self._owner.handle, self.buffer, None)
        if self._memory is not None:
            vk.vkFreeMemory(self._owner.handle, self._memory, None)
        self.buffer = self._memory = None


class Allocation(msgspec.Struct, frozen=True):
    """A range of a block. Pools hand out multiples of the device's alignment."""

    block: Block
    offset: int
    size: int

    def part(self, offset: int, size: int) -> "Allocation":
        return Allocation(self.block, self.offset + offset, size)

    @property
    def mapped(self) -> memoryview:
        assert self.block.mapped is not None
        return self.block.mapped[self.offset : self.offset + self.size]

    def flush(self) -> None:
        self.block.synchronise(self.offset, self.size, to_device=True)

    def invalidate(self) -> None:
        self.block.synchronise(self.offset, self.size, to_device=False)


class Pool:
    """Hands out ranges of a few large blocks, since a device may allow only 4,096 allocations.

    With a `capacity`, the blocks never add up to more, and are kept when they fall empty.
    """

    def __init__(
        self,
        memory: Memory,
        *,
        host: bool = False,
        block_bytes: int = _BLOCK_BYTES,
        capacity: int | None = None,
    ) -> None:
        self._memory = memory
        self._host = host
        if capacity is not None:
            block_bytes = min(capacity, max(capacity // 4, 4 * _BLOCK_BYTES))
        self._block_bytes = min(block_bytes, memory.limits.max_allocation_bytes)
        self._capacity = capacity
        self._blocks: list[Block] = []
        self.used_bytes = 0

    @property
    def reserved_bytes(self) -> int:
        return sum(block.free.size for block in self._blocks)

    def allocate(self, size: int) -> Allocation:
        allocation = self.try_allocate(size)
        assert allocation is not None
        return allocation

    def try_allocate(self, size: int) -> Allocation | None:
        """Like `allocate`, but returns None if the pool's capacity leaves no room."""
        limits = self._memory.limits
        size = round_up(max(size, 1), limits.alignment)
        if size > limits.max_allocation_bytes:
            raise DeviceMemoryError(
                f"a tensor of {size:,} bytes is more than the device allocates at once "
                f"({limits.max_allocation_bytes:,}); use a smaller batch or shorter inputs"
            )
        for block in self._blocks:
            if (offset := block.free.take(size)) is not None:
                return self._hand_out(block, offset, size)
        # A large request gets a block of its own size, which wastes nothing and is freed with it.
        block_bytes = size if size > self._block_bytes // 4 else self._block_bytes
        if self._capacity is not None:
            left = self._capacity - self.reserved_bytes
            block_bytes = min(self._block_bytes, left) // limits.alignment * limits.alignment
            if block_bytes < size:
                return None
        block = self._new_block(block_bytes)
        self._blocks.append(block)
        block.free.take(size)
        return self._hand_out(block, 0, size)

    def _new_block(self, size: int) -> Block:
        """Once a quarter of the device's allocations are used, blocks grow with the pool."""
        memory = self._memory
        crowded = 4 * len(memory.blocks) >= min(memory.max_blocks, _PROMISED_BLOCKS)
        times = min(self.used_bytes // 32, memory.limits.max_allocation_bytes) // size
        if crowded and times > 1 and self._capacity is None:
            with suppress(DeviceMemoryError):
                return Block(memory, times * size, self._host)
        return Block(memory, size, self._host)

    def _hand_out(self, block: Block, offset: int, size: int) -> Allocation:
        self.used_bytes += size
        self._memory.count(size)
        return Allocation(block, offset, size)

    def free(self, allocation: Allocation) -> None:
        block = allocation.block
        block.free.give(allocation.offset, allocation.size)
        self.used_bytes -= allocation.size
        self._memory.count(-allocation.size)
        if block.free.unused and self._capacity is None:
            self._blocks.remove(block)
            block.close()

    def empty(self) -> None:
        """Free every range, but keep the blocks."""
        for block in self._blocks:
            block.free = FreeList(block.free.size)
        self._memory.count(-self.used_bytes)
        self.used_bytes = 0

    def close(self) -> None:
        while self._blocks:
            self._blocks.pop().close()
        self._memory.count(-self.used_bytes)
        self.used_bytes = 0
