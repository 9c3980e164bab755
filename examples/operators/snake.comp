#version 450
// Snake, the activation of audio codecs: x + sin(alpha * x)^2 / alpha, with an alpha for each channel.
#define ARGUMENTS int count; int channels; int steps;
#include "operator.glsl"

OUTPUT(0, result)
INPUT(1, x)
INPUT(2, alpha)

void main() {
    int i = THREAD_INDEX;
    if (i >= count) return;
    float value = x_float(i), rate = alpha_float(i / steps % channels), wave = sin(rate * value);
    result_store(i, value + wave * wave / rate);
}
