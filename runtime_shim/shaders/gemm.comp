#version 450
// The baseline matrix product: a thread holds TILE rows by four columns, and makes whole sums.
#include "gemm_operands.glsl"
#include "gemm_loads.glsl"

layout(local_size_x = 64) in;

#define Columns vec4
#define Words uvec4
#define Cursor int
const int WIDTH = 4;
int in_panel;  // The first of the thread's columns.

Cursor a_cursor(int offset) { return offset; }
Cursor b_cursor(int word) { return word + in_panel; }
Columns a_columns(Cursor at, int ahead) { return unpack_a(load_a(at + ahead + in_panel, 0)); }
Words b_columns(Cursor at, int ahead) { return load_b(at, ahead); }
Columns scale_columns(int at) { return load_scales(in_panel, at); }

float a_value(Cursor at, int ahead) {
    return ALIGNED && !TAIL ? unpack_a(load_a(at, ahead & ~3))[ahead & 3] : a_float(at + ahead);
}

#include "gemm_tile.glsl"

void main() {
    int unit = THREAD_INDEX / 4;
    if (unit >= units) return;
    int panel = choose_sibling(unit % panels), tile = unit / panels % tiles;
    in_panel = THREAD_INDEX % 4 * WIDTH;
    ivec4 batch = locate(unit / panels / tiles, 0, BATCH_RANK);
    FOR_SIBLING(sum_tile(batch, tile, panel));
    store_tile(batch, panel * PANEL + in_panel, 1);
}
