#version 450
// result = window[place + offset]. A source too large to bind is taken a window at a time, so an
// address outside this one is left for another dispatch.
#define ARGUMENTS int count; int window_size;
#include "common.glsl"

layout(local_size_x = 64) in;
layout(constant_id = 8) const int RANK = 1;

OUTPUT(0, result)
INPUT(1, place)
INPUT(2, offset)
INPUT(3, window)
STATUS(4)

void main() {
    int i = THREAD_INDEX;
    if (i >= count) return;
    ivec4 at = locate(i, 0, RANK);
    int jump = offset_int(at.z), address = place_int(at.y) + jump;
    if (jump == INT_MIN || uint(address) >= uint(window_size)) return;
    if (holds_floats(result_encoding)) result_store(at.x, window_float(address));
    else result_store(at.x, window_int(address));
}
