// The layout of activations that round_rows.comp has rounded to int8.
//
// Each group of 32 values of a row has a scale. A record holds one group of four rows, as ten
// vectors: the codes as [4][row][8], the four scales, and the four sums of the rounded values. The
// records of four rows follow each other, so a kernel reads them from end to end.

const int ROUNDED_GROUP = 32, SCALES_AT = 8, SUMS_AT = 9, ROUNDED_VECTORS = 10;

// In vectors. `depth` is the length of a row.
int rounded_record(int row, int group, int depth) {
    return ((row >> 2) * (depth >> 5) + group) * ROUNDED_VECTORS;
}
