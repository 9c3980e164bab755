#version 450
// Attention of a few rows, as in decoding, where reading the keys and values is all the cost.
//
// A workgroup takes ROWS rows. Its threads form teams of WIDTH, which lie across a head and hold HELD
// vectors of it each, and a team takes KEYS neighbouring keys in a step, or rests if there are none
// left. Each team keeps its own online softmax, and they are joined at the end.
#include "attention.glsl"

layout(local_size_x = 64) in;
layout(constant_id = 15) const int ROWS = 1;
layout(constant_id = 16) const int WIDTH = 8;
layout(constant_id = 17) const int HELD = 2;
layout(constant_id = 18) const int KEYS = 8;

const int TEAMS = 64 / WIDTH, STEP = TEAMS * KEYS;
// To finish scores and results, a thread looks after one row, as one of its CREW.
const int SEATS = ROWS > 4 ? 8 : ROWS > 2 ? 4 : ROWS, CREW = 64 / SEATS;

// The threads' shares of each score. At the end, their sums. Against bank conflicts, the shares are
// padded, and the slots of the teams' keys interleave.
const int SHARES = STEP * ROWS * (WIDTH + 1), SUMS = 64 * ROWS * HELD * 4;
shared float shares[SHARES > SUMS ? SHARES : SUMS];
shared float scores[STEP * ROWS];
shared vec2 softmaxes[TEAMS * ROWS];

vec4 queries[ROWS * HELD], sums[ROWS * HELD];
float tops[ROWS], totals[ROWS];
int team, member, seat, hand;

void multiply_keys(int key_at, int start, int end) {
    [[unroll]] for (int k = 0; k < KEYS; k++) {
        int slot = k * TEAMS + team, at = key_at + min(start + k, end - 1) * key_stride;
        vec4 held[HELD];
        [[unroll]] for (int h = 0; h < HELD; h++) held[h] = key_quad(at, member + h * WIDTH);
        [[unroll]] for (int r = 0; r < ROWS; r++) {
            float share = 0.0;
            [[unroll]] for (int h = 0; h < HELD; h++) share += dot(queries[r * HELD + h], held[h]);
            shares[(slot * ROWS + r) * (WIDTH + 1) + member] = share;
        }
    }
}

void finish_scores(int start, ivec2 range, int bias_at) {
    for (int slot = hand; seat < ROWS && slot < STEP; slot += CREW) {
        int at = slot * ROWS + seat;
        float product = 0.0;
        [[unroll]] for (int m = 0; m < WIDTH; m++) product += shares[at * (WIDTH + 1) + m];
        scores[at] = score_of(product, start + slot % TEAMS * KEYS + slot / TEAMS, range, bias_at);
    }
}

void add_values(int value_at, int start, int end) {
    float weights[KEYS * ROWS];
    [[unroll]] for (int r = 0; r < ROWS; r++) {
        float top = tops[r];
        [[unroll]] for (int k = 0; k < KEYS; k++) {
            weights[k * ROWS + r] = scores[(k * TEAMS + team) * ROWS + r];
            top = max(top, weights[k * ROWS + r]);
        }
        float fade = weight_of(tops[r], top);
        tops[r] = top, totals[r] *= fade;
        [[unroll]] for (int h = 0; h < HELD; h++) sums[r * HELD + h] *= fade;
    }
    [[unroll]] for (int k = 0; k < KEYS; k++) {
        int key = start + k, at = value_at + min(key, end - 1) * value_stride;
        vec4 held[HELD];
        [[unroll]] for (int h = 0; h < HELD; h++) {
            held[h] = mix(vec4(0.0), value_quad(at, member + h * WIDTH), bvec4(key < end));
        }
        [[unroll]] for (int r = 0; r < ROWS; r++) {
            float weight = weight_of(weights[k * ROWS + r], tops[r]);
            totals[r] += weight;
            [[unroll]] for (int h = 0; h < HELD; h++) {
                sums[r * HELD + h] = fma(vec4(weight), held[h], sums[r * HELD + h]);
            }
        }
    }
}

// The shares were last read before the last barrier, so the sums can take their place.
void join_teams() {
    const int COLUMNS = WIDTH * HELD * 4;
    [[unroll]] for (int r = 0; r < ROWS; r++) {
        if (member == 0) softmaxes[team * ROWS + r] = vec2(tops[r], totals[r]);
        [[unroll]] for (int h = 0; h < HELD; h++) {
            int at = (team * ROWS + r) * COLUMNS + (member + h * WIDTH) * 4;
            [[unroll]] for (int d = 0; d < 4; d++) shares[at + d] = sums[r * HELD + h][d];
        }
    }
    barrier();
    int row = first_row + seat;
    if (row <= last_row) {
        float top = LOWEST, total = 0.0, fades[TEAMS];
        [[unroll]] for (int t = 0; t < TEAMS; t++) {
            fades[t] = softmaxes[t * ROWS + seat].x;
            top = max(top, fades[t]);
        }
        [[unroll]] for (int t = 0; t < TEAMS; t++) {
            fades[t] = weight_of(fades[t], top);
            total += fades[t] * softmaxes[t * ROWS + seat].y;
        }
        float factor = finish_row(row, top, total, hand == 0);
        int at = result_start(row);
        for (int d = hand; d < VALUE_DEPTH; d += CREW) {
            float sum = 0.0;
            [[unroll]] for (int t = 0; t < TEAMS; t++) {
                sum = fma(fades[t], shares[(t * ROWS + seat) * COLUMNS + d], sum);
            }
            result_store(at + d, sum * factor);
        }
    }
}

void main() {
    if (!find_task(ROWS)) return;
    int me = LOCAL_INDEX;
    team = me / WIDTH, member = me % WIDTH, seat = me / CREW, hand = me % CREW;
    ivec2 range = NO_KEYS;
    [[unroll]] for (int r = 0; r < ROWS; r++) {
        range = joined(range, range_at(modifiers_at(min(first_row + r, last_row))));
    }
    range = part_of(range, STEP);
    if (parts > 0 && range.x >= range.y) {  // A merge reads no sums of a part without weight.
        if (first_row + me <= last_row) finish_row(first_row + me, LOWEST, 0.0, true);
        return;
    }
    [[unroll]] for (int r = 0; r < ROWS; r++) {
        int at = tensors_at(min(first_row + r, last_row)).y;
        tops[r] = LOWEST, totals[r] = 0.0;
        [[unroll]] for (int h = 0; h < HELD; h++) {
            queries[r * HELD + h] = query_quad(at, member + h * WIDTH);
            sums[r * HELD + h] = vec4(0.0);
        }
    }
    ivec4 at = tensors_at(first_row), own = modifiers_at(min(first_row + seat, last_row));
    ivec2 own_range = range_at(own);
    for (int start = range.x; start < range.y; start += STEP) {
        int own_start = start + team * KEYS;
        if (own_start < range.y) multiply_keys(at.z, own_start, range.y);
        barrier();
        finish_scores(start, own_range, own.x);
        barrier();
        if (own_start < range.y) add_values(at.w, own_start, range.y);
    }
    join_teams();
}
