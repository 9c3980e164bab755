#version 450
// One step of a recurrent layer, after its products. All operands have a dense row for each
// sequence. `from_input` and `from_state` hold the gates one after the other, in PyTorch's order.
//
// A plan repeats one dispatch for every step, so each thread keeps the step's number in `clock`.
// `from_input` and `states` hold all the steps. `state` and an LSTM's `cell` change in place.
#define ARGUMENTS int count; int width; int direction; int input_pitch; int states_pitch;
#include "common.glsl"
#include "math.glsl"

layout(local_size_x = 64) in;
layout(constant_id = 8) const int CELL = 0;

OUTPUT(0, state)
OUTPUT(1, cell)
OUTPUT(2, states)
OUTPUT(3, clock)
INPUT(4, from_input)
INPUT(5, from_state)
STATUS(6)

int step_at;

float gate(int at) { return from_input_float(step_at + at) + from_state_float(at); }

float next_state(int i) {
    int row = i / width * width;
    switch (CELL) {
    case CELL_LSTM: {
        int at = i + 3 * row;
        float added = sigmoid(gate(at)) * tanh_of(gate(at + 2 * width));
        float value = sigmoid(gate(at + width)) * cell_float(i) + added;
        cell_store(i, value);
        return sigmoid(gate(at + 3 * width)) * tanh_of(value);
    }
    case CELL_GRU: {
        int at = i + 2 * row, third = at + 2 * width;
        float reset = sigmoid(gate(at)), kept = sigmoid(gate(at + width));
        float value = tanh_of(from_input_float(step_at + third) + reset * from_state_float(third));
        return value + kept * (state_float(i) - value);
    }
    case CELL_TANH: return tanh_of(gate(i));
    case CELL_RELU: {
        float sum = gate(i);
        return is_nan(sum) ? NAN : max(sum, 0.0);
    }
    case CELL_KEEP: return state_float(i);  // A projection has made it, and it is only stored.
    }
    return 0.0;
}

void main() {
    int i = THREAD_INDEX;
    if (i >= count) return;
    int now = clock_int(i);
    step_at = now * input_pitch;
    float value = next_state(i);
    state_store(i, value);
    if (states_encoding != ABSENT) states_store(now * states_pitch + i, value);
    clock_store(i, now + direction);
}
