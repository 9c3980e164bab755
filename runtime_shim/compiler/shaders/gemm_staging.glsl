// Stages the steps of gemm_block.glsl as floats. Narrow weights are unpacked and scaled here, once
// for all the block's rows. The including shader defines Staged4, four values in shared memory, and
// PADDING, the vectors that follow each of their rows against bank conflicts.
#include "gemm_block.glsl"
#include "rounded.glsl"

const int FOURS = DEPTH / 4, QUADS = BLOCK_COLUMNS / 4;
const int A_PITCH = FOURS + PADDING, B_PITCH = QUADS + PADDING;
shared Staged4 staged_a[TILE * A_PITCH];   // [row][k / 4]
shared Staged4 staged_b[DEPTH * B_PITCH];  // [k][column / 4]

// If `a` is rounded to int8, a step is one group. Both operands are then staged as bare codes, which
// float16 holds exactly whatever their scales are, and the scales are staged beside them.
#ifdef TAKES_ROUNDED
#define ROUNDED (a_encoding == I32)
shared float row_scales[TILE], column_scales[BLOCK_COLUMNS];
uint loaded_scale;
#endif

// A thread stages four values of k in each of A_LOADS rows, and B_LOADS values in four columns.
const int A_LOADS = TILE * FOURS / THREADS, B_LOADS = DEPTH * QUADS / THREADS;
uvec4 loaded_a[A_LOADS], loaded_header;
Packed loaded_b[B_LOADS];
int rows_in_a[A_LOADS], loaded_k;
Place place;
#define A_K (LOCAL_INDEX % FOURS * 4)
#define B_K (LOCAL_INDEX / QUADS * B_LOADS)

// In the first record of one of the block's rows: the first word of what starts at `vector` there,
// and has `words` for each row.
int rounded_word(int row, int vector, int words) {
    int own = min(first_row + row, rows - 1);
    return a_base() + 4 * (rounded_record(own, 0, run) + vector) + (own & 3) * words;
}

void prepare_staging() {
    [[unroll]] for (int i = 0; i < A_LOADS; i++) {
        int row = (LOCAL_INDEX + i * THREADS) / FOURS;
        rows_in_a[i] = block_row_in_a(row);
#ifdef TAKES_ROUNDED
        if (ROUNDED) rows_in_a[i] = rounded_word(row, A_K / 8 * 2, 2) + A_K / 4 % 2;
#endif
    }
    place = place_of(LOCAL_INDEX % QUADS * 4);
}

void load_step(ivec3 at, int length) {
#ifdef TAKES_ROUNDED
    int record = at.x / ROUNDED_GROUP * (4 * ROUNDED_VECTORS);
    if (ROUNDED) loaded_scale = a_words[rounded_word(LOCAL_INDEX, SCALES_AT, 1) + record];
#endif
    [[unroll]] for (int i = 0; i < A_LOADS; i++) {
#ifdef TAKES_ROUNDED
        if (ROUNDED) loaded_a[i].x = a_words[rows_in_a[i] + record];
        else
#endif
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
        vec4 four = unpack_four(loaded_a[i], A_K, length);
#ifdef TAKES_ROUNDED
        if (ROUNDED) four = vec4(ivec4(loaded_a[i].xxxx << uvec4(24, 16, 8, 0)) >> 24);
#endif
        staged_a[(LOCAL_INDEX + i * THREADS) / FOURS * A_PITCH + A_K / 4] = Staged4(four);
    }
    int shift = word_shift(b_encoding);
    Scaling scaling = scaling_in(loaded_header, loaded_k);
#ifdef TAKES_ROUNDED
    if (ROUNDED) {
        if (LOCAL_INDEX < TILE) row_scales[LOCAL_INDEX] = uintBitsToFloat(loaded_scale);
        if (LOCAL_INDEX < QUADS) {
            [[unroll]] for (int c = 0; c < 4; c++) column_scales[4 * LOCAL_INDEX + c] = scaling.scale[c];
        }
        scaling.scale = vec4(1.0);
    }
#endif
    int phase = phase_of(loaded_k, STEP) + (B_K & -8);
    [[unroll]] for (int i = 0; i < B_LOADS; i++) {
        vec4 weights = weight_in(from_phase(loaded_b[i >> shift << shift], phase), (B_K & 7) + i, scaling);
        if ((TAIL || STEP < DEPTH) && B_K + i >= length) weights = vec4(0.0);
        staged_b[(B_K + i) * B_PITCH + LOCAL_INDEX % QUADS] = Staged4(weights);
    }
}
