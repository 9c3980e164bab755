#version 450
// Attention over a cache, with an online softmax: a query sees keys 0 to its position, and reads no
// others. Each of `parts` threads takes every `parts`-th key of one query. It leaves DEPTH weighted
// sums, its total weight and its largest score, and attend_merge joins them.
//
// The axes' strides are those of (query, key and value, position).
#define ARGUMENTS int count; int keys; int key_stride; int parts; float scale;
#include "common.glsl"
#include "math.glsl"

layout(local_size_x = 64) in;
layout(constant_id = 8) const int RANK = 1;
layout(constant_id = 9) const int DEPTH = 64;

OUTPUT(0, partial)
INPUT(1, query)
INPUT(2, key)
INPUT(3, value)
INPUT(4, position)
STATUS(5)

void main() {
    int i = THREAD_INDEX;
    if (i >= count) return;
    ivec4 at = locate(i / parts, 0, RANK);
    float q[DEPTH], sums[DEPTH], top = -3.0e38, total = 0.0;  // Finite: no keys must merge as zero.
    [[unroll]] for (int d = 0; d < DEPTH; d++) q[d] = query_float(at.x + d) * scale, sums[d] = 0.0;
    int last = min(position_int(at.z), keys - 1), step = parts, stride = key_stride;
    for (int k = i % step; k <= last; k += step) {
        int row = at.y + k * stride;
        float score = 0.0;
        [[unroll]] for (int d = 0; d < DEPTH; d++) score = fma(q[d], key_float(row + d), score);
        float highest = max(top, score);
        float fade = exp_of(top - highest), weight = exp_of(score - highest);
        [[unroll]] for (int d = 0; d < DEPTH; d++) {
            sums[d] = fma(weight, value_float(row + d), sums[d] * fade);
        }
        total = total * fade + weight, top = highest;
    }
    int start = i * (DEPTH + 2);
    [[unroll]] for (int d = 0; d < DEPTH; d++) partial_store(start + d, sums[d]);
    partial_store(start + DEPTH, total);
    partial_store(start + DEPTH + 1, top);
}
