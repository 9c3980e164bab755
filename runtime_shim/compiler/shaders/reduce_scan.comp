#version 450
// A running sum of floats along each line, by one thread. torch keeps it in float64, so here it is
// a pair: a float, and what its rounding left out. Stored pairs lie side by side.
//
// With PRODUCT it is a running product, which needs float64's range more than its digits. The pair
// is then (m, e), for m * 2^(e - 1). Two ones stand for 1, as two zeros stand for the sum 0.
//
// The axes' strides are those of (result, source, carry). A line starts from its pair in `carry`.
#define ARGUMENTS int count; int steps; int source_stride; int result_stride;
#include "common.glsl"

layout(local_size_x = 64) in;
layout(constant_id = 8) const int RANK = 1;
layout(constant_id = 9) const bool READS_PAIRS = false;
layout(constant_id = 10) const bool WRITES_PAIRS = false;
layout(constant_id = 11) const bool TOTAL_ONLY = false;
layout(constant_id = 12) const bool PRODUCT = false;

OUTPUT(0, result)
INPUT(1, source)
INPUT(2, carry)
STATUS(3)

// a + b, and exactly what its rounding lost.
vec2 two_sum(float a, float b) {
    precise float sum = a + b, part = sum - a, lost = (a - (sum - part)) + (b - part);
    return vec2(sum, is_inf(sum) || is_nan(sum) ? 0.0 : lost);
}

// The same number with m from 1 to 2. A zero, an infinity and a NaN stay as they are.
vec2 normalised(vec2 pair) {
    uint bits = floatBitsToUint(pair.x), exponent = bits >> 23 & 255u;
    if (exponent == 0u || exponent == 255u) return vec2(pair.x, 1.0);
    return vec2(uintBitsToFloat(bits & 0x807fffffu | 127u << 23), pair.y + float(exponent) - 127.0);
}

float value_of(vec2 pair) {
    uint bits = floatBitsToUint(pair.x), sign = bits & 0x80000000u;
    if (pair.y == 1.0) return pair.x;
    if (pair.y > 128.0) return uintBitsToFloat(sign | 0x7f800000u);
    return uintBitsToFloat(pair.y < -125.0 ? sign : bits + uint((int(pair.y) - 1) << 23));
}

void main() {
    int line = THREAD_INDEX;
    if (line >= count) return;
    ivec4 at = locate(line, 0, RANK);
    vec2 total = vec2(carry_float(at.z), carry_float(at.z + 1));
    for (int k = 0; k < steps; k++) {
        int from = at.y + k * source_stride, to = at.x + k * result_stride;
        vec2 next = vec2(source_float(from), READS_PAIRS ? source_float(from + 1) : float(PRODUCT));
        if (PRODUCT) {
            next = normalised(next);
            total = normalised(vec2(total.x * next.x, total.y + next.y - 1.0));
        } else {
            vec2 sum = two_sum(total.x, next.x);
            precise float rest = sum.y + (total.y + next.y);
            total = two_sum(sum.x, rest);
        }
        if (TOTAL_ONLY && k < steps - 1) continue;
        result_store(to, PRODUCT && !WRITES_PAIRS ? value_of(total) : total.x);
        if (WRITES_PAIRS) result_store(to + 1, total.y);
    }
}
