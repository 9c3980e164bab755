#version 450
// Arithmetic with no loads, which measures the most that a device can compute. A thread does
// CHAINS * UNROLL multiply-adds in each round, in chains that do not wait for each other.
#define ARGUMENTS int count; int rounds; float factor; float shift;
#include "common.glsl"

layout(local_size_x = 64) in;
layout(constant_id = 8) const int CHAINS = 8;
layout(constant_id = 9) const int UNROLL = 8;

OUTPUT(0, result)
STATUS(1)

void main() {
    int i = THREAD_INDEX;
    if (i >= count) return;
    float x[CHAINS], a = factor, b = shift, sum = 0.0;
    [[unroll]] for (int c = 0; c < CHAINS; c++) x[c] = float(i + c);
    for (int left = rounds; left > 0; left--) {
        [[unroll]] for (int u = 0; u < UNROLL; u++) {
            [[unroll]] for (int c = 0; c < CHAINS; c++) x[c] = fma(x[c], a, b);
        }
    }
    [[unroll]] for (int c = 0; c < CHAINS; c++) sum += x[c];
    result_store(i, sum);
}
