// The interface that all matrix-product kernels share:
//
//     result[batch, row, n] = chain(clamp(sum of a[batch, row, tap, k] * b[batch, n, tap, k]
//                                         + bias[batch, n] + residual[batch, row, n]))
//
// The chain may read `residual` too, and `column`, which has one value for each n. The clamp and the
// residual are arguments, and the chain can be skipped, so that many products share one pipeline.
//
// With SIBLINGS, up to three products of the same `a` are made at once. Their panels are numbered
// one after the other, and the operands of the second and third end in 1 and 2.
//
// A convolution is this product with its kernel positions as taps, over a padded channels-last
// input. With DEPTHWISE, column n reads channel n of `a`, and k steps by `pitch`.
//
// `b` is in panels of 16 columns: [panel][tap][word of k][16]. The sum runs in steps of STEP values
// of k, and with TAIL, what is left of each tap follows one value at a time. `scales` is
// [panel][group][16], with `scale_stride` groups. blocks.glsl decodes both.
//
// Where a result is too small to occupy a GPU, the sum is cut into parts of `part_steps` steps. They
// are the outermost batch axis, and gemm_join adds them up.
//
// The axes, with the meaning of their strides:
//   BATCH_RANK batch axes  (result, a, b, bias)
//   ROW_RANK row axes      (result, a)
//   TAP_RANK tap axes and the axis of steps  (k, a, words of b)
#define ARGUMENTS int units; int rows; int columns; int tiles; int panels; int panel_words; \
    int first_step; int last_step; int taps; int tail_start; int run; int pitch; \
    int part_steps; int part_batches; \
    int adds_residual; int skips_chain; int bias_stride; int column_stride; float low; float high; \
    int scale_stride; int row_stride; \
    int first_panel1; int panel_words1; int columns1; int scale_stride1; int call1; \
    int first_panel2; int panel_words2; int columns2; int scale_stride2; int call2;
#define CHAIN_LINKS 4
#include "common.glsl"
#include "math.glsl"

layout(constant_id = 8) const int BATCH_RANK = 0;
layout(constant_id = 9) const int ROW_RANK = 1;
layout(constant_id = 10) const int TAP_RANK = 0;
layout(constant_id = 11) const int STEP = 4;
layout(constant_id = 12) const bool TAIL = false;
layout(constant_id = 13) const int TILE = 4;  // rows in a unit of work
layout(constant_id = 14) const bool DEPTHWISE = false;
layout(constant_id = 15) const int GROUP = 0;  // values of k to a scale, if b is quantised
layout(constant_id = 16) const bool SIBLINGS = false;
layout(constant_id = 24) const int BITS = 0;  // of a code, if b is in a block format
layout(constant_id = 25) const int BITS1 = 0;
layout(constant_id = 26) const int BITS2 = 0;

OUTPUT(0, result)
INPUT(1, a)
INPUT(2, b)
INPUT(3, bias)
INPUT(4, residual)
INPUT(5, scales)
INPUT(6, column)
OUTPUT(7, result1)
INPUT(8, b1)
INPUT(9, bias1)
INPUT(10, scales1)
OUTPUT(11, result2)
INPUT(12, b2)
INPUT(13, bias2)
INPUT(14, scales2)
STATUS(15)
#include "epilogue.glsl"

const int PANEL = 16;
const int ROW_AXES = BATCH_RANK, TAP_AXES = BATCH_RANK + ROW_RANK;

// Which of the siblings this thread works on, and that one's arguments.
int sibling = 0, own_columns = columns, own_scale_stride = scale_stride, own_row_stride = 1;
int own_bits = BITS;
#define OWN(first, second, third) (sibling == 0 ? (first) : sibling == 1 ? (second) : (third))

void take_siblings_arguments() {
    if (!SIBLINGS) return;
    own_columns = OWN(columns, columns1, columns2);
    own_scale_stride = OWN(scale_stride, scale_stride1, scale_stride2);
    own_bits = OWN(BITS, BITS1, BITS2);
    own_row_stride = OWN(row_stride, columns1, columns2);
    current_call = OWN(launch.w, call1, call2);
}

// Turns a panel's number among all into its number in its own product.
int choose_sibling(int panel) {
    if (!SIBLINGS) return panel;
    sibling = int(panel >= first_panel1) + int(panel >= first_panel2);
    take_siblings_arguments();
    return panel - OWN(0, first_panel1, first_panel2);
}

// Gives each sibling its own copy of the code, so that no load in it has to choose a buffer.
#define FOR_SIBLING(call)                                                                        \
    if (sibling == 0) sibling = 0, own_bits = BITS, call;                                        \
    else if (sibling == 1) sibling = 1, own_bits = BITS1, call;                                  \
    else sibling = 2, own_bits = BITS2, call

// The same, but only for siblings whose codes differ in width.
#define FOR_BITS(call)                                                                           \
    if (BITS == BITS1 && BITS == BITS2 || own_bits == BITS) own_bits = BITS, call;               \
    else if (BITS1 == BITS2 || own_bits == BITS1) own_bits = BITS1, call;                        \
    else own_bits = BITS2, call

// The steps of one part of the sum. The last that has any also has the tail of each tap.
struct Steps {
    int first, last, tails;
};

Steps steps_of(int batch_index) {
    int first = first_step + batch_index / part_batches * part_steps;
    int last = min(first + part_steps, last_step);
    bool is_last = last == last_step && (first < last || first == first_step);
    return Steps(first, last, is_last ? taps : 0);
}

float own_bias(ivec4 batch, int n) {
    int at = batch.w + n * bias_stride;
    return OWN(bias_float(at), bias1_float(at), bias2_float(at));
}

// The first word of a panel, from the start of its b's binding.
int panel_start(ivec4 batch, int panel) {
    int base = OWN(b_base(), b1_base(), b2_base());
    return ((base + batch.z) >> word_shift(b_encoding)) + panel * OWN(panel_words, panel_words1, panel_words2);
}

// Where column n's first scale is, from the first element of its scales.
int first_scale_of(int n) { return (n & -PANEL) * own_scale_stride + (n & PANEL - 1); }

// Where a row begins in the result and in a.
ivec2 row_start(ivec4 batch, int row) {
    ivec2 at = locate(min(row, rows - 1), ROW_AXES, ROW_RANK).xy;
    return batch.xy + ivec2(at.x * own_row_stride, at.y);
}

// `x` is the sum for column n, with its bias and residual.
float result_of(int at, int n, float x) {
    x = x < low ? low : x > high ? high : x;
    if (LINKS > 0) {
        if (skips_chain == 0) x = finished(x, residual_float(at), column_float(n * column_stride));
    }
    return x;
}

void store_result(int at, int n, float x) {
    x = result_of(at, n, x);
    if (sibling == 0) result_store(at, x);
    else if (sibling == 1) result1_store(at, x);
    else result2_store(at, x);
}

// Stores the bare sum for column n of the row at `row`, if there is such a column.
void store_sum(ivec4 batch, int row, int n, float sum) {
    if (n >= own_columns) return;
    if (adds_residual != 0) sum += residual_float(row + n);
    store_result(row + n, n, sum + own_bias(batch, n));
}
