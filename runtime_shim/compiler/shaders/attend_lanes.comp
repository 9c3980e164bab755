#version 450
// attend.comp for CPU drivers, in one part: a workgroup takes one query, its lanes across DEPTH.
// Keys go eight at a time, so that each lane ends up with the whole score of one of them.
//
// The axes' strides are those of (query, key and value, position, result).
#extension GL_EXT_buffer_reference : require
#extension GL_EXT_shader_explicit_arithmetic_types_int64 : require
#extension GL_KHR_shader_subgroup_ballot : require
#define ARGUMENTS int count; int keys; int key_stride; float scale;
#include "common.glsl"
#include "math.glsl"
#include "lanes.glsl"

layout(constant_id = 8) const int RANK = 1;
layout(constant_id = 9) const int DEPTH = 64;
const int VECTORS = DEPTH / 8;

OUTPUT(0, result)
INPUT(1, query)
INPUT(2, key)
INPUT(3, value)
INPUT(4, position)
STATUS(5)

#define LANE(x, n) subgroupBroadcast(x, n)
#define ACROSS(f, x) f(f(f(LANE(x, 0), LANE(x, 1)), f(LANE(x, 2), LANE(x, 3))), \
                       f(f(LANE(x, 4), LANE(x, 5)), f(LANE(x, 6), LANE(x, 7))))
float plus(float a, float b) { return a + b; }

// Keys and values have one encoding. Lane i gets element `ahead + i` of the row at `element`.
const int PER_WORD = key_encoding == F16 ? 2 : 1;
Cursor row_at(Cursor start, int element) { return cursor_at(start, element / PER_WORD); }

float lane_element(Cursor row, int ahead) {
    if (PER_WORD == 1) return lane_float(row, ahead);
    uvec4 four = Vectors(row).words[ahead >> 3];
    uint lane = gl_SubgroupInvocationID;
    uvec2 two = mix(four.xy, four.zw, bvec2(lane >= 4u));
    vec2 pair = halves_in(mix(two.x, two.y, (lane & 2u) != 0u));
    return mix(pair.x, pair.y, (lane & 1u) != 0u);
}

void main() {
    int i = group_index(), lane = int(gl_SubgroupInvocationID);
    if (i >= count) return;
    ivec4 at = locate(i, 0, RANK);
    Cursor query_row = cursor_at(address_of(1), query_base() + at.x);
    Cursor key_rows = row_at(address_of(2), key_base() + at.y);
    Cursor value_rows = row_at(address_of(3), value_base() + at.y);
    float q[VECTORS], sums[VECTORS], top = -3.0e38, totals = 0.0;
    [[unroll]] for (int v = 0; v < VECTORS; v++) {
        q[v] = lane_float(query_row, 8 * v) * scale, sums[v] = 0.0;
    }
    int last = min(position_int(at.z), keys - 1), stride = key_stride;
    for (int k = 0; k <= last; k += 8) {
        float scores = 0.0;
        [[unroll]] for (int j = 0; j < 8; j++) {
            Cursor row = row_at(key_rows, max(min(k + j, last), 0) * stride);
            float part = 0.0;
            [[unroll]] for (int v = 0; v < VECTORS; v++) part = fma(q[v], lane_element(row, 8 * v), part);
            scores = mix(scores, ACROSS(plus, part), lane == j);
        }
        float highest = max(top, ACROSS(max, scores)), fade = exp_of(top - highest);
        float weights = k + lane <= last ? exp_of(scores - highest) : 0.0;
        float of_key[8] = {LANE(weights, 0), LANE(weights, 1), LANE(weights, 2), LANE(weights, 3),
                           LANE(weights, 4), LANE(weights, 5), LANE(weights, 6), LANE(weights, 7)};
        [[unroll]] for (int v = 0; v < VECTORS; v++) sums[v] *= fade;
        [[unroll]] for (int j = 0; j < 8; j++) {
            Cursor row = row_at(value_rows, max(min(k + j, last), 0) * stride);
            [[unroll]] for (int v = 0; v < VECTORS; v++) {
                sums[v] = fma(of_key[j], lane_element(row, 8 * v), sums[v]);
            }
        }
        totals = totals * fade + weights, top = highest;
    }
    float total = ACROSS(plus, totals), factor = total == 0.0 ? 0.0 : 1.0 / total;
    [[unroll]] for (int v = 0; v < VECTORS; v++) result_store(at.w + 8 * v + lane, sums[v] * factor);
}
