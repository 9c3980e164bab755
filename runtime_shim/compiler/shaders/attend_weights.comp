#version 450
// For CPU drivers: turns rows of products with the keys into weights, in place. A thread takes a row.
#define ARGUMENTS int count; int keys; int key_start; int bias_stride; float scale; float cap; \
    float unseen;
#include "common.glsl"
#include "math.glsl"

layout(local_size_x = 64) in;

OUTPUT(0, result)
INPUT(1, bias)
INPUT(2, first)
INPUT(3, last)
INPUT(4, sink)
STATUS(5)
#include "attention_rows.glsl"

#define SCORE score_of(result_float(at + k), k, range, own.x)

void main() {
    int row = THREAD_INDEX;
    if (row >= count) return;
    int at = tensors_at(row).x, size = keys;
    ivec4 own = modifiers_at(row);
    ivec2 range = range_at(own);
    float top = LOWEST, total = 0.0;
    for (int k = 0; k < size; k++) {
        float score = SCORE, highest = max(top, score);
        total = total * weight_of(top, highest) + weight_of(score, highest), top = highest;
    }
    float factor = row_normaliser(top, total, own.w);
    for (int k = 0; k < size; k++) result_store(at + k, weight_of(SCORE, top) * factor);
}
