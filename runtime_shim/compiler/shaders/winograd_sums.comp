#version 450
// Turns the sums at Winograd's points, which `a` holds as [point][tile][column], into pixels, and
// finishes the product. A thread does one column of one 4x4 tile.
//
// The first four axes give the tile's offset, its y and x, and the column. The next two are the
// result's height and width.
#include "gemm_operands.glsl"
#include "winograd.glsl"

layout(local_size_x = 64) in;

void main() {
    int i = THREAD_INDEX;
    if (i >= units) return;
    ivec4 at = locate(i, 0, 4);
    Six lines[4];
    [[unroll]] for (int x = 0; x < 6; x++) {
        Six column;
        [[unroll]] for (int y = 0; y < 6; y++) column[y] = a_float((y * 6 + x) * units + i);
        vec4 outputs = outputs_of(column);
        [[unroll]] for (int y = 0; y < 4; y++) lines[y][x] = outputs[y];
    }
    int height = min(axes[4].extent.x - at.y, 4), width = axes[5].extent.x - at.z;
    // The lines move up, as the sums in gemm_thread_tile.glsl do.
    [[dont_unroll]] for (int y = 0; y < height; y++) {
        vec4 outputs = outputs_of(lines[0]);
        [[unroll]] for (int next = 1; next < 4; next++) lines[next - 1] = lines[next];
        [[unroll]] for (int x = 0; x < 4; x++) {
            int pixel = at.x + y * axes[4].strides.x + x * axes[5].strides.x;
            if (x < width) store_sum(ivec4(0), pixel, at.w, outputs[x]);
        }
    }
}
