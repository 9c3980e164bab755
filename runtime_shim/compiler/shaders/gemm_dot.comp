#version 450
// gemm_block.glsl on integer dot products, for quantised weights. Each step of each row of a is
// rounded to int8 with a scale of its own, so the answer is close and not exact.
#extension GL_EXT_integer_dot_product : require
#include "gemm_operands.glsl"
const int DEPTH = 32, FOURS = DEPTH / 4;
#include "gemm_block.glsl"
#include "gemm_thread_tile.glsl"

// A thread stages one row, and one word for each of four columns. A word holds four values of k.
shared ivec4 staged_a[TILE * FOURS / 4];  // [row][k / 16]
shared ivec4 staged_b[FOURS * ACROSS];    // [k / 4][column / 4]
shared float a_scales[TILE], a_sums[TILE];
shared vec4 b_scales[ACROSS], b_zeros[ACROSS];
uvec4 loaded_a[FOURS], loaded_header;
Packed loaded_b;
Place place;
int row_in_a, loaded_k;
#define B_K (LOCAL_INDEX / ACROSS * 4)

void load_step(ivec3 at, int length) {
    [[unroll]] for (int i = 0; i < FOURS; i++) loaded_a[i] = load_four(row_in_a + at.y, 4 * i, length);
    int k = min(B_K, length - 1), word = place.b + at.z + (k >> word_shift(b_encoding)) * PANEL;
    loaded_b = load_packed(place, at.x + (k & -8), word, 0);
    loaded_header = load_header(place, at.x);
    loaded_k = at.x;
}

// The products take signed bytes, so this is taken from each unsigned code.
#define MIDDLE (BITS > 0 ? 1 << own_bits - 1 : 8)

// The thread's four codes of each column.
uvec4 signed_bytes() {
    if (b_encoding != PACKED_I4) return loaded_b.low;
    Packed packed = from_phase(loaded_b, phase_of(loaded_k, STEP) + (B_K & -8));
    int at = (B_K & 4) * 4;
    uvec4 even = code_bytes(packed, 0) >> at, odd = code_bytes(packed, 1) >> at;
    uvec4 bytes = even & 255u | (odd & 255u | even & 0xff00u) << 8 | (odd & 0xff00u) << 16;
    return bytes + uint(128 - MIDDLE) * 0x01010101u ^ 0x80808080u;
}

void stage_step(int length) {
    vec4 x[FOURS];
    uvec4 sizes = uvec4(0u);  // As bits, so that NaN is the largest and reaches the sum.
    [[unroll]] for (int i = 0; i < FOURS; i++) {
        x[i] = unpack_four(loaded_a[i], 4 * i, length);
        sizes = max(sizes, floatBitsToUint(x[i]) & 0x7fffffffu);
    }
    uint largest = max(max(max(sizes.x, sizes.y), max(sizes.z, sizes.w)), floatBitsToUint(1e-30));
    float factor = 127.0 / uintBitsToFloat(largest);
    vec4 sum = vec4(0.0);
    [[unroll]] for (int i = 0; i < FOURS; i++) {
        vec4 codes = roundEven(x[i] * factor);
        sum += codes;
        ivec4 bytes = ivec4(codes) & 255;
        int word = bytes.x | bytes.y << 8 | bytes.z << 16 | bytes.w << 24;
        staged_a[LOCAL_INDEX * FOURS / 4 + i / 4][i % 4] = word;
    }
    a_scales[LOCAL_INDEX] = uintBitsToFloat(largest) * (1.0 / 127.0);
    if (BITS > 0) a_sums[LOCAL_INDEX] = sum.x + sum.y + sum.z + sum.w;
    staged_b[LOCAL_INDEX] = ivec4(signed_bytes());
    if (B_K != 0) return;
    Scaling scaling = scaling_in(loaded_header, loaded_k);
    b_scales[OWN_QUAD] = scaling.scale;
    if (BITS > 0) b_zeros[OWN_QUAD] = scaling.zero * ZERO_STEP - float(MIDDLE);
}

void multiply_staged() {
    int row = own_first_row();
    if (first_row + row >= rows) return;
    ivec4 w[FOURS];
    [[unroll]] for (int i = 0; i < FOURS; i++) w[i] = staged_b[i * ACROSS + OWN_QUAD];
    vec4 scale = b_scales[OWN_QUAD];
    [[unroll]] for (int r = 0; r < OWN_ROWS; r++) {
        ivec4 total = ivec4(0);
        [[unroll]] for (int i = 0; i < FOURS; i++) {
            int x = staged_a[(row + r) * FOURS / 4 + i / 4][i % 4];
            [[unroll]] for (int c = 0; c < 4; c++) total[c] += dotPacked4x8EXT(x, w[i][c]);
        }
        vec4 products = vec4(total);
        if (BITS > 0) products -= b_zeros[OWN_QUAD] * a_sums[row + r];
        sums[r] = fma(products, scale * a_scales[row + r], sums[r]);
    }
}

void main() {
    Steps steps;
    if (!find_block(steps)) return;
    row_in_a = block_row_in_a(LOCAL_INDEX);
    place = place_of(OWN_QUAD * 4);
    clear_sums();
    sum_block(steps);
}
