#version 450
// Attention in few registers, for phones. A workgroup takes ROWS rows, and 64 keys in a step. Its
// threads change roles three times in a step, and hand their results on in shared memory:
//
//   1. A thread multiplies one key by every row's query.
//   2. It finishes some of one row's scores, and keeps its share of that row's online softmax.
//   3. It adds a slice of the values to its sums, of four columns for up to four rows.
#include "attention.glsl"

layout(local_size_x = 64) in;
layout(constant_id = 15) const int ROWS = 4;    // 1, 2, 4 or 8
layout(constant_id = 16) const int WIDTH = 16;  // A power of two, from VALUE_DEPTH / 4 up.

const int STEP = 64, FOURS = (DEPTH + 3) / 4;
const int OWN_ROWS = ROWS < 4 ? ROWS : 4, BANDS = ROWS / OWN_ROWS, SLICES = 64 / WIDTH / BANDS;

shared vec4 queries[FOURS * ROWS];
shared float scores[STEP * ROWS];  // [key][row]: products, then scores, then weights.
shared vec4 by_thread[64];
shared float by_row[ROWS];

vec4 sums[OWN_ROWS];
float top = LOWEST, total = 0.0;
#define ME LOCAL_INDEX
#define SEAT (ME % ROWS)
#define BAND (ME / WIDTH % BANDS * OWN_ROWS)

void multiply_key(int at) {
    float products[ROWS];
    [[unroll]] for (int r = 0; r < ROWS; r++) products[r] = 0.0;
    [[dont_unroll]] for (int quad = 0; quad < FOURS; quad++) {
        vec4 key = key_quad(at, quad);
        [[unroll]] for (int r = 0; r < ROWS; r++) {
            vec4 query = queries[quad * ROWS + r];
            [[unroll]] for (int d = 0; d < 4; d++) products[r] = fma(query[d], key[d], products[r]);
        }
    }
    [[unroll]] for (int r = 0; r < ROWS; r++) scores[ME * ROWS + r] = products[r];
}

// Leaves in `by_row` how much each row's earlier sums fade.
void weigh(int start, ivec2 range, int bias_at) {
    float highest = top;
    [[dont_unroll]] for (int at = ME; at < STEP * ROWS; at += 64) {
        scores[at] = score_of(scores[at], start + at / ROWS, range, bias_at);
        highest = max(highest, scores[at]);
    }
    by_thread[ME].x = highest;
    barrier();
    [[dont_unroll]] for (int at = SEAT; at < 64; at += ROWS) highest = max(highest, by_thread[at].x);
    float fade = weight_of(top, highest);
    if (ME < ROWS) by_row[ME] = fade;
    top = highest, total *= fade;
    [[dont_unroll]] for (int at = ME; at < STEP * ROWS; at += 64) {
        total += scores[at] = weight_of(scores[at], top);
    }
}

void add_values(int at, int count) {
    [[unroll]] for (int r = 0; r < OWN_ROWS; r++) sums[r] *= by_row[BAND + r];
    [[dont_unroll]] for (int key = ME / (WIDTH * BANDS); key < count; key += SLICES) {
        vec4 value = value_quad(at + key * value_stride, ME % WIDTH);
        [[unroll]] for (int r = 0; r < OWN_ROWS; r++) {
            sums[r] = fma(vec4(scores[key * ROWS + BAND + r]), value, sums[r]);
        }
    }
}

void store_rows() {
    by_thread[ME].x = total;
    barrier();
    if (ME < ROWS && first_row + ME <= last_row) {
        float whole = 0.0;
        [[dont_unroll]] for (int at = ME; at < 64; at += ROWS) whole += by_thread[at].x;
        by_row[ME] = finish_row(first_row + ME, top, whole, true);
    }
    // The sums move up one place at a time: an index that varied would put them in memory.
    [[dont_unroll]] for (int r = 0; r < OWN_ROWS; r++) {
        barrier();
        by_thread[ME] = sums[0];
        [[unroll]] for (int next = 1; next < OWN_ROWS; next++) sums[next - 1] = sums[next];
        barrier();
        if (ME < WIDTH * BANDS && first_row + BAND + r <= last_row) {
            vec4 sum = vec4(0.0);
            [[dont_unroll]] for (int at = ME; at < 64; at += WIDTH * BANDS) sum += by_thread[at];
            int at = result_start(first_row + BAND + r), column = ME % WIDTH * 4;
            [[unroll]] for (int d = 0; d < 4; d++) {
                if (column + d < VALUE_DEPTH) result_store(at + column + d, sum[d] * by_row[BAND + r]);
            }
        }
    }
}

void main() {
    if (!find_task(ROWS)) return;
    ivec2 range = NO_KEYS;
    [[dont_unroll]] for (int row = first_row; row <= last_row; row++) {
        range = joined(range, range_at(modifiers_at(row)));
    }
    range = part_of(range, STEP);
    if (parts > 0 && range.x >= range.y) {  // A merge reads no sums of a part without weight.
        if (first_row + ME <= last_row) finish_row(first_row + ME, LOWEST, 0.0, true);
        return;
    }
    int own_row = min(first_row + SEAT, last_row);
    ivec4 at = tensors_at(own_row), own = modifiers_at(own_row);
    [[dont_unroll]] for (int i = ME; i < FOURS * ROWS; i += 64) queries[i] = query_quad(at.y, i / ROWS);
    [[unroll]] for (int r = 0; r < OWN_ROWS; r++) sums[r] = vec4(0.0);
    ivec2 own_range = range_at(own);
    own_range.y = min(own_range.y, range.y);
    for (int start = range.x; start < range.y; start += STEP) {
        barrier();
        multiply_key(at.z + min(start + ME, range.y - 1) * key_stride);
        barrier();
        weigh(start, own_range, own.x);
        barrier();
        add_values(at.w + start * value_stride, min(STEP, range.y - start));
    }
    store_rows();
}
