// The interface that all matrix-product kernels share:
//
//     result[batch, row, n] = activation(sum of a[batch, row, tap, k] * b[batch, n, tap, k]
//                                        + bias[batch, n] + residual[batch, row, n])
//
// A convolution is this product with its kernel positions as taps, over a padded channels-last
// input. With DEPTHWISE, column n reads channel n of `a`, and k steps by `pitch`.
//
// `b` is in panels of 16 columns: [panel][tap][word of k][16]. The sum runs in steps of STEP values
// of k, and with TAIL, what is left of each tap follows one value at a time.
//
// The axes, with the meaning of their strides:
//   BATCH_RANK batch axes  (result, a, b, bias)
//   ROW_RANK row axes      (result, a)
//   TAP_RANK tap axes and the axis of steps  (k, a, words of b)
#define ARGUMENTS int units; int rows; int columns; int tiles; int panels; int panel_words; \
    int first_step; int last_step; int taps; int tail_start; int run; int pitch; \
    int has_residual; int only_clamps; int bias_stride; int scale_stride; float low; float high;
#include "common.glsl"
#include "math.glsl"

layout(constant_id = 8) const int BATCH_RANK = 0;
layout(constant_id = 9) const int ROW_RANK = 1;
layout(constant_id = 10) const int TAP_RANK = 0;
layout(constant_id = 11) const int STEP = 4;
layout(constant_id = 12) const bool TAIL = false;
layout(constant_id = 13) const int TILE = 4;  // rows to a thread
layout(constant_id = 14) const bool DEPTHWISE = false;
layout(constant_id = 15) const int GROUP = 0;  // values of k to a scale, if b is quantised
layout(constant_id = 16) const int ACTIVATION = 0;

OUTPUT(0, result)
INPUT(1, a)
INPUT(2, b)
INPUT(3, bias)
INPUT(4, residual)
INPUT(5, scales)
STATUS(6)

const int PANEL = 16;
const int ROW_AXES = BATCH_RANK, TAP_AXES = BATCH_RANK + ROW_RANK;

// The first word of a panel, from the start of b's binding.
int panel_start(ivec4 batch, int panel) {
    return ((b_base() + batch.z) >> word_shift(b_encoding)) + panel * panel_words;
}

// No activation is a clamp to infinity, any pipeline can clamp instead, and the residual is a flag.
// All three save pipelines.
float activate(float x) {
    x = x < low ? low : x > high ? high : x;
    if (ACTIVATION == ACTIVATION_CLAMP || only_clamps != 0) return x;
    switch (ACTIVATION) {
    case ACTIVATION_CLAMP: break;
    case ACTIVATION_GELU: return gelu(x);
    case ACTIVATION_GELU_TANH: return gelu_tanh(x);
    case ACTIVATION_HARDSWISH: return x * hardsigmoid(x);
    case ACTIVATION_SILU: return x * sigmoid(x);
    }
    return x;
}

