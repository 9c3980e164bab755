// A chain of elementwise functions over broadcast, strided operands.
#include "formulas.glsl"
#include "chain.glsl"

layout(local_size_x = 64) in;
layout(constant_id = 8) const int RANK = 1;

#define LOAD(n, at) floats[n] = input##n##_float(at), ints[n] = input##n##_int(at);

void main() {
    int i = THREAD_INDEX;
    if (i >= count) return;
    ivec4 at = locate(i, 0, RANK);
    LOAD(0, at.y) LOAD(1, at.z) LOAD(2, at.w)
#if CHAIN_LINKS > 1
    if (input3_encoding != ABSENT) {
        // An axis has four strides, so a second list of the same axes follows the first.
        ivec4 more = locate(i, RANK, RANK);
        LOAD(3, more.x) LOAD(4, more.y) LOAD(5, more.z) LOAD(6, more.w)
    }
#endif
    run_chain();
    if (holds_floats(result_encoding)) result_store(at.x, floats[FIRST_LINK + LINKS - 1]);
    else result_store(at.x, ints[FIRST_LINK + LINKS - 1]);
}
