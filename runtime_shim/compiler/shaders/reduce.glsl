// Each team reduces one line of `steps` elements, and has no more members than that. With SCAN, a
// team is one thread, which stores every partial result.
#define ARGUMENTS int count; int steps; int source_stride; int result_stride; float divisor;
#include "common.glsl"
#include "math.glsl"

layout(local_size_x = 64) in;
layout(constant_id = 8) const int RANK = 1;
layout(constant_id = 9) const int REDUCE = 0;
layout(constant_id = 10) const bool SCAN = false;

OUTPUT(0, result)
INPUT(1, source)
STATUS(2)
const bool WIDE = result_encoding == I64;
#include "integers.glsl"
#include "combine.glsl"
#include "team.glsl"

float divided(float total) { return divisor == 1.0 ? total : divide(total, divisor); }

#define REDUCE_LINE(type, load, finish)                                                          \
    type total = load(at.y + member * read_step);                                                \
    for (int k = member + TEAM; k < last; k += TEAM) {                                           \
        if (SCAN) result_store(at.x + (k - 1) * write_step, total);                              \
        total = combine(total, load(at.y + k * read_step));                                      \
    }                                                                                            \
    TEAM_FOLD(total, combine)                                                                    \
    if (member == 0 && line < count) result_store(at.x + (last - 1) * write_step, finish);

void main() {
    int line = team_index(), member = team_member();
    if (TEAM == 1 && line >= count) return;
    ivec4 at = locate(min(line, count - 1), 0, RANK);
    int last = steps, read_step = source_stride, write_step = result_stride;
    if (holds_floats(result_encoding)) {
        REDUCE_LINE(float, source_float, divided(total))
    } else {
        REDUCE_LINE(int, source_int, total)
    }
}
