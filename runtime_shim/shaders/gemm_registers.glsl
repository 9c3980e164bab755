// The baseline matrix product: a thread holds TILE rows by four columns, loaded as vectors.
// With few rows, a TEAM of threads shares each sum, so that a wide GPU has enough to do.
#include "gemm_operands.glsl"

layout(local_size_x = 64) in;
layout(constant_id = 17) const bool ALIGNED = false;  // Every step of a starts on a vec4.
layout(constant_id = 18) const int TEAM = 1;
#include "team.glsl"

layout(binding = 2, std430) readonly buffer a_vector_buffer { vec4 a_vectors[]; };
layout(binding = 3, std430) readonly buffer b_vector_buffer { uvec4 b_vectors[]; };
layout(binding = 9, std430) readonly buffer b1_vector_buffer { uvec4 b1_vectors[]; };
layout(binding = 13, std430) readonly buffer b2_vector_buffer { uvec4 b2_vectors[]; };

#define Columns vec4
#define Words uvec4
#define Cursor int
const int WIDTH = 4;
int quad;  // Which four columns of the panel.

Cursor a_cursor(int offset) { return a_base() + offset; }
Cursor b_cursor(int word) { return word; }
Columns a_columns(Cursor at, int ahead) { return a_vectors[((at + ahead) >> 2) + quad]; }

Words b_columns(Cursor at, int ahead) {
    int i = (at >> 2) + (ahead >> 2) + quad;
    return OWN(b_vectors[i], b1_vectors[i], b2_vectors[i]);
}

float a_value(Cursor at, int ahead) {
    if (ALIGNED) return a_vectors[(at >> 2) + (ahead >> 2)][ahead & 3];
    return uintBitsToFloat(a_words[at + ahead]);
}

Columns scale_columns(int at) {
    at += quad * WIDTH;
    return Columns(own_scale(at), own_scale(at + 1), own_scale(at + 2), own_scale(at + 3));
}

#include "gemm_tile.glsl"

void main() {
    int thread = THREAD_INDEX, slice = thread % TEAM, wanted = thread / TEAM / 4;
    if (TEAM == 1 && wanted >= units) return;
    int unit = min(wanted, units - 1), panel = choose_sibling(unit % panels), tile = unit / panels % tiles;
    quad = thread / TEAM % 4;
    ivec4 batch = locate(unit / panels / tiles, 0, BATCH_RANK);
    // Each sibling has its own copy of the loop, so that no load in it has to choose a buffer.
    if (sibling == 0) {
        sibling = 0;
        sum_tile(batch, tile, panel, slice, TEAM);
    } else if (sibling == 1) {
        sibling = 1;
        sum_tile(batch, tile, panel, slice, TEAM);
    } else {
        sibling = 2;
        sum_tile(batch, tile, panel, slice, TEAM);
    }
    [[unroll]] for (int r = 0; r < TILE; r++) {
        [[unroll]] for (int c = 0; c < WIDTH; c++) sums[r][c] = team_fold(sums[r][c], false);
    }
    if (slice == 0 && wanted < units) store_tile(batch, panel * PANEL + quad * WIDTH, 1);
}
