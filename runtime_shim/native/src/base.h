// Errors, and memory that is freed all at once.
//
// A function that can fail returns false or NULL, and has then filled in the `Error`.
#pragma once

#include "vkpte.h"

#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define COUNT(array) (sizeof(array) / sizeof *(array))

// No device asks for more, of a binding's offset or of a range to flush.
enum { ALIGNMENT = 256 };

typedef struct Error {
    vkpte_status status;
    char text[768];
} Error;

__attribute__((format(printf, 3, 4))) void set_error(Error *error, vkpte_status status,
                                                     const char *format, ...);
#define FAIL(...) (set_error(__VA_ARGS__), false)

// Adds to the end of an error's text.
__attribute__((format(printf, 2, 3))) void append_error(Error *error, const char *format, ...);

typedef struct Pool {
    struct PoolBlock *last;
} Pool;

// Zeroed memory that lasts until `pool_free`.
void *pool_take(Pool *pool, uint64_t count, size_t size, Error *error);
void pool_free(Pool *pool);

static inline uint64_t round_up(uint64_t size, uint64_t step) {
    return (size + step - 1) / step * step;
}

static inline uint64_t little_endian(const uint8_t *bytes, size_t size) {
    uint64_t number = 0;
    while (size--) number = number << 8 | bytes[size];
    return number;
}
