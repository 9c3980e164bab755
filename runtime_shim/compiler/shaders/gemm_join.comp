#version 450
// Adds up the parts of sums that several workgroups shared, and finishes the product. A thread
// makes one result. `a` holds the parts: there are `run` of them, `pitch` apart.
#include "gemm_operands.glsl"

layout(local_size_x = 64) in;

void main() {
    int i = THREAD_INDEX, n = i % columns, row = i / columns;
    if (i >= units) return;
    ivec4 batch = locate(row / rows, 0, BATCH_RANK);
    ivec2 at = row_start(batch, row % rows);
    float sum = 0.0;
    for (int part = 0; part < run; part++) sum += a_float(at.y + part * pitch + n);
    store_sum(batch, at.x, n, sum);
}
