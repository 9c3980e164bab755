#version 450
// Pooling along one axis. Maxima, their indices and averages all separate into such passes.
#define ARGUMENTS int count; int size; int outputs; int source_stride; \
    int kernel; int stride; int padding; int dilation;
#include "common.glsl"
#include "math.glsl"

layout(local_size_x = 64) in;
layout(constant_id = 8) const int RANK = 1;
layout(constant_id = 9) const int POOL = 0;
layout(constant_id = 10) const bool ADAPTIVE = false;

OUTPUT(0, result)
INPUT(1, source)
INPUT(2, position)
STATUS(3)

// floor(o * size / outputs), without overflowing.
int scaled(int o, int up) { return o * (size / outputs) + (o * (size % outputs) + up) / outputs; }

void main() {
    int i = THREAD_INDEX;
    if (i >= count) return;
    ivec4 at = locate(i, 0, RANK);
    int o = position_int(at.z), step = dilation, read_step = source_stride;
    int start = ADAPTIVE ? scaled(o, 0) : o * stride - padding;
    int end = ADAPTIVE ? scaled(o + 1, outputs - 1) : start + (kernel - 1) * step + 1;
    int padded = min(end, size + padding) - start;
    if (start < 0) start += (step - 1 - start) / step * step;
    end = min(end, size);

    float sum = 0.0, best = -INF;
    int best_int = INT_MIN, best_at = min(start, size - 1);
    for (int k = start; k < end; k += step) {
        if (holds_floats(source_encoding)) {
            float x = source_float(at.y + k * read_step);
            sum += x;
            if (k == start || x > best || is_nan(x)) best = x, best_at = k;
        } else {
            int x = source_int(at.y + k * read_step);
            if (x > best_int) best_int = x, best_at = k;
        }
    }
    switch (POOL) {
    case POOL_MAX:
        if (holds_floats(source_encoding)) result_store(at.x, best);
        else result_store(at.x, best_int);
        break;
    case POOL_ARGMAX: result_store(at.x, best_at); break;
    case POOL_SUM: result_store(at.x, sum); break;
    case POOL_MEAN: result_store(at.x, divide(sum, float(end - start))); break;
    case POOL_MEAN_WITH_PADDING: result_store(at.x, divide(sum, float(padded))); break;
    }
}
