#version 450
// A running sum of floats along each line, by one thread. torch keeps it in float64, so here it is
// a pair: a float, and what its rounding left out. Stored pairs lie side by side.
//
// The axes' strides are those of (result, source, carry). A line starts from its pair in `carry`.
#define ARGUMENTS int count; int steps; int source_stride; int result_stride;
#include "common.glsl"

layout(local_size_x = 64) in;
layout(constant_id = 8) const int RANK = 1;
layout(constant_id = 9) const bool READS_PAIRS = false;
layout(constant_id = 10) const bool WRITES_PAIRS = false;
layout(constant_id = 11) const bool TOTAL_ONLY = false;

OUTPUT(0, result)
INPUT(1, source)
INPUT(2, carry)
STATUS(3)

// a + b, and exactly what its rounding lost.
vec2 two_sum(float a, float b) {
    precise float sum = a + b, part = sum - a, lost = (a - (sum - part)) + (b - part);
    return vec2(sum, is_inf(sum) || is_nan(sum) ? 0.0 : lost);
}

void main() {
    int line = THREAD_INDEX;
    if (line >= count) return;
    ivec4 at = locate(line, 0, RANK);
    vec2 total = vec2(carry_float(at.z), carry_float(at.z + 1));
    for (int k = 0; k < steps; k++) {
        int from = at.y + k * source_stride, to = at.x + k * result_stride;
        vec2 sum = two_sum(total.x, source_float(from));
        precise float rest = sum.y + (total.y + (READS_PAIRS ? source_float(from + 1) : 0.0));
        total = two_sum(sum.x, rest);
        if (TOTAL_ONLY && k < steps - 1) continue;
        result_store(to, total.x);
        if (WRITES_PAIRS) result_store(to + 1, total.y);
    }
}
