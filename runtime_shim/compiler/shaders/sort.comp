#version 450
// One pass of a merge sort. A row of `size` keys is made of sorted runs of `run`. Each `ways` runs in
// turn become one, of which only the first `kept` elements are stored.
//
// A thread takes one element, and finds its place by a binary search of each other run. Of equal keys,
// those of earlier runs come first, which makes the sort stable.
//
// The axes' strides are those of (sorted keys and indices, keys, indices).
#define ARGUMENTS int count; int size; int run; int ways; int kept; int key_stride; int descending;
#include "common.glsl"

layout(local_size_x = 64) in;
layout(constant_id = 8) const int RANK = 1;

OUTPUT(0, sorted_keys)
OUTPUT(1, sorted_indices)
INPUT(2, keys)
INPUT(3, indices)
STATUS(4)

// An integer that is lower for a key that comes earlier. NaN is larger than any number.
int order_of(int i) {
    int order = keys_int(i);
    if (holds_floats(keys_encoding)) {
        float key = keys_float(i);
        int magnitude = floatBitsToInt(key) & INT_MAX;
        order = is_nan(key) ? INT_MAX : floatBitsToInt(key) < 0 ? -magnitude : magnitude;
    }
    return descending != 0 ? ~order : order;
}

void main() {
    int i = THREAD_INDEX;
    if (i >= count) return;
    int row = i / size, column = i - row * size, own = column / run, group = own / ways;
    ivec4 at = locate(row, 0, RANK);
    int source = at.y + column * key_stride, mine = order_of(source), place = column - own * run;
    int end = min((group + 1) * ways * run, size);
    for (int start = group * ways * run; start < end && place < kept; start += run) {
        if (start == own * run) continue;
        // Once `kept` elements come before this one, it does not matter how many more do.
        int low = start, high = min(start + min(run, kept - place), end);
        do {
            int middle = low + ((high - low) >> 1), theirs = order_of(at.y + middle * key_stride);
            if (theirs < mine || (theirs == mine && start < column)) low = middle + 1;
            else high = middle;
        } while (low < high);
        place += low - start;
    }
    if (place >= kept) return;
    int target = at.x + group * kept + place;
    if (holds_floats(keys_encoding)) sorted_keys_store(target, keys_float(source));
    else sorted_keys_store(target, keys_int(source));
    sorted_indices_store(target, indices_int(at.z + column));
}
