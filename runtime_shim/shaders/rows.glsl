// Softmax and normalisation of rows, each by a team of threads.
#define ARGUMENTS int count; int size; int result_stride; int source_stride; \
    int extra_stride; int bias_stride; int first_stride; int second_stride; float amount;
#define CHAIN_LINKS 4
#include "common.glsl"
#include "math.glsl"

layout(local_size_x = 64) in;
layout(constant_id = 8) const int RANK = 1;
layout(constant_id = 9) const int ROWS = 0;
layout(constant_id = 10) const int TEAM = 1;

OUTPUT(0, result)
INPUT(1, source)
INPUT(2, extra)  // a norm's weight
INPUT(3, bias)
INPUT(4, first)  // what a norm's chain reads
INPUT(5, second)
STATUS(6)
#include "epilogue.glsl"
#include "team.glsl"

ivec4 at, strides;
ivec2 chain_at;
int start, end;
#define EACH for (int k = start; k < end; k += TEAM)
#define X source_float(at.y + k * strides.y)

void softmax(bool logarithm) {
    float top = source_float(at.y), sum = 0.0;
    EACH top = max(top, X);
    top = team_fold(top, true);
    EACH sum += exp_of(X - top);
    sum = team_fold(sum, false);
    float factor = logarithm ? log_of(sum) : 1.0 / sum;
    EACH {
        precise float shifted = X - top;
        result_store(at.x + k * strides.x, logarithm ? shifted - factor : exp_of(shifted) * factor);
    }
}

// The variance takes a second pass: the sum of squares cancels when the mean is large.
void normalise(bool centred) {
    float mean = 0.0, squares = 0.0;
    if (centred) {
        EACH mean += X;
        mean = team_fold(mean, false) / float(size);
    }
    EACH {
        float deviation = X - mean;
        squares += deviation * deviation;
    }
    float factor = 1.0 / sqrt(team_fold(squares, false) / float(size) + amount);
    EACH {
        float y = (X - mean) * factor;
        if (extra_encoding != ABSENT) y *= extra_float(at.z + k * strides.z);
        y += bias_float(at.w + k * strides.w);
        if (LINKS > 0) {
            ivec2 own = chain_at + k * ivec2(first_stride, second_stride);
            y = finished(y, first_float(own.x), second_float(own.y));
        }
        result_store(at.x + k * strides.x, y);
    }
}

void main() {
    int row = THREAD_INDEX / TEAM;
    if (TEAM == 1 && row >= count) return;
    at = locate(min(row, count - 1), 0, RANK);
    strides = ivec4(result_stride, source_stride, extra_stride, bias_stride);
    // An axis has four strides, so a second list of the same axes follows the first.
    chain_at = first_encoding == ABSENT ? ivec2(0) : locate(min(row, count - 1), RANK, RANK).xy;
    start = TEAM == 1 ? 0 : LOCAL_INDEX % TEAM;
    end = TEAM == 1 || row < count ? size : 0;
    switch (ROWS) {
    case ROWS_SOFTMAX: softmax(false); break;
    case ROWS_LOG_SOFTMAX: softmax(true); break;
    case ROWS_LAYER_NORM: normalise(true); break;
    case ROWS_RMS_NORM: normalise(false); break;
    }
}
