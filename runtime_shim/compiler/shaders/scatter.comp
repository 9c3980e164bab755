#version 450
// window[place + offset] = combine(window[place + offset], value): the reverse of gather.
#define ARGUMENTS int count; int window_size;
#include "common.glsl"
#include "math.glsl"

layout(local_size_x = 64) in;
layout(constant_id = 8) const int RANK = 1;
layout(constant_id = 9) const int REDUCE = 0;
layout(constant_id = 10) const bool POOLS = false;  // A CPU has too few threads to gain by it.

INPUT(0, value)
INPUT(1, place)
INPUT(2, offset)
OUTPUT(3, window)
STATUS(4)
const bool WIDE = window_encoding == I64;
#include "integers.glsl"
#include "combine.glsl"

shared int waiting_at[64];
shared uint waiting[64];

// The word that changes nothing when it is combined with another.
uint neutral() {
    bool floats = holds_floats(window_encoding);
    if (REDUCE == REDUCE_SUM) return floats ? 0x80000000u : 0u;
    if (REDUCE == REDUCE_PROD) return floats ? floatBitsToUint(1.0) : 1u;
    if (REDUCE == REDUCE_MAX) return floats ? 0xff800000u : uint(INT_MIN);
    return floats ? 0x7f800000u : uint(INT_MAX);
}

uint combined(uint a, uint b) {
    if (a == neutral() || b == neutral()) return a == neutral() ? b : a;
    if (!holds_floats(window_encoding)) return int_word(window_encoding, combine(int(a), int(b)));
    return floatBitsToUint(combine(uintBitsToFloat(a), uintBitsToFloat(b)));
}

// Several threads may meet at one address. The host gives these windows whole words.
//
// If they all repeated a compare-and-swap, only one in the whole device would get on in each round.
// So a thread tries once. Then it empties the slot and puts back the total, and starts again with what
// that displaced. With POOLS, the first in a workgroup that failed at an address does this for all.
void accumulate(int address, int value_at) {
    int me = LOCAL_INDEX;
    uint own = 0u;
    if (address >= 0) {
        own = holds_floats(window_encoding) ? floatBitsToUint(value_float(value_at))
                                            : int_word(window_encoding, value_int(value_at));
        uint old = atomicOr(window_words[address], 0u), total = combined(old, own);
        if (atomicCompSwap(window_words[address], old, total) == old) address = -1;
    }
    if (POOLS) {
        waiting_at[me] = address, waiting[me] = own;
        barrier();
    }
    if (address < 0) return;
    for (int other = 0; POOLS && other < 64; other++) {
        if (waiting_at[other] != address || other == me) continue;
        if (other < me) return;
        own = combined(own, waiting[other]);
    }
    while (own != neutral()) {
        own = combined(atomicExchange(window_words[address], neutral()), own);
        own = atomicExchange(window_words[address], own);
    }
}

void main() {
    int i = THREAD_INDEX;
    ivec4 at = locate(min(i, count - 1), 0, RANK);
    int jump = offset_int(at.z), address = place_int(at.y) + jump;
    bool lands = i < count && jump != INT_MIN && uint(address) < uint(window_size);
    if (REDUCE != REDUCE_LAST) {
        accumulate(lands ? window_base() + address : -1, at.x);
    } else if (lands) {
        if (holds_floats(window_encoding)) window_replace(address, value_float(at.x));
        else window_store(address, value_int(at.x));
    }
}
