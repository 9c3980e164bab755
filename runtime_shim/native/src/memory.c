#include "memory.h"

#include <inttypes.h>
#include <string.h>

enum {
    LOCAL = VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT,
    VISIBLE = VK_MEMORY_PROPERTY_HOST_VISIBLE_BIT,
    COHERENT = VK_MEMORY_PROPERTY_HOST_COHERENT_BIT,
    CACHED = VK_MEMORY_PROPERTY_HOST_CACHED_BIT,
    WINDOW_PARTS = 16, // One block may take this part of a small heap beside a large one.
    STAGING_BYTES = 1 << 20,
    SLOW_READ_BYTES = 4096, // Past this, reading uncached memory costs more than a device's copy.
};

static uint64_t heap_bytes(const Device *d, uint32_t type) {
    return d->memory.memoryHeaps[d->memory.memoryTypes[type].heapIndex].size;
}

// The best type has the highest merit, and one that cannot be used has 0.
static uint64_t merit(const Device *d, uint32_t type, uint64_t size, bool for_host) {
    uint64_t flags = d->memory.memoryTypes[type].propertyFlags, heap = heap_bytes(d, type);
    // A discrete GPU's mappable heap may be 256 MiB, and its driver needs that too.
    bool is_window = false;
    for (uint32_t other = 0; other < d->memory.memoryTypeCount; other++)
        is_window |= flags & d->memory.memoryTypes[other].propertyFlags & LOCAL &&
                     heap < heap_bytes(d, other);
    if (flags & ~(uint64_t)(LOCAL | VISIBLE | COHERENT | CACHED) ||
        (for_host && !(flags & VISIBLE)) || size > heap / (is_window ? WINDOW_PARTS : 1))
        return 0;
    uint64_t tier = for_host ? !!(flags & CACHED) : 2 * !is_window + !!(flags & LOCAL);
    return (tier + 1) << 60 | heap >> 20 << 4 | (flags & (VISIBLE | CACHED));
}

// Tries the types from the best down, and gives the flags of the one that had room.
static VkResult allocate(Device *d, Block *block, bool for_host, VkMemoryPropertyFlags *flags) {
    VkMemoryRequirements needs;
    d->vk.GetBufferMemoryRequirements(d->handle, block->buffer, &needs);
    VkMemoryAllocateFlagsInfo addressed = {.sType = VK_STRUCTURE_TYPE_MEMORY_ALLOCATE_FLAGS_INFO,
                                           .flags = VK_MEMORY_ALLOCATE_DEVICE_ADDRESS_BIT};
    VkMemoryAllocateInfo info = {.sType = VK_STRUCTURE_TYPE_MEMORY_ALLOCATE_INFO,
                                 .pNext = d->vk.GetBufferDeviceAddress ? &addressed : NULL,
                                 .allocationSize = needs.size};
    VkResult result = VK_ERROR_OUT_OF_DEVICE_MEMORY;
    for (uint32_t left = needs.memoryTypeBits; result == VK_ERROR_OUT_OF_DEVICE_MEMORY;) {
        uint64_t best = 0;
        for (uint32_t type = 0; type < d->memory.memoryTypeCount; type++) {
            uint64_t own = left >> type & 1 ? merit(d, type, needs.size, for_host) : 0;
            if (own > best) best = own, info.memoryTypeIndex = type;
        }
        if (!best) break;
        left &= ~(1U << info.memoryTypeIndex);
        VkDeviceMemory memory;
        result = d->vk.AllocateMemory(d->handle, &info, NULL, &memory);
        if (result == VK_SUCCESS) block->memory = memory;
    }
    *flags = d->memory.memoryTypes[info.memoryTypeIndex].propertyFlags;
    return result;
}

static VkResult fill_in(Device *d, Block *block, bool for_host) {
    VkBufferCreateInfo info = {
        .sType = VK_STRUCTURE_TYPE_BUFFER_CREATE_INFO,
        .size = block->size,
        .usage = VK_BUFFER_USAGE_STORAGE_BUFFER_BIT | VK_BUFFER_USAGE_UNIFORM_BUFFER_BIT |
                 VK_BUFFER_USAGE_TRANSFER_SRC_BIT | VK_BUFFER_USAGE_TRANSFER_DST_BIT};
    if (d->vk.GetBufferDeviceAddress) info.usage |= VK_BUFFER_USAGE_SHADER_DEVICE_ADDRESS_BIT;
    VkBuffer buffer;
    VkMemoryPropertyFlags flags;
    VkResult result = d->vk.CreateBuffer(d->handle, &info, NULL, &buffer);
    if (result) return result;
    block->buffer = buffer;
    result = allocate(d, block, for_host, &flags);
    if (!result) result = d->vk.BindBufferMemory(d->handle, buffer, block->memory, 0);
    if (result) return result;
    VkBufferDeviceAddressInfo address = {.sType = VK_STRUCTURE_TYPE_BUFFER_DEVICE_ADDRESS_INFO,
                                         .buffer = buffer};
    if (d->vk.GetBufferDeviceAddress)
        block->address = d->vk.GetBufferDeviceAddress(d->handle, &address);
    if (!(flags & VISIBLE) || (d->force_staging && !for_host)) return VK_SUCCESS;
    void *mapped = NULL;
    result = d->vk.MapMemory(d->handle, block->memory, 0, block->size, 0, &mapped);
    block->mapped = mapped;
    block->is_cached = flags & CACHED,
    block->is_coherent = flags & COHERENT && !d->force_noncoherent;
    // When its own mmap() fails, lavapipe reports success and returns MAP_FAILED.
    return !result && (!mapped || (intptr_t)mapped == -1) ? VK_ERROR_OUT_OF_HOST_MEMORY : result;
}

