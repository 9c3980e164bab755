#version 450
// Turns the sums at Winograd's points, which `a` holds as [point][tile][column], into pixels, and
// finishes the product. A thread does one column of one 4x4 tile.
//
// The first four axes give the tile's offset, its y and x, and the column. The next two are the
// result's height and width, and the last four give the tile's offset in `b1`, the input pixels.
#include "gemm_operands.glsl"
#include "winograd.glsl"

layout(local_size_x = 64) in;

// The transforms spread a NaN or an infinity over a tile. This is the plain sum for the pixel whose
// patch starts at `first` in the input, where rows lie `pitch` apart.
float plain_sum(int first, int n) {
    int start = panel_start(ivec4(0), n / PANEL) + n % PANEL, tap_words = panel_words / 3;
    float sum = 0.0;
    [[dont_unroll]] for (int tap = 0; tap < 3; tap++) {
        [[dont_unroll]] for (int k = 0; k < run; k++) {
            uint word = b_words[start + tap * tap_words + (k >> word_shift(b_encoding)) * PANEL];
            sum = fma(b1_float(first + tap * pitch + k), float_in(b_encoding, word, k), sum);
        }
    }
    return scales_encoding == ABSENT ? sum : sum * scales_float(first_scale_of(n));
}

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
    int height = min(axes[4].extent.x - at.y, 4), width = min(axes[5].extent.x - at.z, 4);
    // The lines move up, as the sums in gemm_thread_tile.glsl do.
    [[dont_unroll]] for (int y = 0; y < height; y++) {
        vec4 outputs = outputs_of(lines[0]);
        [[unroll]] for (int next = 1; next < 4; next++) lines[next - 1] = lines[next];
        [[dont_unroll]] for (int x = 0; x < width; x++) {
            float sum = outputs.x;
            outputs = outputs.yzww;
            if (is_nan(sum) || is_inf(sum)) {
                sum = plain_sum(locate(i, 6, 4).x + y * pitch + x * (run / 3), at.w);
            }
            store_sum(ivec4(0), at.x + y * axes[4].strides.x + x * axes[5].strides.x, at.w, sum);
        }
    }
}
