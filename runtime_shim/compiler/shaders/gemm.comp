#version 450
// The baseline matrix product: a thread holds TILE rows by four columns, and makes whole sums.
#include "gemm_operands.glsl"
#include "gemm_loads.glsl"

layout(local_size_x = 64) in;

#define Cursor int
int in_panel;  // The first of the thread's columns.

Cursor a_cursor(int offset) { return offset; }
Columns a_columns(Cursor at, int ahead) { return unpack_a(load_a(at + ahead + in_panel, 0)); }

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
    FOR_SIBLING(sum_tile(batch, tile, panel, in_panel));
    store_tile(batch, panel * PANEL + in_panel, 1);
}
