#version 450
// Random floats from a counter, by Philox 4x32-10 (Salmon et al., "Parallel random numbers: as easy
// as 1, 2, 3"). An element depends only on the seed, the run, the call and its place, so every
// device draws the same numbers however the work is split.
//
// `state` holds the seed's two words, and the number of runs so far.
#define ARGUMENTS int count; int stream; int bits;
#include "common.glsl"
#include "math.glsl"

layout(local_size_x = 64) in;
layout(constant_id = 8) const bool NORMAL = false;

OUTPUT(0, result)
INPUT(1, place)
INPUT(2, state)
STATUS(3)

uvec4 philox(uvec4 counter, uvec2 key) {
    [[unroll]] for (int turn = 0; turn < 10; turn++) {
        uvec2 high, low;
        umulExtended(counter.xz, uvec2(0xd2511f53u, 0xcd9e8d57u), high, low);
        counter = uvec4(high.y ^ counter.y ^ key.x, low.y, high.x ^ counter.w ^ key.y, low.x);
        key += uvec2(0x9e3779b9u, 0xbb67ae85u);
    }
    return counter;
}

// In [0, 1), and with no more digits than the result holds, so that it is not rounded up to 1.
float fraction(uint word, int digits) { return ldexp(float(word >> (32 - digits)), -digits); }

void main() {
    int i = THREAD_INDEX;
    if (i >= count) return;
    uvec2 seed = uvec2(state_int(0), state_int(1));
    uvec4 words = philox(uvec4(place_int(i), stream, state_int(2), 0), seed);
    if (NORMAL) {  // Box and Muller's transform.
        precise float above_zero = 1.0 - fraction(words.x, 24);
        float radius = sqrt_of(abs(2.0 * log_of(above_zero)));
        result_store(i, radius * sine(6.283185307 * fraction(words.y, 24), 1));
    } else {
        result_store(i, fraction(words.x, bits));
    }
}
