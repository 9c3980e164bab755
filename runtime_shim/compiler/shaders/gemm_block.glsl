// A workgroup makes a block of TILE rows by PANELS panels, DEPTH values of k at a time. Its threads
// load each step into registers while they multiply the last one, and then stage it in shared
// memory.
//
// The including shader defines DEPTH, and then the four functions that are declared below.
#include "gemm_loads.glsl"

layout(constant_id = 19) const int THREADS = 64;
layout(local_size_x_id = 19) in;
layout(constant_id = 20) const int PANELS = 4;
const int BLOCK_COLUMNS = PANELS * PANEL;

shared int result_rows[TILE];
ivec4 batch;
int first_row, first_column;

// `at` is (k, offset in a, word in a panel) of the first of `length` values. The rest are zeros.
void load_step(ivec3 at, int length);
void stage_step(int length);
void multiply_staged();
void store_block();

int block_row_in_a(int row) { return row_start(batch, first_row + row).y; }

// Columns past the end stand for those of the last panel. Their sums are never stored.
int column_to_read(int column) {
    return min(first_column + column, ((own_columns - 1) & -PANEL) + column % PANEL);
}

Place place_of(int column) {
    int n = column_to_read(column);
    return Place(panel_start(batch, n / PANEL) + n % PANEL, first_scale_of(n));
}

// Values k to k + 3 of the step that starts at `at`. Nothing past `length` is read.
uvec4 load_four(int at, int k, int length) {
    bool whole = !TAIL && STEP == DEPTH;
    if (ALIGNED) return load_a(at + (whole || k < length ? k : 0), 0);
    ivec4 own = at + min(k + ivec4(0, 1, 2, 3), length - 1);
    return floatBitsToUint(vec4(a_float(own.x), a_float(own.y), a_float(own.z), a_float(own.w)));
}

vec4 unpack_four(uvec4 loaded, int k, int length) {
    vec4 x = ALIGNED ? unpack_a(loaded) : uintBitsToFloat(loaded);
    if (!TAIL && STEP == DEPTH) return x;
    return mix(vec4(0.0), x, lessThan(k + ivec4(0, 1, 2, 3), ivec4(length)));
}

void store_in_block(int row, int column, float sum) {
    if (first_row + row < rows) store_sum(batch, result_rows[row], first_column + column, sum);
}

// Returns false in the spare workgroups that a grid of several axes may have.
bool find_block(out Steps steps) {
    int unit = group_index(), blocks = (panels + PANELS - 1) / PANELS;
    if (unit >= units) return false;
    first_column = choose_sibling(unit % blocks * PANELS) * PANEL;
    first_row = unit / blocks % tiles * TILE;
    batch = locate(unit / blocks / tiles, 0, BATCH_RANK);
    steps = steps_of(unit / blocks / tiles);
    for (int row = LOCAL_INDEX; row < TILE; row += THREADS) {
        result_rows[row] = row_start(batch, first_row + row).x;
    }
    return true;
}

// Each tap's tail follows the whole steps, as one short step.
void sum_block(Steps steps) {
    int end = steps.last + (TAIL && tail_start < run ? steps.tails : 0);
    ivec3 tail = ivec3(tail_start, tail_start, (tail_start >> word_shift(b_encoding)) * PANEL);
    for (int i = steps.first; i <= end; i++) {
        bool whole = !TAIL || i < steps.last;
        int length = whole ? STEP : run - tail_start;
        if (i < end) {
            load_step(whole ? locate(i, TAP_AXES, TAP_RANK + 1).xyz
                            : locate(i - steps.last, TAP_AXES, TAP_RANK).xyz + tail, length);
        }
        if (i > steps.first) multiply_staged();
        barrier();
        if (i == end) break;
        stage_step(length);
        barrier();
    }
    store_block();
}
