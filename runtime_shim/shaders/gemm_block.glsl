// Matrix products for GPUs with fast shared memory. A workgroup of 64 makes 32 rows by four panels:
// it stages up to 16 values of k from both operands, and all its threads multiply from there.
//
// The including shader defines Staged, the type in shared memory, and then multiply_staged(), which
// adds the staged products to its sums, and store_block().

layout(local_size_x = 64) in;
const int BLOCK_ROWS = 32, BLOCK_COLUMNS = 64, DEPTH = 16;

shared Staged staged_a[BLOCK_ROWS * DEPTH];     // [row][k]
shared Staged staged_b[DEPTH * BLOCK_COLUMNS];  // [k][column]
shared ivec2 row_at[BLOCK_ROWS];                // in the result, and in a

ivec4 batch;
int first_row, first_column;

void multiply_staged();
void store_block();

void store_sum(int row, int column, float sum) {
    if (first_row + row >= rows || first_column + column >= own_columns) return;
    int n = first_column + column, at = row_at[row].x + n;
    if (adds_residual != 0) sum += residual_float(at);
    store_result(at, n, sum + own_bias(batch, n));
}

#define STAGE_COLUMN(words)                                                                      \
    [[unroll]] for (k = 0; k < DEPTH; k++) {                                                     \
        float w = 0.0;                                                                           \
        int own = word + (k >> word_shift(b_encoding)) * PANEL;                                  \
        if (k < length) w = float_in(b_encoding, words[own], k);                                 \
        staged_b[k * BLOCK_COLUMNS + me] = Staged(w * scale);                                    \
    }

// `at` is (k, offset in a, word in a panel) of the first of `length` values. The rest are zeros.
void add_products(ivec3 at, int length) {
    int me = int(gl_LocalInvocationID.x), k = me % DEPTH;
    [[unroll]] for (int row = 0; row < BLOCK_ROWS; row += 64 / DEPTH) {
        int mine = row + me / DEPTH;
        float x = k < length ? a_float(row_at[mine].y + at.y + k) : 0.0;
        staged_a[mine * DEPTH + k] = Staged(x);
    }
    int column = min(first_column + me, (own_columns - 1) | (PANEL - 1));
    int word = panel_start(batch, column / PANEL) + at.z + column % PANEL;
    float scale = GROUP > 0 ? own_scale(at.x / GROUP * own_scale_stride + column) : 1.0;
    if (sibling == 0) STAGE_COLUMN(b_words)
    else if (sibling == 1) STAGE_COLUMN(b1_words)
    else STAGE_COLUMN(b2_words)
    barrier();
    multiply_staged();
    barrier();
}

void sum_block() {
    int unit = min(group_index(), units - 1), blocks = (panels + 3) / 4;
    int me = int(gl_LocalInvocationID.x);
    first_column = choose_sibling(unit % blocks * 4) * PANEL;
    first_row = group_index() < units ? unit / blocks % tiles * BLOCK_ROWS : rows;
    batch = locate(unit / blocks / tiles, 0, BATCH_RANK);
    if (me < BLOCK_ROWS) row_at[me] = row_start(batch, first_row + me);
    barrier();
    // Each tap's tail follows the whole steps, as one short step.
    int end = last_step + (TAIL && tail_start < run ? taps : 0);
    ivec3 tail = ivec3(tail_start, tail_start, (tail_start >> word_shift(b_encoding)) * PANEL);
    for (int i = first_step; i < end; i++) {
        bool whole = i < last_step;
        ivec3 at = whole ? locate(i, TAP_AXES, TAP_RANK + 1).xyz
                         : locate(i - last_step, TAP_AXES, TAP_RANK).xyz + tail;
        add_products(at, whole ? STEP : run - tail_start);
    }
    store_block();
}
