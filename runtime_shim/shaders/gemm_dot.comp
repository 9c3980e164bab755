#version 450
// gemm_block.glsl on integer dot products, for int8 and int4 weights. Each step of each row of a is
// rounded to int8 with a scale of its own, so the answer is close and not exact.
#extension GL_EXT_integer_dot_product : require
#include "gemm_operands.glsl"
const int DEPTH = 32, FOURS = DEPTH / 4;
#include "gemm_block.glsl"
#include "gemm_thread_tile.glsl"

// A thread stages one row, and one word for each of four columns. A word holds four values of k.
shared ivec4 staged_a[TILE * FOURS / 4];  // [row][k / 16]
shared ivec4 staged_b[FOURS * ACROSS];    // [k / 4][column / 4]
shared float a_scales[TILE];
shared vec4 b_scales[ACROSS];
uvec4 loaded_a[FOURS], loaded_b;
vec4 loaded_scales;
int row_in_a, columns_in_b, columns_in_scales;
#define B_K (LOCAL_INDEX / ACROSS * 4)

void load_step(ivec3 at, int length) {
    [[unroll]] for (int i = 0; i < FOURS; i++) loaded_a[i] = load_four(row_in_a + at.y, 4 * i, length);
    loaded_b = load_b(columns_in_b + at.z, (min(B_K, length - 1) >> word_shift(b_encoding)) * PANEL);
    loaded_scales = load_scales(columns_in_scales, at.x / GROUP * own_scale_stride);
}

// Four codes as bytes. An int4 code goes in the top of its byte, and so is 16 times too large.
uvec4 as_bytes(uvec4 words) {
    if (b_encoding != PACKED_I4) return words;
    words = words >> (B_K & 4) * 4 & 0xffffu;
    words = (words | words << 8) & 0x00ff00ffu;
    return ((words | words << 4) & 0x0f0f0f0fu) << 4 ^ 0x80808080u;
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
    [[unroll]] for (int i = 0; i < FOURS; i++) {
        ivec4 bytes = ivec4(roundEven(x[i] * factor)) & 255;
        int word = bytes.x | bytes.y << 8 | bytes.z << 16 | bytes.w << 24;
        staged_a[LOCAL_INDEX * FOURS / 4 + i / 4][i % 4] = word;
    }
    a_scales[LOCAL_INDEX] = uintBitsToFloat(largest) * (1.0 / 127.0);
    staged_b[LOCAL_INDEX] = ivec4(as_bytes(loaded_b));
    if (B_K == 0) b_scales[OWN_QUAD] = loaded_scales * (b_encoding == PACKED_I4 ? 0.0625 : 1.0);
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
        sums[r] = fma(vec4(total), scale * a_scales[row + r], sums[r]);
    }
}

void main() {
    Steps steps;
    if (!find_block(steps)) return;
    row_in_a = block_row_in_a(LOCAL_INDEX);
    columns_in_scales = column_to_read(OWN_QUAD * 4);
    columns_in_b = column_in_b(columns_in_scales);
    clear_sums();
    sum_block(steps);
}
