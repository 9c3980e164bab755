// Divides a block among its threads. Each makes OWN_ROWS neighbouring rows by four columns.

const int ACROSS = BLOCK_COLUMNS / 4, OWN_ROWS = TILE * ACROSS / THREADS;
vec4 sums[OWN_ROWS];
#define OWN_QUAD (LOCAL_INDEX % ACROSS)

int own_first_row() {
#ifdef SUBGROUPS
    // Spelled so that a compiler sees that a subgroup reads one address, and can broadcast it.
    if (gl_SubgroupSize <= ACROSS) return int(gl_SubgroupID * gl_SubgroupSize) / ACROSS * OWN_ROWS;
#endif
    return LOCAL_INDEX / ACROSS * OWN_ROWS;
}

void clear_sums() {
    [[unroll]] for (int i = 0; i < OWN_ROWS; i++) sums[i] = vec4(0.0);
}

// Set where results and residuals are float32, and every four columns are whole and aligned.
layout(constant_id = 21) const bool WHOLE_FOURS = false;
layout(binding = 1, std430) buffer result_vector_buffer { vec4 result_vectors[]; };
layout(binding = 8, std430) buffer result1_vector_buffer { vec4 result1_vectors[]; };
layout(binding = 12, std430) buffer result2_vector_buffer { vec4 result2_vectors[]; };
layout(binding = 5, std430) readonly buffer residual_vector_buffer { vec4 residual_vectors[]; };

// `x` is the sums for columns n to n + 3, with their biases.
void store_four(int row, int n, vec4 x) {
    int at = row + n;
    if (WHOLE_FOURS) {
        if (adds_residual != 0) x += residual_vectors[residual_base() + at >> 2];
        [[unroll]] for (int c = 0; c < 4; c++) x[c] = result_of(at + c, n + c, x[c]);
        if (sibling == 0) result_vectors[result_base() + at >> 2] = x;
        else if (sibling == 1) result1_vectors[result1_base() + at >> 2] = x;
        else result2_vectors[result2_base() + at >> 2] = x;
        return;
    }
    [[unroll]] for (int c = 0; c < 4; c++) {
        if (n + c >= own_columns) continue;
        if (adds_residual != 0) x[c] += residual_float(at + c);
        store_result(at + c, n + c, x[c]);
    }
}

void store_block() {
    int row = own_first_row(), n = first_column + OWN_QUAD * 4;
    if (n >= own_columns) return;
    vec4 biases;
    [[unroll]] for (int c = 0; c < 4; c++) biases[c] = own_bias(batch, min(n + c, own_columns - 1));
    int count = min(OWN_ROWS, rows - first_row - row);
    if (WHOLE_FOURS && LINKS == 0) {
        [[unroll]] for (int i = 0; i < OWN_ROWS; i++) {
            if (i < count) store_four(result_rows[row + i], n, sums[i] + biases);
        }
        return;
    }
    // The sums move up one place at a time. An index that varied would put them in memory, and
    // unrolling would repeat a long epilogue for each.
    [[dont_unroll]] for (int i = 0; i < count; i++) {
        store_four(result_rows[row + i], n, sums[0] + biases);
        [[unroll]] for (int next = 1; next < OWN_ROWS; next++) sums[next - 1] = sums[next];
    }
}
