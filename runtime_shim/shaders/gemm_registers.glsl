// The baseline matrix product: a thread holds TILE rows by four columns, loaded as vectors.
// With few rows, a TEAM of threads shares each sum, so that a wide GPU has enough to do.
#include "gemm_operands.glsl"

layout(local_size_x = 64) in;
layout(constant_id = 17) const bool ALIGNED = false;  // Every step of a starts on a vec4.
layout(constant_id = 18) const int TEAM = 1;
#include "team.glsl"

layout(binding = 2, std430) readonly buffer a_vector_buffer { vec4 a_vectors[]; };
layout(binding = 3, std430) readonly buffer b_vector_buffer { uvec4 b_vectors[]; };

#define Columns vec4
#define Words uvec4
#define Cursor int
const int WIDTH = 4;
int quad;  // Which four columns of the panel.

Cursor a_cursor(int offset) { return a_base() + offset; }
Cursor b_cursor(int word) { return word; }
Words b_columns(Cursor at, int ahead) { return b_vectors[(at >> 2) + (ahead >> 2) + quad]; }
Columns a_columns(Cursor at, int ahead) { return a_vectors[((at + ahead) >> 2) + quad]; }

float a_value(Cursor at, int ahead) {
    if (ALIGNED) return a_vectors[(at >> 2) + (ahead >> 2)][ahead & 3];
    return uintBitsToFloat(a_words[at + ahead]);
}

Columns scale_columns(int at) {
    at += quad * WIDTH;
    return Columns(scales_float(at), scales_float(at + 1), scales_float(at + 2), scales_float(at + 3));
}

#include "gemm_tile.glsl"

void main() {
    int thread = THREAD_INDEX, slice = thread % TEAM, wanted = thread / TEAM / 4;
    if (TEAM == 1 && wanted >= units) return;
    int unit = min(wanted, units - 1), panel = unit % panels, tile = unit / panels % tiles;
    quad = thread / TEAM % 4;
    ivec4 batch = locate(unit / panels / tiles, 0, BATCH_RANK);
    sum_tile(batch, tile, panel, slice, TEAM);
    [[unroll]] for (int r = 0; r < TILE; r++) {
        [[unroll]] for (int c = 0; c < WIDTH; c++) sums[r][c] = team_fold(sums[r][c], false);
    }
    if (slice == 0 && wanted < units) store_tile(batch, panel * PANEL + quad * WIDTH, 1);
}
