// Device memory, and moving bytes to and from it, mapped or through a staging buffer.
//
// The device must be idle when any of these is called, and is idle again when it returns.
#pragma once

#include "device.h"

typedef struct Range {
    const Block *block;
    uint64_t offset, size;
} Range;

static inline Range part_of(Range range, uint64_t offset, uint64_t size) {
    return (Range){range.block, range.offset + offset, size};
}

static inline Range whole(const Block *block) { return (Range){block, 0, block->size}; }

// A block `for_host` is always mapped. After a failure, the block is empty.
bool block_create(Device *device, Block *block, uint64_t size, bool for_host);
// An empty block may be destroyed too.
void block_destroy(Device *device, Block *block);

bool write_range(Device *device, Range target, const void *bytes);
bool read_range(Device *device, Range source, void *bytes);
// Copies `count` parts of `source.size` bytes. They adjoin in the source, and in the target they
// start `target.size` bytes apart.
bool spread_range(Device *device, Range source, Range target, uint64_t count);
