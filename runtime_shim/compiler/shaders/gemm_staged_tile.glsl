// The matrix product on a GPU's ordinary arithmetic units. Sums are always float32.
const int DEPTH = 16;
#include "gemm_staging.glsl"
#include "gemm_thread_tile.glsl"

void multiply_staged() {
    int row = own_first_row();
    if (first_row + row >= rows) return;
    [[unroll]] for (int four = 0; four < FOURS; four++) {
        Staged4 w[4];
        [[unroll]] for (int k = 0; k < 4; k++) w[k] = staged_b[(four * 4 + k) * QUADS + OWN_QUAD];
        [[unroll]] for (int r = 0; r < OWN_ROWS; r++) {
            Staged4 x = staged_a[(row + r) * FOURS + four];
#ifdef HALF_PRODUCTS
            sums[r] += vec4(x.x * w[0] + x.y * w[1]) + vec4(x.z * w[2] + x.w * w[3]);
#else
            [[unroll]] for (int k = 0; k < 4; k++) sums[r] = fma(vec4(x[k]), w[k], sums[r]);
#endif
        }
    }
}

void main() {
    Steps steps;
    if (!find_block(steps)) return;
    prepare_staging();
    clear_sums();
    sum_block(steps);
}
