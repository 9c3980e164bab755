// Element types, and conversions between them.
#pragma once

#include "vkpte.h"

// 0 for a number that is no dtype.
size_t dtype_bytes(int64_t dtype);
const char *dtype_name(vkpte_dtype dtype);

// False if an integer does not fit int32, which is the widest that a device holds.
bool convert(void *target, vkpte_dtype to, const void *source, vkpte_dtype from, size_t count);
