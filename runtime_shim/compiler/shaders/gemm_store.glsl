// Stores a thread's `sums`, which are TILE rows by four columns.

void store_rows(ivec4 batch, int first_row, int first_column) {
    // The sums move up one place at a time. An index that varied would put them in memory, and
    // unrolling would repeat a long epilogue for each.
    [[dont_unroll]] for (int row = first_row; row < min(first_row + TILE, rows); row++) {
        int at = row_start(batch, row).x;
        [[unroll]] for (int c = 0; c < 4; c++) store_sum(batch, at, first_column + c, sums[0][c]);
        [[unroll]] for (int next = 1; next < TILE; next++) sums[next - 1] = sums[next];
    }
}
