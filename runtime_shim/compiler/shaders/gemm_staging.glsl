// Stages the steps of gemm_block.glsl as floats. Narrow weights are unpacked and scaled here, once
// for all the block's rows. The including shader defines Staged4, four values in shared memory.
#include "gemm_block.glsl"

const int FOURS = DEPTH / 4, QUADS = BLOCK_COLUMNS / 4;
shared Staged4 staged_a[TILE * FOURS];   // [row][k / 4]
shared Staged4 staged_b[DEPTH * QUADS];  // [k][column / 4]

// A thread stages four values of k in each of A_LOADS rows, and B_LOADS values in four columns.
const int A_LOADS = TILE * FOURS / THREADS, B_LOADS = DEPTH * QUADS / THREADS;
uvec4 loaded_a[A_LOADS], loaded_header;
Packed loaded_b[B_LOADS];
int rows_in_a[A_LOADS], loaded_k;
Place place;
#define A_K (LOCAL_INDEX % FOURS * 4)
#define B_K (LOCAL_INDEX / QUADS * B_LOADS)

void prepare_staging() {
    [[unroll]] for (int i = 0; i < A_LOADS; i++) {
        rows_in_a[i] = block_row_in_a((LOCAL_INDEX + i * THREADS) / FOURS);
    }
    place = place_of(LOCAL_INDEX % QUADS * 4);
}

void load_step(ivec3 at, int length) {
    [[unroll]] for (int i = 0; i < A_LOADS; i++) {
        loaded_a[i] = load_four(rows_in_a[i] + at.y, A_K, length);
    }
    int shift = word_shift(b_encoding);
    [[unroll]] for (int i = 0; i < B_LOADS; i++) {
        int word = (B_K >> shift) + (i >> shift);
        if (TAIL || STEP < DEPTH) word = min(word, (length - 1) >> shift);
        if (i >> shift << shift == i) {
            loaded_b[i] = load_packed(place, at.x + (word << shift), place.b + at.z + word * PANEL, 0);
        }
    }
    loaded_header = load_header(place, at.x);
    loaded_k = at.x;
}

void stage_step(int length) {
    [[unroll]] for (int i = 0; i < A_LOADS; i++) {
        staged_a[LOCAL_INDEX + i * THREADS] = Staged4(unpack_four(loaded_a[i], A_K, length));
    }
    int shift = word_shift(b_encoding);
    Scaling scaling = scaling_in(loaded_header, loaded_k);
    int phase = phase_of(loaded_k, STEP) + (B_K & -8);
    [[unroll]] for (int i = 0; i < B_LOADS; i++) {
        vec4 weights = weight_in(from_phase(loaded_b[i >> shift << shift], phase), (B_K & 7) + i, scaling);
        if ((TAIL || STEP < DEPTH) && B_K + i >= length) weights = vec4(0.0);
        staged_b[(B_K + i) * QUADS + LOCAL_INDEX % QUADS] = Staged4(weights);
    }
}