bool block_create(Device *d, Block *block, uint64_t size, bool for_host) {
    *block = (Block){.size = round_up(MAX(size, 1), ALIGNMENT)};
    bool ok = block->size <= d->max_allocation_bytes
                  ? check(d, fill_in(d, block, for_host), "allocating")
                  : FAIL(d->error, VKPTE_NO_MEMORY,
                         "use a smaller batch or shorter inputs: the device cannot allocate");
    if (ok) return true;
    append_error(d->error, " %" PRIu64 " bytes", size);
    block_destroy(d, block);
    return false;
}

void block_destroy(Device *d, Block *block) {
    if (block->buffer) d->vk.DestroyBuffer(d->handle, block->buffer, NULL);
    if (block->memory) d->vk.FreeMemory(d->handle, block->memory, NULL);
    *block = (Block){0};
}

// `call` flushes or invalidates.
static bool synchronise(Device *d, Range range, PFN_vkFlushMappedMemoryRanges call) {
    uint64_t start = range.offset / ALIGNMENT * ALIGNMENT;
    VkMappedMemoryRange whole_atoms = {.sType = VK_STRUCTURE_TYPE_MAPPED_MEMORY_RANGE,
                                       .memory = range.block->memory,
                                       .offset = start,
                                       .size =
                                           round_up(range.offset + range.size, ALIGNMENT) - start};
    return range.block->is_coherent ||
           check(d, call(d->handle, 1, &whole_atoms), "synchronising memory");
}

static bool write_mapped(Device *d, Range target, const void *bytes) {
    // A flush writes whole atoms, so the host must first see what the device left in the rest.
    bool is_whole = target.offset % ALIGNMENT == 0 && target.size % ALIGNMENT == 0;
    if (!is_whole && !synchronise(d, target, d->vk.InvalidateMappedMemoryRanges)) return false;
    memcpy(target.block->mapped + target.offset, bytes, target.size);
    return synchronise(d, target, d->vk.FlushMappedMemoryRanges);
}

static bool read_mapped(Device *d, Range source, void *bytes) {
    if (!synchronise(d, source, d->vk.InvalidateMappedMemoryRanges)) return false;
    memcpy(bytes, source.block->mapped + source.offset, source.size);
    return true;
}

bool spread_range(Device *d, Range source, Range target, uint64_t count) {
    if (!source.size) return true;
    if (!begin_commands(d, &d->copy_commands)) return false;
    for (uint64_t i = 0; i < count; i++) {
        VkBufferCopy region = {source.offset + i * source.size, target.offset + i * target.size,
                               source.size};
        d->vk.CmdCopyBuffer(d->copy_commands, source.block->buffer, target.block->buffer, 1,
                            &region);
    }
    return end_commands(d, d->copy_commands) && submit(d, d->copy_commands) && wait_idle(d);
}

static bool has_staging(Device *d) {
    return d->staging.mapped || block_create(d, &d->staging, STAGING_BYTES, true);
}

bool write_range(Device *d, Range target, const void *bytes) {
    if (!target.size) return true;
    if (target.block->mapped) return write_mapped(d, target, bytes);
    for (uint64_t done = 0; done < target.size; done += STAGING_BYTES) {
        Range window = {&d->staging, 0, MIN(STAGING_BYTES, target.size - done)};
        if (!has_staging(d) || !write_mapped(d, window, (const uint8_t *)bytes + done) ||
            !spread_range(d, window, part_of(target, done, window.size), 1))
            return false;
    }
    return true;
}

bool read_range(Device *d, Range source, void *bytes) {
    if (!source.size) return true;
    if (source.block->mapped && (source.block->is_cached || source.size <= SLOW_READ_BYTES))
        return read_mapped(d, source, bytes);
    for (uint64_t done = 0; done < source.size; done += STAGING_BYTES) {
        Range window = {&d->staging, 0, MIN(STAGING_BYTES, source.size - done)};
        if (!has_staging(d) || !spread_range(d, part_of(source, done, window.size), window, 1) ||
            !read_mapped(d, window, (uint8_t *)bytes + done))
            return false;
    }
    return true;
}
