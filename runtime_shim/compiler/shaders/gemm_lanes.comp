#version 450
// The matrix product for CPU drivers: a workgroup holds TILE rows by one panel, two columns a lane.
#extension GL_EXT_buffer_reference : require
#extension GL_EXT_shader_explicit_arithmetic_types_int64 : require
#extension GL_KHR_shader_subgroup_basic : require
#include "gemm_operands.glsl"
#include "lanes.glsl"

#define Columns vec2
#define Words uvec2
const int WIDTH = 2;
Cursor a_address, b_address, scales_address;

Cursor a_cursor(int offset) { return cursor_at(a_address, offset); }
float a_value(Cursor at, int ahead, bool is_whole) { return uintBitsToFloat(word_at(at, ahead)); }
Words lane_words(Cursor at, int ahead) { return Words(lane_word(at, ahead), lane_word(at, ahead + 8)); }
Columns a_columns(Cursor at, int ahead) { return uintBitsToFloat(lane_words(cursor_at(at, ahead), 0)); }
Words load_b(int at, int ahead) { return lane_words(cursor_at(b_address, at), ahead); }
Words load_scales(int at) { return lane_words(cursor_at(scales_address, at), 0); }

#include "blocks.glsl"
#include "gemm_tile.glsl"

// The thread's columns are `column`, `column + spacing`, and so on.
void store_tile(ivec4 batch, int column, int spacing) {
    [[unroll]] for (int c = 0; c < WIDTH; c++, column += spacing) {
        if (column >= own_columns) continue;
        // Past the last row, row_at repeats it, so those sums read and store what it does.
        if (adds_residual != 0) {
            [[unroll]] for (int r = 0; r < TILE; r++) sums[r][c] += residual_float(row_at[r].x + column);
        }
        float shift = own_bias(batch, column);
        [[unroll]] for (int r = 0; r < TILE; r++) {
            store_result(row_at[r].x + column, column, sums[r][c] + shift);
        }
    }
}

void main() {
    int unit = group_index();
    if (unit >= units) return;
    // Tiles change fastest, so that a panel stays in the cache.
    int tile = unit % tiles, panel = choose_sibling(unit / tiles % panels);
    a_address = cursor_at(address_of(1), a_base());
    b_address = address_of(OWN(2, 8, 12));
    int scales = OWN(5, 10, 14);
    scales_address = cursor_at(address_of(scales), operands[scales].x);
    ivec4 batch = locate(unit / tiles / panels, 0, BATCH_RANK);
    FOR_BITS(sum_tile(batch, Steps(first_step, last_step, taps), tile, panel, 0));
    store_tile(batch, panel * PANEL + int(gl_SubgroupInvocationID), 8);
}
