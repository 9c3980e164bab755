#version 450
// Joins the parts that attention.glsl describes. A thread makes four elements of a row's result.
//
// The axes' strides are those of (result, partial, sink).
#define ARGUMENTS int count; int parts; int depth; float unseen;
#include "common.glsl"
#include "math.glsl"
#include "softmax.glsl"

layout(local_size_x = 64) in;
layout(constant_id = 8) const int RANK = 1;

OUTPUT(0, result)
INPUT(1, partial)
INPUT(2, sink)
STATUS(3)

void main() {
    int i = THREAD_INDEX;
    if (i >= count) return;
    int width = depth, quads = (width + 3) / 4, row = i / quads;
    ivec4 at = locate(row, 0, RANK), columns = 4 * (i - row * quads) + ivec4(0, 1, 2, 3);
    float top = LOWEST, total = 0.0;
    vec4 sums = vec4(0.0);
    for (int part = 0; part < parts; part++) {
        int start = at.y + part * (width + 2);
        float own_total = partial_float(start + width), own_top = partial_float(start + width + 1);
        if (floatBitsToUint(own_total) == 0u) continue;
        float highest = max(top, own_top);
        float fade = weight_of(top, highest), weight = weight_of(own_top, highest);
        [[unroll]] for (int d = 0; d < 4; d++) {
            sums[d] = sums[d] * fade + weight * partial_float(start + min(columns[d], width - 1));
        }
        total = total * fade + weight * own_total, top = highest;
    }
    float factor = normaliser(top, total, sink_encoding != ABSENT, sink_float(at.z), unseen);
    [[unroll]] for (int d = 0; d < 4; d++) {
        if (columns[d] < width) result_store(at.x + columns[d], sums[d] * factor);
    }
}
