#version 450
// Attention over a cache, with an online softmax: a query sees keys 0 to its position, and reads no
// others. Each of `parts` threads takes every `parts`-th key of one query, and gets DEPTH weighted
// sums, a total weight and a largest score. If they are one TEAM, they join those themselves.
// Otherwise they leave them in `partial`, for attend_merge.
//
// The axes' strides are those of (query, key and value, position, result).
#define ARGUMENTS int count; int keys; int key_stride; int parts; float scale;
#include "common.glsl"
#include "math.glsl"

layout(local_size_x = 64) in;
layout(constant_id = 8) const int RANK = 1;
layout(constant_id = 9) const int DEPTH = 64;
layout(constant_id = 10) const int TEAM = 1;

OUTPUT(0, partial)
INPUT(1, query)
INPUT(2, key)
INPUT(3, value)
INPUT(4, position)
OUTPUT(5, result)
STATUS(6)
#include "team.glsl"

const int SLAB = 16;  // Sums that a thread shares at a time.
shared float slabs[SLAB * 64];
float sums[DEPTH];

void store_as_team(int result_at, bool is_real, float top, float total) {
    float fade = exp_of(top - team_fold(top, true)), whole = team_fold(total * fade, false);
    int me = LOCAL_INDEX, member = me % TEAM;
    [[unroll]] for (int start = 0; start < DEPTH; start += SLAB) {
        [[unroll]] for (int d = 0; d < SLAB; d++) {
            slabs[me * SLAB + d] = sums[min(start + d, DEPTH - 1)] * fade;
        }
        barrier();
        for (int d = member; is_real && d < min(SLAB, DEPTH - start); d += TEAM) {
            float sum = 0.0;
            for (int other = 0; other < TEAM; other++) sum += slabs[(me - member + other) * SLAB + d];
            result_store(result_at + start + d, whole == 0.0 ? 0.0 : sum / whole);
        }
        barrier();
    }
}

void main() {
    int i = THREAD_INDEX;
    if (TEAM == 1 && i >= count) return;
    ivec4 at = locate(min(i, count - 1) / parts, 0, RANK);
    float q[DEPTH], top = -3.0e38, total = 0.0;  // Finite: no keys must merge as zero.
    [[unroll]] for (int d = 0; d < DEPTH; d++) q[d] = query_float(at.x + d) * scale, sums[d] = 0.0;
    int last = i < count ? min(position_int(at.z), keys - 1) : -1, step = parts, stride = key_stride;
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
    if (TEAM > 1) {
        store_as_team(at.w, i < count, top, total);
        return;
    }
    int start = i * (DEPTH + 2);
    [[unroll]] for (int d = 0; d < DEPTH; d++) partial_store(start + d, sums[d]);
    partial_store(start + DEPTH, total);
    partial_store(start + DEPTH + 1, top);
}
