// SHA256, as FIPS 180-4 defines it.
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum { DIGEST_BYTES = 32 };

typedef void (*Compress)(uint32_t state[8], const uint8_t *blocks, size_t count);

typedef struct Sha256 {
    Compress compress;
    uint32_t state[8];
    uint64_t length;
    uint8_t pending[64];
} Sha256;

void sha256_portable(uint32_t state[8], const uint8_t *blocks, size_t count);
// With the processor's SHA instructions, if it has them. Asking is slow, so keep the answer.
Compress sha256_fastest(void);

Sha256 sha256_begin(Compress compress);
void sha256_add(Sha256 *sha, const void *bytes, size_t size);
void sha256_end(Sha256 *sha, uint8_t digest[DIGEST_BYTES]);
bool sha256_matches(Compress compress, const void *bytes, size_t size, const uint8_t *digest);
