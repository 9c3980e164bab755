// The matrix product on a GPU's ordinary arithmetic units.
#define Staged4 vec4
const int DEPTH = 16, PADDING = 0;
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
            [[unroll]] for (int k = 0; k < 4; k++) sums[r] = fma(vec4(x[k]), w[k], sums[r]);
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
