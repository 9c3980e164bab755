#version 450
// Turns overlapping 6x6 tiles of padded, channels-last images into [point][tile][channel]. A thread
// does one channel of one tile.
#define ARGUMENTS int count; int height; int width; int down; int across;
#include "common.glsl"
#include "winograd.glsl"

layout(local_size_x = 64) in;

OUTPUT(0, result)
INPUT(1, source)
STATUS(2)

void main() {
    int i = THREAD_INDEX;
    if (i >= count) return;
    ivec4 at = locate(i, 0, 4);  // The tile's offset, its y and x, and the channel.
    // Pixels past the edge repeat it. They count only towards outputs that are never stored.
    int last_y = height - 1 - at.y, last_x = width - 1 - at.z;
    Six columns[6];
    [[unroll]] for (int x = 0; x < 6; x++) {
        int top = at.x + at.w + min(x, last_x) * across;
        [[unroll]] for (int y = 0; y < 6; y++) columns[x][y] = source_float(top + min(y, last_y) * down);
        columns[x] = inputs_at_points(columns[x]);
    }
    [[unroll]] for (int y = 0; y < 6; y++) {
        Six row;
        [[unroll]] for (int x = 0; x < 6; x++) row[x] = columns[x][y];
        row = inputs_at_points(row);
        [[unroll]] for (int x = 0; x < 6; x++) result_store((y * 6 + x) * count + i, row[x]);
    }
}
