#version 450
// Rounds the input of a matrix product to int8; see rounded.glsl. A thread makes one group of one row.
// Past the last row, it repeats that row, so that every record is whole.
#define ARGUMENTS int count; int rows; int depth;
#include "common.glsl"
#include "quads.glsl"
#include "rounded.glsl"

layout(local_size_x = 64) in;
layout(constant_id = 8) const int RANK = 1;
layout(constant_id = 9) const bool ALIGNED = false;
// Then each eight codes are the four at even k and the four at odd k, as 4-bit weights unpack.
layout(constant_id = 10) const bool BY_PARITY = false;

OUTPUT(0, result)
INPUT(1, source)
STATUS(2)
QUAD_INPUT(1, source)

vec4 four_at(int at) {
    if (ALIGNED) return source_four(at);
    return vec4(source_float(at), source_float(at + 1), source_float(at + 2), source_float(at + 3));
}

uint bytes_of(vec4 codes) {
    uvec4 bytes = uvec4(ivec4(codes)) & 255u;
    return bytes.x | bytes.y << 8 | bytes.z << 16 | bytes.w << 24;
}

void main() {
    int i = THREAD_INDEX, groups = depth / ROUNDED_GROUP;
    if (i >= count) return;
    int row = i / groups, group = i - row * groups;
    int from = locate(min(row, rows - 1), 0, RANK).x + group * ROUNDED_GROUP;
    uvec4 sizes = uvec4(floatBitsToUint(1e-35));  // As bits, so that a NaN is the largest.
    [[dont_unroll]] for (int k = 0; k < ROUNDED_GROUP; k += 4) {
        sizes = max(sizes, floatBitsToUint(four_at(from + k)) & 0x7fffffffu);
    }
    uint largest = max(max(sizes.x, sizes.y), max(sizes.z, sizes.w));
    // An infinity leaves no scale, so the row's results become NaN.
    float scale = largest >= 0x7f800000u ? NAN : uintBitsToFloat(largest) * (1.0 / 127.0);
    float factor = 1.0 / scale;
    int record = result_base() + 4 * rounded_record(row, group, depth), own = row & 3;
    vec4 sum = vec4(0.0);
    [[dont_unroll]] for (int k = 0; k < ROUNDED_GROUP; k += 8) {
        vec4 first = roundEven(four_at(from + k) * factor);
        vec4 second = roundEven(four_at(from + k + 4) * factor);
        sum += first + second;
        int at = record + k + 2 * own;
        result_words[at] = bytes_of(BY_PARITY ? vec4(first.xz, second.xz) : first);
        result_words[at + 1] = bytes_of(BY_PARITY ? vec4(first.yw, second.yw) : second);
    }
    result_words[record + 4 * SCALES_AT + own] = floatBitsToUint(scale);
    result_words[record + 4 * SUMS_AT + own] = floatBitsToUint(scale * (sum.x + sum.y + sum.z + sum.w));
}
