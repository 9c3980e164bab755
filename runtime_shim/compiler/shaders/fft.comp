#version 450
// One pass of a Stockham FFT over dense rows of `size`. It joins `radix` transforms of length `done`
// into each longer one. A thread makes one element.
//
// `turns` holds the cosine and the sine of each of the `size` angles, side by side.
#define ARGUMENTS int count; int size; int done; int radix; float scale;
#include "common.glsl"

layout(local_size_x = 64) in;

OUTPUT(0, result_real)
OUTPUT(1, result_imaginary)
INPUT(2, real)
INPUT(3, imaginary)
INPUT(4, turns)
STATUS(5)

void main() {
    int i = THREAD_INDEX;
    if (i >= count) return;
    int at = i % size, joined = done * radix, gap = size / radix;
    int from = i - at + at / joined * done + at % done, step = at % joined * (size / joined);
    vec2 sum = vec2(0.0);
    for (int k = 0, turn = 0; k < radix; k++) {
        vec2 x = vec2(real_float(from + k * gap), imaginary_float(from + k * gap));
        sum += x * turns_float(2 * turn) + vec2(-x.y, x.x) * turns_float(2 * turn + 1);
        turn += step - (turn + step >= size ? size : 0);
    }
    result_real_store(i, sum.x * scale);
    result_imaginary_store(i, sum.y * scale);
}
