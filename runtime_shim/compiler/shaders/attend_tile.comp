#version 450
// Attention of many rows: two tiled products around an online softmax.
//
// Threads form teams of WIDTH, and a team takes four rows. In a step, each thread scores four keys
// for them, and then adds all of the step's values to its HELD vectors of their sums. Queries and
// keys pass through shared memory a chunk of the head at a time, so no head is too large.
#include "attention.glsl"

layout(local_size_x = 128) in;
layout(constant_id = 15) const int WIDTH = 8;
layout(constant_id = 16) const int HELD = 2;

const int TEAMS = 128 / WIDTH, ROWS = 4 * TEAMS, STEP = 4 * WIDTH;
const int CHUNK = 8, PITCH = CHUNK + 1;  // In vectors, and padded against bank conflicts.
const int LOADERS = 128 / CHUNK;         // How many heads the workgroup loads a chunk of at once.

// A chunk of the queries and then of the keys. Later in a step, the weights by key and team.
shared vec4 stage[(ROWS + STEP) * PITCH];
shared vec4 by_thread[128];
shared ivec2 team_ranges[TEAMS];

// A vector across a team's rows is a vec4, and a matrix's column is a key or a row.
mat4 sums[HELD];
vec4 tops = vec4(LOWEST), totals = vec4(0.0);
int query_at[ROWS / LOADERS];
int me, team, member;

mat4 multiply_keys(int key_at, int start, int end, bool is_busy) {
    mat4 products = mat4(0.0);
    int loader = me / CHUNK, own = me % CHUNK;
    for (int chunk = 0; 4 * chunk < DEPTH; chunk += CHUNK) {
        barrier();
        [[unroll]] for (int i = 0; i < ROWS / LOADERS; i++) {
            stage[(loader + i * LOADERS) * PITCH + own] = query_quad(query_at[i], chunk + own);
        }
        [[unroll]] for (int i = 0; i < STEP / LOADERS; i++) {
            int slot = loader + i * LOADERS, at = key_at + min(start + slot, end - 1) * key_stride;
            stage[(ROWS + slot) * PITCH + own] = key_quad(at, chunk + own);
        }
        barrier();
        int quads = is_busy ? min(CHUNK, (DEPTH + 3) / 4 - chunk) : 0;
        for (int quad = 0; quad < quads; quad++) {
            mat4 queries;
            [[unroll]] for (int r = 0; r < 4; r++) queries[r] = stage[(4 * team + r) * PITCH + quad];
            queries = transpose(queries);
            [[unroll]] for (int k = 0; k < 4; k++) {
                vec4 key = stage[(ROWS + member + k * WIDTH) * PITCH + quad];
                [[unroll]] for (int d = 0; d < 4; d++) {
                    products[k] = fma(queries[d], vec4(key[d]), products[k]);
                }
            }
        }
    }
    return products;
}

void share_weights(mat4 scores) {
    by_thread[me] = max(max(scores[0], scores[1]), max(scores[2], scores[3]));
    barrier();
    vec4 highest = tops;
    [[unroll]] for (int m = 0; m < WIDTH; m++) highest = max(highest, by_thread[team * WIDTH + m]);
    vec4 fades = weight_of(tops, highest);
    tops = highest, totals *= fades;
    [[unroll]] for (int h = 0; h < HELD; h++) {
        [[unroll]] for (int r = 0; r < 4; r++) sums[h][r] *= fades[r];
    }
    [[unroll]] for (int k = 0; k < 4; k++) {
        vec4 weights = weight_of(scores[k], tops);
        stage[(member + k * WIDTH) * (TEAMS + 1) + team] = weights;
        totals += weights;
    }
    barrier();
}

void add_value(int value_at, int slot) {
    vec4 weights = stage[slot * (TEAMS + 1) + team];
    [[unroll]] for (int h = 0; h < HELD; h++) {
        vec4 value = value_quad(value_at + slot * value_stride, member + h * WIDTH);
        [[unroll]] for (int r = 0; r < 4; r++) sums[h][r] = fma(vec4(weights[r]), value, sums[h][r]);
    }
}

// Two at a time, so that one's load overlaps the other's arithmetic.
void add_values(int value_at, int count) {
    for (int slot = 0; slot + 1 < count; slot += 2) {
        add_value(value_at, slot);
        add_value(value_at, slot + 1);
    }
    if ((count & 1) == 1) add_value(value_at, count - 1);
}

// The tops were last read before the last barrier, so the totals can take their place.
void store_rows() {
    by_thread[me] = totals;
    barrier();
    vec4 total = vec4(0.0);
    [[unroll]] for (int m = 0; m < WIDTH; m++) total += by_thread[team * WIDTH + m];
    for (int r = 0; r < 4 && first_row + 4 * team + r <= last_row; r++) {
        int row = first_row + 4 * team + r, at = result_start(row);
        float factor = finish_row(row, tops.x, total.x, member == 0);
        [[unroll]] for (int h = 0; h < HELD; h++) {
            [[unroll]] for (int d = 0; d < 4; d++) {
                int column = 4 * (member + h * WIDTH) + d;
                if (column < VALUE_DEPTH) result_store(at + column, sums[h][0][d] * factor);
            }
            // The next row moves up: an index that varies would put the sums in memory.
            sums[h] = mat4(sums[h][1], sums[h][2], sums[h][3], sums[h][3]);
        }
        tops = tops.yzww, total = total.yzww;
    }
}

void main() {
    if (!find_task(ROWS)) return;
    me = LOCAL_INDEX, team = me / WIDTH, member = me % WIDTH;
    ivec2 ranges[4], team_range = NO_KEYS, range = NO_KEYS;
    ivec4 bias_at;
    [[unroll]] for (int r = 0; r < 4; r++) {
        int row = first_row + 4 * team + r;
        ivec4 at = modifiers_at(min(row, last_row));
        ranges[r] = row <= last_row ? range_at(at) : NO_KEYS, bias_at[r] = at.x;
        team_range = joined(team_range, ranges[r]);
    }
    if (member == 0) team_ranges[team] = team_range;
    barrier();
    [[unroll]] for (int t = 0; t < TEAMS; t++) range = joined(range, team_ranges[t]);
    range = part_of(range, STEP);
    if (parts > 0 && range.x >= range.y) {  // A merge reads no sums of a part without weight.
        if (first_row + me <= last_row) finish_row(first_row + me, LOWEST, 0.0, true);
        return;
    }
    [[unroll]] for (int i = 0; i < ROWS / LOADERS; i++) {
        query_at[i] = tensors_at(min(first_row + me / CHUNK + i * LOADERS, last_row)).y;
    }
    [[unroll]] for (int h = 0; h < HELD; h++) sums[h] = mat4(0.0);
    ivec4 at = tensors_at(first_row);
    for (int start = range.x; start < range.y; start += STEP) {
        bool is_busy = start < team_range.y && start + STEP > team_range.x;
        mat4 scores = multiply_keys(at.z, start, range.y, is_busy);
        [[unroll]] for (int k = 0; k < 4; k++) {
            int key = start + member + k * WIDTH;
            [[unroll]] for (int r = 0; r < 4; r++) {
                scores[k][r] = score_of(scores[k][r], key, ranges[r], bias_at[r]);
            }
        }
        share_weights(scores);
        add_values(at.w + start * value_stride, is_busy ? min(STEP, team_range.y - start) : 0);
    }
    store_rows();
}
