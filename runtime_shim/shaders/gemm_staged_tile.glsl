// gemm_block.glsl with eight rows by four columns to a thread. Products are in the staged type,
// two at a time, and sums are always float32.
#include "gemm_block.glsl"

vec4 sums[8];
#define MY_ROW (int(gl_LocalInvocationID.x) / 16 * 8)
#define MY_COLUMN (int(gl_LocalInvocationID.x) % 16 * 4)

Staged4 staged_columns(int k) {
    int at = k * BLOCK_COLUMNS + MY_COLUMN;
    return Staged4(staged_b[at], staged_b[at + 1], staged_b[at + 2], staged_b[at + 3]);
}

void multiply_staged() {
    [[unroll]] for (int k = 0; k < STEP; k += 2) {
        Staged4 even = staged_columns(k), odd = staged_columns(k + 1);
        [[unroll]] for (int r = 0; r < 8; r++) {
            int at = (MY_ROW + r) * DEPTH + k;
            sums[r] += vec4(staged_a[at] * even + staged_a[at + 1] * odd);
        }
    }
}

void store_block() {
    [[unroll]] for (int r = 0; r < 8; r++) {
        vec4 row = sums[r];
        for (int c = 0; c < 4; c++, row = row.yzwx) store_sum(MY_ROW + r, MY_COLUMN + c, row.x);
    }
}

void main() {
    [[unroll]] for (int r = 0; r < 8; r++) sums[r] = vec4(0.0);
    sum_block();
}
