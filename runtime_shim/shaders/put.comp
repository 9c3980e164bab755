#version 450
// window[place + offset] = fold(window[place + offset], value): the reverse of take.
#define ARGUMENTS int count; int window_size;
#include "common.glsl"
#include "math.glsl"

layout(local_size_x = 64) in;
layout(constant_id = 8) const int RANK = 1;
layout(constant_id = 9) const int FOLD = 0;

INPUT(0, value)
INPUT(1, place)
INPUT(2, offset)
OUTPUT(3, window)
STATUS(4)
const bool WIDE = window_encoding == I64;
#include "integers.glsl"
#include "combine.glsl"

// Threads with the same index meet at one half. A plain store would mix their bits.
void replace_half(int i, float x) {
    uint shift = 16 * (i & 1), bits = checked_half(x) << shift;
    uint seen = atomicOr(window_words[i >> 1], 0u), old;
    do {
        old = seen;
        seen = atomicCompSwap(window_words[i >> 1], old, old & ~(0xffffu << shift) | bits);
    } while (seen != old);
}

void main() {
    int i = THREAD_INDEX;
    if (i >= count) return;
    ivec4 at = locate(i, 0, RANK);
    int jump = offset_int(at.z), address = place_int(at.y) + jump;
    if (jump == INT_MIN || uint(address) >= uint(window_size)) return;
    if (FOLD == FOLD_LAST) {
        if (window_encoding == F16) replace_half(address + window_base(), value_float(at.x));
        else if (holds_floats(window_encoding)) window_store(address, value_float(at.x));
        else window_store(address, value_int(at.x));
        return;
    }
    // Several threads may meet at one address. The host gives these windows whole words.
    address += window_base();
    uint seen = atomicOr(window_words[address], 0u), old;
    do {
        old = seen;
        uint folded = holds_floats(window_encoding)
                          ? floatBitsToUint(combine(uintBitsToFloat(old), value_float(at.x)))
                          : int_word(window_encoding, combine(int(old), value_int(at.x)));
        seen = atomicCompSwap(window_words[address], old, folded);
    } while (seen != old);
}
