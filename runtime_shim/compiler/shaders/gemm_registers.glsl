// The matrix product without shared memory: a thread holds TILE rows by four columns.
#include "gemm_operands.glsl"
#include "gemm_loads.glsl"

layout(local_size_x = 64) in;

#define Cursor int
int in_panel;  // The first of the thread's columns.

Cursor a_cursor(int offset) { return offset; }
Columns a_columns(Cursor at, int ahead) { return unpack_a(load_a(at + ahead + in_panel, 0)); }

// In a whole step, values are loaded four at a time.
float a_value(Cursor at, int ahead, bool is_whole) {
    return ALIGNED && !TAIL && is_whole ? unpack_a(load_a(at, ahead & ~3))[ahead & 3] : a_float(at + ahead);
}

#ifdef HALF_PRODUCTS
// One row's sums for a step of eight. A word of `b` has two values of k, as a word of `a` does.
vec4 half_products(Cursor at, uvec4 weights[4]) {
    uvec4 x = uvec4(load_a(at, 0).xy, load_a(at, 4).xy);
    vec4 sum;
    [[unroll]] for (int c = 0; c < 4; c++) {
        f16vec2 pair = unpackFloat2x16(x[0]) * unpackFloat2x16(weights[0][c]);
        [[unroll]] for (int i = 1; i < 4; i++) {
            pair = fma(unpackFloat2x16(x[i]), unpackFloat2x16(weights[i][c]), pair);
        }
        sum[c] = float(pair.x + pair.y);
    }
    return sum;
}
#endif

#include "gemm_tile.glsl"
#include "gemm_store.glsl"

#ifdef HALF_PRODUCTS
// A product may overflow float16 though its sum does not. Such a tile is made again in float32, a
// value at a time, which takes few registers.
void redo_overflows(ivec4 batch, Steps steps, int panel) {
    uvec4 sizes = uvec4(0u);
    [[unroll]] for (int r = 0; r < TILE; r++) sizes = max(sizes, floatBitsToUint(sums[r]) << 1);
    if (all(lessThan(sizes, uvec4(0xff000000u)))) return;
    Place place = Place(panel_start(batch, panel) + in_panel, 0);
    [[unroll]] for (int r = 0; r < TILE; r++) sums[r] = vec4(0.0);
    [[dont_unroll]] for (int k = steps.first * STEP; k < steps.last * STEP; k++) {
        accumulate(ivec3(k, k, place.b + (k >> 1) * PANEL), place, 1, k);
    }
}
#endif

void main() {
    int unit = THREAD_INDEX / 4;
    if (unit >= units) return;
    int panel = choose_sibling(unit % panels), tile = unit / panels % tiles;
    in_panel = THREAD_INDEX % 4 * WIDTH;
    ivec4 batch = locate(unit / panels / tiles, 0, BATCH_RANK);
    FOR_SIBLING(sum_tile(batch, steps_of(unit / panels / tiles), tile, panel, in_panel));
#ifdef HALF_PRODUCTS
    if (!TAIL && TAP_RANK == 0) {
        FOR_SIBLING(redo_overflows(batch, steps_of(unit / panels / tiles), panel));
    }
#endif
    store_rows(batch, tile * TILE, panel * PANEL + in_panel);
}
