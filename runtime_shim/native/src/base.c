#include "base.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { BLOCK_BYTES = 16 << 10 };

typedef struct PoolBlock {
    struct PoolBlock *before;
    size_t used, size;
    max_align_t bytes[];
} PoolBlock;

void set_error(Error *error, vkpte_status status, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(error->text, sizeof error->text, format, arguments);
    va_end(arguments);
    error->status = status;
}

void append_error(Error *error, const char *format, ...) {
    size_t length = strlen(error->text);
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(error->text + length, sizeof error->text - length, format, arguments);
    va_end(arguments);
}

void *pool_take(Pool *pool, uint64_t count, size_t size, Error *error) {
    PoolBlock *block = pool->last;
    if (count <= SIZE_MAX / 2 / size) {
        size_t bytes = round_up(count * size, sizeof(max_align_t));
        if (!block || block->size - block->used < bytes) {
            block = calloc(1, sizeof *block + MAX(bytes, BLOCK_BYTES));
            if (block) {
                *block = (PoolBlock){.before = pool->last, .size = MAX(bytes, BLOCK_BYTES)};
                pool->last = block;
            }
        }
        if (block) {
            block->used += bytes;
            return (uint8_t *)block->bytes + block->used - bytes;
        }
    }
    set_error(error, VKPTE_NO_MEMORY, "the host is out of memory");
    return NULL;
}

void pool_free(Pool *pool) {
    while (pool->last) {
        PoolBlock *block = pool->last;
        pool->last = block->before;
        free(block);
    }
}
