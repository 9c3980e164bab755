#include "sha256.h"

#include <string.h>

// The first 32 bits of the fractions of the first primes' cube roots.
static const uint32_t ROUND_CONSTANTS[64] = {
    0x428a2f98, 0x71374491, 0xb5c0fbcf, 0xe9b5dba5, 0x3956c25b, 0x59f111f1, 0x923f82a4, 0xab1c5ed5,
    0xd807aa98, 0x12835b01, 0x243185be, 0x550c7dc3, 0x72be5d74, 0x80deb1fe, 0x9bdc06a7, 0xc19bf174,
    0xe49b69c1, 0xefbe4786, 0x0fc19dc6, 0x240ca1cc, 0x2de92c6f, 0x4a7484aa, 0x5cb0a9dc, 0x76f988da,
    0x983e5152, 0xa831c66d, 0xb00327c8, 0xbf597fc7, 0xc6e00bf3, 0xd5a79147, 0x06ca6351, 0x14292967,
    0x27b70a85, 0x2e1b2138, 0x4d2c6dfc, 0x53380d13, 0x650a7354, 0x766a0abb, 0x81c2c92e, 0x92722c85,
    0xa2bfe8a1, 0xa81a664b, 0xc24b8b70, 0xc76c51a3, 0xd192e819, 0xd6990624, 0xf40e3585, 0x106aa070,
    0x19a4c116, 0x1e376c08, 0x2748774c, 0x34b0bcb5, 0x391c0cb3, 0x4ed8aa4a, 0x5b9cca4f, 0x682e6ff3,
    0x748f82ee, 0x78a5636f, 0x84c87814, 0x8cc70208, 0x90befffa, 0xa4506ceb, 0xbef9a3f7, 0xc67178f2};

static uint32_t rotate(uint32_t word, int bits) { return word >> bits | word << (32 - bits); }

void sha256_portable(uint32_t state[8], const uint8_t *blocks, size_t count) {
    for (; count--; blocks += 64) {
        uint32_t w[64];
        for (size_t t = 0; t < 16; t++) {
            const uint8_t *at = blocks + 4 * t;
            w[t] = (uint32_t)at[0] << 24 | (uint32_t)at[1] << 16 | (uint32_t)at[2] << 8 | at[3];
        }
        for (size_t t = 16; t < 64; t++) {
            uint32_t far = w[t - 15], near = w[t - 2];
            w[t] = w[t - 16] + w[t - 7] + (rotate(far, 7) ^ rotate(far, 18) ^ far >> 3) +
                   (rotate(near, 17) ^ rotate(near, 19) ^ near >> 10);
        }
        uint32_t a = state[0], b = state[1], c = state[2], d = state[3];
        uint32_t e = state[4], f = state[5], g = state[6], h = state[7];
        for (size_t t = 0; t < 64; t++) {
            uint32_t first = h + (rotate(e, 6) ^ rotate(e, 11) ^ rotate(e, 25)) +
                             ((e & f) ^ (~e & g)) + ROUND_CONSTANTS[t] + w[t];
            uint32_t second =
                (rotate(a, 2) ^ rotate(a, 13) ^ rotate(a, 22)) + ((a & b) ^ (a & c) ^ (b & c));
            h = g, g = f, f = e, e = d + first, d = c, c = b, b = a, a = first + second;
        }
        const uint32_t sums[8] = {a, b, c, d, e, f, g, h};
        for (size_t i = 0; i < 8; i++) state[i] += sums[i];
    }
}

#if defined(__x86_64__)
#include <cpuid.h>
#include <immintrin.h>

// Each step is four rounds. `w` holds the last 16 words of the schedule.
__attribute__((target("sha,ssse3"))) static void in_hardware(uint32_t state[8],
                                                             const uint8_t *blocks, size_t count) {
    const __m128i byte_order = _mm_set_epi8(12, 13, 14, 15, 8, 9, 10, 11, 4, 5, 6, 7, 0, 1, 2, 3);
    // The instructions want the state as f, e, b, a and h, g, d, c.
    static const uint8_t order[8] = {5, 4, 1, 0, 7, 6, 3, 2};
    uint32_t lanes[8];
    for (size_t i = 0; i < 8; i++) lanes[i] = state[order[i]];
    __m128i abef = _mm_loadu_si128((__m128i *)lanes), cdgh = _mm_loadu_si128((__m128i *)lanes + 1);
    for (; count--; blocks += 64) {
        __m128i w[4], old_abef = abef, old_cdgh = cdgh;
#pragma GCC unroll 16
        for (size_t step = 0; step < 16; step++) {
            __m128i *words = &w[step % 4];
            if (step < 4) {
                *words =
                    _mm_shuffle_epi8(_mm_loadu_si128((const __m128i *)blocks + step), byte_order);
            } else {
                __m128i last = w[(step + 3) % 4];
                __m128i part = _mm_sha256msg1_epu32(*words, w[(step + 1) % 4]);
                part = _mm_add_epi32(part, _mm_alignr_epi8(last, w[(step + 2) % 4], 4));
                *words = _mm_sha256msg2_epu32(part, last);
            }
            __m128i sum =
                _mm_add_epi32(*words, _mm_loadu_si128((const __m128i *)ROUND_CONSTANTS + step));
            cdgh = _mm_sha256rnds2_epu32(cdgh, abef, sum);
            abef = _mm_sha256rnds2_epu32(abef, cdgh, _mm_srli_si128(sum, 8));
        }
        abef = _mm_add_epi32(abef, old_abef), cdgh = _mm_add_epi32(cdgh, old_cdgh);
    }
    _mm_storeu_si128((__m128i *)lanes, abef), _mm_storeu_si128((__m128i *)lanes + 1, cdgh);
    for (size_t i = 0; i < 8; i++) state[order[i]] = lanes[i];
}

