#version 450
// Quantised weights by activations that are rounded to int8, on integer dot products. A thread holds
// TILE rows by four columns in registers, and a step is one group of rounded.glsl.
#extension GL_EXT_integer_dot_product : require
#include "gemm_operands.glsl"
#include "gemm_loads.glsl"
#include "rounded.glsl"

layout(local_size_x = 64) in;
// Whether the device multiplies unsigned by signed bytes. Otherwise both are signed.
layout(constant_id = 19) const bool MIXED = false;

vec4 sums[TILE];
ivec4 totals[TILE];
int records[TILE / 4];
#include "gemm_store.glsl"

// Codes that the device's form would misread are moved by 128, and their zero with them.
bool is_moved() { return MIXED ? b_encoding == PACKED_I8 : own_bits == 8; }

// Codes `k + ahead` and the next seven of each column, in the order of the rounded activations.
void load_codes(Place place, int k, int ahead, out uvec4 first, out uvec4 second) {
    int word = place.b + (k >> word_shift(b_encoding)) * PANEL;
    Packed packed = load_packed(place, k, word, ahead);
    if (b_encoding == PACKED_I8) {
        first = packed.low, second = load_packed(place, k, word, ahead + 4).low;
    } else {
        first = code_bytes(packed, ahead), second = code_bytes(packed, ahead + 1);
    }
    if (is_moved()) first ^= 0x80808080u, second ^= 0x80808080u;
}

void multiply(inout ivec4 total, uvec4 codes, uint x) {
    [[unroll]] for (int c = 0; c < 4; c++) {
        if (MIXED) total[c] = dotPacked4x8AccSatEXT(codes[c], int(x), total[c]);
        else total[c] += dotPacked4x8EXT(int(codes[c]), int(x));
    }
}

void add_group(Place place, int k) {
    [[unroll]] for (int r = 0; r < TILE; r++) totals[r] = ivec4(0);
    [[unroll]] for (int ahead = 0; ahead < ROUNDED_GROUP; ahead += 8) {
        uvec4 first, second;
        load_codes(place, k, ahead, first, second);
        [[unroll]] for (int r = 0; r < TILE; r += 2) {
            uvec4 x = a_vectors[records[r / 4] + ahead / 4 + r % 4 / 2];
            multiply(totals[r], first, x.x), multiply(totals[r], second, x.y);
            multiply(totals[r + 1], first, x.z), multiply(totals[r + 1], second, x.w);
        }
    }
    Scaling scaling = scaling_in(load_header(place, k), k);
    vec4 zero = BITS > 0 ? scaling.zero * ZERO_STEP : vec4(b_encoding == PACKED_I4 ? 8.0 : 0.0);
    if (is_moved()) zero += MIXED ? 128.0 : -128.0;
    [[unroll]] for (int four = 0; four < TILE / 4; four++) {
        vec4 scales = uintBitsToFloat(a_vectors[records[four] + SCALES_AT]);
        vec4 row_sums = uintBitsToFloat(a_vectors[records[four] + SUMS_AT]);
        [[unroll]] for (int r = 0; r < 4; r++) {
            vec4 products = vec4(totals[4 * four + r]) * scales[r];
            if (MIXED || b_encoding != PACKED_I8) products = fma(zero, vec4(-row_sums[r]), products);
            sums[4 * four + r] = fma(products, scaling.scale, sums[4 * four + r]);
        }
        records[four] += ROUNDED_VECTORS;
    }
}

void add_groups(ivec4 batch, Steps steps, int column) {
    Place place = Place(panel_start(batch, column / PANEL) + column % PANEL, first_scale_of(column));
    [[dont_unroll]] for (int i = steps.first; i < steps.last; i++) add_group(place, i * ROUNDED_GROUP);
}

void main() {
    int unit = THREAD_INDEX >> 2;
    if (unit >= units) return;
    int first_column = choose_sibling(unit % panels) * PANEL + (THREAD_INDEX & 3) * 4;
    int first_row = unit / panels % tiles * TILE, batch_index = unit / panels / tiles;
    ivec4 batch = locate(batch_index, 0, BATCH_RANK);
    Steps steps = steps_of(batch_index);
    [[unroll]] for (int r = 0; r < TILE; r++) sums[r] = vec4(0.0);
    [[unroll]] for (int four = 0; four < TILE / 4; four++) {
        int row = min(first_row + 4 * four, rows - 1);
        records[four] = (a_base() >> 2) + rounded_record(row, steps.first, run);
    }
    FOR_SIBLING(add_groups(batch, steps, first_column));
    take_siblings_arguments(); // Again, so that they take no registers during the loop.
    store_rows(batch, first_row, first_column);
}
