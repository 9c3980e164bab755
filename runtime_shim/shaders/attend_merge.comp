#version 450
// Joins the parts that attend left for each query. A thread makes one element of the result.
#define ARGUMENTS int count; int parts; int depth;
#include "common.glsl"
#include "math.glsl"

layout(local_size_x = 64) in;
layout(constant_id = 8) const int RANK = 1;

OUTPUT(0, result)
INPUT(1, partial)
STATUS(2)

void main() {
    int i = THREAD_INDEX;
    if (i >= count) return;
    int width = depth, row = i / width, d = i - row * width;
    int first = row * parts * (width + 2), end = first + parts * (width + 2);
    float top = -3.0e38, sum = 0.0, total = 0.0;
    for (int at = first; at < end; at += width + 2) top = max(top, partial_float(at + width + 1));
    for (int at = first; at < end; at += width + 2) {
        float weight = exp_of(partial_float(at + width + 1) - top);
        sum += weight * partial_float(at + d);
        total += weight * partial_float(at + width);
    }
    result_store(locate(row, 0, RANK).x + d, total == 0.0 ? 0.0 : sum / total);
}
