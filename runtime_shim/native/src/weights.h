// Reads a weight in bounded chunks, checks it, and packs it as serialization/plan/packing.py does.
#pragma once

#include "files.h"
#include "memory.h"

// Writes `target.size` bytes of the weight's device form, from `start` on. After a failure, the
// target holds bytes that must not be used.
bool load_weight(Files *files, Device *device, const Weight *weight, uint64_t start, Range target);
