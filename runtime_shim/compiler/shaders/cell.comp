#version 450
// One step of an LSTM or a GRU, after its products. All operands are dense, with a row for each
// sequence. `from_input` and `from_state` hold the gates one after the other, in PyTorch's order.
//
// `previous` is an LSTM's cell, or a GRU's state.
#define ARGUMENTS int count; int width;
#include "common.glsl"
#include "math.glsl"

layout(local_size_x = 64) in;
layout(constant_id = 8) const int GATES = 4;

OUTPUT(0, result)
OUTPUT(1, cell)
INPUT(2, from_input)
INPUT(3, from_state)
INPUT(4, previous)
STATUS(5)

float gate(int at) { return from_input_float(at) + from_state_float(at); }

void main() {
    int i = THREAD_INDEX;
    if (i >= count) return;
    int at = i + i / width * (GATES - 1) * width, third = at + 2 * width;
    float first = sigmoid(gate(at)), kept = sigmoid(gate(at + width));
    if (GATES == 4) {
        float value = kept * previous_float(i) + first * tanh_of(gate(third));
        cell_store(i, value);
        result_store(i, sigmoid(gate(third + width)) * tanh_of(value));
    } else {
        float value = tanh_of(from_input_float(third) + first * from_state_float(third));
        result_store(i, value + kept * (previous_float(i) - value));
    }
}
