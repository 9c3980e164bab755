#version 450
// window[place + offset] = combine(window[place + offset], value): the reverse of gather.
#define ARGUMENTS int count; int window_size;
#include "common.glsl"
#include "math.glsl"

layout(local_size_x = 64) in;
layout(constant_id = 8) const int RANK = 1;
layout(constant_id = 9) const int REDUCE = 0;

INPUT(0, value)
INPUT(1, place)
INPUT(2, offset)
OUTPUT(3, window)
STATUS(4)
const bool WIDE = window_encoding == I64;
#include "integers.glsl"
#include "combine.glsl"

void main() {
    int i = THREAD_INDEX;
    if (i >= count) return;
    ivec4 at = locate(i, 0, RANK);
    int jump = offset_int(at.z), address = place_int(at.y) + jump;
    if (jump == INT_MIN || uint(address) >= uint(window_size)) return;
    if (REDUCE == REDUCE_LAST) {
        if (holds_floats(window_encoding)) window_replace(address, value_float(at.x));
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