Compress sha256_fastest(void) {
    unsigned a, b, c, d;
    return __get_cpuid_count(7, 0, &a, &b, &c, &d) && b & bit_SHA ? in_hardware : sha256_portable;
}

#elif defined(__aarch64__) && defined(__ARM_FEATURE_SHA2)
// CMakeLists.txt allows these instructions in this file alone, and only `in_hardware` has any.
#include <arm_neon.h>
#include <sys/auxv.h>

// Each step is four rounds. `w` holds the last 16 words of the schedule.
static void in_hardware(uint32_t state[8], const uint8_t *blocks, size_t count) {
    uint32x4_t abcd = vld1q_u32(state), efgh = vld1q_u32(state + 4);
    for (; count--; blocks += 64) {
        uint32x4_t w[4], old_abcd = abcd, old_efgh = efgh;
#pragma GCC unroll 16
        for (size_t step = 0; step < 16; step++) {
            uint32x4_t *words = &w[step % 4];
            if (step < 4) {
                *words = vreinterpretq_u32_u8(vrev32q_u8(vld1q_u8(blocks + 16 * step)));
            } else {
                uint32x4_t part = vsha256su0q_u32(*words, w[(step + 1) % 4]);
                *words = vsha256su1q_u32(part, w[(step + 2) % 4], w[(step + 3) % 4]);
            }
            uint32x4_t sum = vaddq_u32(*words, vld1q_u32(ROUND_CONSTANTS + 4 * step)), old = abcd;
            abcd = vsha256hq_u32(abcd, efgh, sum);
            efgh = vsha256h2q_u32(efgh, old, sum);
        }
        abcd = vaddq_u32(abcd, old_abcd), efgh = vaddq_u32(efgh, old_efgh);
    }
    vst1q_u32(state, abcd), vst1q_u32(state + 4, efgh);
}

Compress sha256_fastest(void) {
    return getauxval(AT_HWCAP) & HWCAP_SHA2 ? in_hardware : sha256_portable;
}

#else
Compress sha256_fastest(void) { return sha256_portable; }
#endif

Sha256 sha256_begin(Compress compress) {
    return (Sha256){.compress = compress,
                    .state = {0x6a09e667, 0xbb67ae85, 0x3c6ef372, 0xa54ff53a, 0x510e527f,
                              0x9b05688c, 0x1f83d9ab, 0x5be0cd19}};
}

void sha256_add(Sha256 *sha, const void *bytes, size_t size) {
    for (const uint8_t *at = bytes; size;) {
        size_t held = sha->length % 64, taken = size / 64 * 64;
        if (held || !taken) {
            taken = size < 64 - held ? size : 64 - held;
            memcpy(sha->pending + held, at, taken);
            if (held + taken == 64) sha->compress(sha->state, sha->pending, 1);
        } else {
            sha->compress(sha->state, at, taken / 64);
        }
        at += taken, size -= taken, sha->length += taken;
    }
}

void sha256_end(Sha256 *sha, uint8_t digest[DIGEST_BYTES]) {
    uint8_t padding[72] = {0x80};
    size_t size = 64 - (sha->length + 8) % 64;
    for (size_t i = 0; i < 8; i++) padding[size + i] = (uint8_t)(sha->length * 8 >> (56 - 8 * i));
    sha256_add(sha, padding, size + 8);
    for (size_t i = 0; i < DIGEST_BYTES; i++)
        digest[i] = (uint8_t)(sha->state[i / 4] >> (24 - 8 * (i % 4)));
}

bool sha256_matches(Compress compress, const void *bytes, size_t size, const uint8_t *digest) {
    uint8_t found[DIGEST_BYTES];
    Sha256 sha = sha256_begin(compress);
    sha256_add(&sha, bytes, size);
    sha256_end(&sha, found);
    return !memcmp(found, digest, DIGEST_BYTES);
}
