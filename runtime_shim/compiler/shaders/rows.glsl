// Softmax and normalisation of rows, each by a team of threads.
//
// A long row is cut into `parts` of `part_size`, with a team for each, and takes two dispatches. The
// first MEASURES: `result` gets two numbers for each part. The second has those as `partial`.
#define ARGUMENTS int count; int size; int parts; int part_size; int result_stride; \
    int source_stride; int extra_stride; int bias_stride; int first_stride; int second_stride; \
    float amount;
#define CHAIN_LINKS 4
#include "common.glsl"
#include "math.glsl"
#include "quads.glsl"
#include "softmax.glsl"

layout(local_size_x = 64) in;
layout(constant_id = 8) const int RANK = 1;
layout(constant_id = 9) const int ROWS = 0;
layout(constant_id = 10) const int SPAN = 1;  // The elements in one load, which are one or four.
layout(constant_id = 11) const bool MEASURES = false;

OUTPUT(0, result)
INPUT(1, source)
INPUT(2, extra)  // a norm's weight
INPUT(3, bias)
INPUT(4, first)  // what a norm's chain reads
INPUT(5, second)
INPUT(6, partial)
STATUS(7)
QUAD_OUTPUT(0, result)
QUAD_INPUT(1, source)
QUAD_INPUT(2, extra)
QUAD_INPUT(3, bias)
#include "epilogue.glsl"
#include "team.glsl"

const bool JOINS = partial_encoding != ABSENT;
ivec4 at;
ivec2 chain_at;
int row, part, start, end;

#define EACH for (int k = start; k < end; k += TEAM * SPAN)
#define ELEMENTS [[unroll]] for (int d = 0; d < SPAN; d++)
#define EACH_PART for (int p = team_member(); p < parts; p += TEAM)
#define LOAD(name, at) (SPAN == 4 ? name##_four(at + k) : vec4(name##_float(at + k * name##_stride)))

float plus(float a, float b) { return a + b; }
float measure(int p, int which) { return partial_float(2 * (row * parts + p) + which); }
float size_of(int p) { return float(min(part_size, size - p * part_size)); }

void store_measures(float one, float other) {
    if (team_member() > 0 || start >= end) return;
    result_store(2 * (row * parts + part), one);
    result_store(2 * (row * parts + part) + 1, other);
}

void store(int k, vec4 y) {
    if (SPAN == 4) result_store_four(at.x + k, y);
    else result_store(at.x + k * result_stride, y.x);
}

// A part's measures are its largest element, and the total of its weights.
void softmax(bool logarithm) {
    float top = LOWEST, total = 0.0;
    if (JOINS) {
        EACH_PART top = max(top, measure(p, 0));
    } else EACH {
        vec4 x = LOAD(source, at.y);
        ELEMENTS top = max(top, finite_score(x[d]));
    }
    TEAM_FOLD(top, max)
    if (JOINS) {
        EACH_PART total += measure(p, 1) * weight_of(measure(p, 0), top);
    } else EACH {
        vec4 x = LOAD(source, at.y);
        ELEMENTS total += weight_of(finite_score(x[d]), top);
    }
    TEAM_FOLD(total, plus)
    if (MEASURES) {
        store_measures(top, total);
        return;
    }
    float factor = floatBitsToUint(total) == 0u ? NAN : logarithm ? log_of(total) : 1.0 / total;
    EACH {
        vec4 x = LOAD(source, at.y);
        ELEMENTS {
            float score = finite_score(x[d]);
            precise float shifted = (is_inf(x[d]) ? x[d] : score) - top;
            x[d] = logarithm ? shifted - factor : weight_of(score, top) * factor;
        }
        store(k, x);
    }
}

// A part's measures are its mean, and the sum of the squares about that. The squares take a pass of
// their own, since they would cancel when the mean is large.
void normalise(bool centred) {
    float mean = 0.0, squares = 0.0;
    if (centred) {
        if (JOINS) {
            EACH_PART mean += measure(p, 0) * size_of(p);
        } else EACH {
            vec4 x = LOAD(source, at.y);
            ELEMENTS mean += x[d];
        }
        TEAM_FOLD(mean, plus)
        mean /= MEASURES ? size_of(part) : float(size);
    }
    if (JOINS) {
        EACH_PART {
            float deviation = measure(p, 0) - mean;
            squares += measure(p, 1) + deviation * deviation * size_of(p);
        }
    } else EACH {
        vec4 deviations = LOAD(source, at.y) - mean;
        ELEMENTS squares += deviations[d] * deviations[d];
    }
    TEAM_FOLD(squares, plus)
    if (MEASURES) {
        store_measures(mean, squares);
        return;
    }
    float factor = 1.0 / sqrt(squares / float(size) + amount);
    EACH {
        vec4 y = (LOAD(source, at.y) - mean) * factor;
        if (extra_encoding != ABSENT) y *= LOAD(extra, at.z);
        if (bias_encoding != ABSENT) y += LOAD(bias, at.w);
        if (LINKS > 0) ELEMENTS {
            ivec2 own = chain_at + (k + d) * ivec2(first_stride, second_stride);
            y[d] = finished(y[d], first_float(own.x), second_float(own.y));
        }
        store(k, y);
    }
}

void main() {
    int task = team_index();
    if (TEAM == 1 && task >= count * parts) return;
    part = MEASURES || JOINS ? task / count : 0;
    row = min(task - part * count, count - 1);
    at = locate(row, 0, RANK);
    // An axis has four strides, so a second list of the same axes follows the first.
    chain_at = first_encoding == ABSENT ? ivec2(0) : locate(row, RANK, RANK).xy;
    start = part * part_size + team_member() * SPAN;
    end = TEAM == 1 || task < count * parts ? min((part + 1) * part_size, size) : 0;
    switch (ROWS) {
    case ROWS_SOFTMAX: softmax(false); break;
    case ROWS_LOG_SOFTMAX: softmax(true); break;
    case ROWS_LAYER_NORM: normalise(true); break;
    case ROWS_RMS_NORM: normalise(false); break;
    }
}
