#version 450
// Turns the panels of a 3x3 convolution into panels for each of Winograd's points. A thread does
// one channel of one column.
#define ARGUMENTS int count; int channels; int row_values;
#include "common.glsl"
#include "winograd.glsl"

layout(local_size_x = 64) in;

OUTPUT(0, result)
INPUT(1, source)
STATUS(2)

// `at` is the panel's start, the channel, and the column in the panel.
float weight(ivec4 at, int y, int x) {
    int shift = word_shift(source_encoding), k = x * channels + at.y;
    int in_row = ((k >> shift) * 16 + at.z << shift) + (k & (1 << shift) - 1);
    return source_float(at.x + y * row_values + in_row);
}

void main() {
    int i = THREAD_INDEX;
    if (i >= count) return;
    ivec4 at = locate(i, 0, 3);
    Six columns[3];
    [[unroll]] for (int x = 0; x < 3; x++) {
        columns[x] = filter_at_points(weight(at, 0, x), weight(at, 1, x), weight(at, 2, x));
    }
    [[unroll]] for (int y = 0; y < 6; y++) {
        Six row = filter_at_points(columns[0][y], columns[1][y], columns[2][y]);
        [[unroll]] for (int x = 0; x < 6; x++) result_store((y * 6 + x) * count + i, row[x]);
    }
}
