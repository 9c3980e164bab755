// What the kernels for GPUs share: operands, their loads, and a workgroup's task.
//
// Each `shared_rows` rows in turn have the same keys and values. A workgroup takes a
// block of such rows. With `parts`, it takes only one part of the keys that they see, of at least
// `least_keys`, and `result` gets for attend_merge VALUE_DEPTH weighted sums, their total weight and
// the largest score.
#define ARGUMENTS int shared_rows; int keys; int key_start; int parts; int least_keys; \
    int key_stride; int value_stride; int bias_stride; int query_step; int key_step; \
    int value_step; float scale; float cap; float unseen;
#include "common.glsl"
#include "math.glsl"
#include "quads.glsl"

layout(constant_id = 10) const int DEPTH = 64;
layout(constant_id = 11) const int VALUE_DEPTH = 64;
layout(constant_id = 12) const bool QUERY_ALIGNED = false;
layout(constant_id = 13) const bool KEY_ALIGNED = false;
layout(constant_id = 14) const bool VALUE_ALIGNED = false;

OUTPUT(0, result)
INPUT(1, query)
INPUT(2, key)
INPUT(3, value)
INPUT(4, bias)
INPUT(5, first)
INPUT(6, last)
INPUT(7, sink)
STATUS(8)
#include "attention_rows.glsl"

// Elements 4 * quad to 4 * quad + 3 of the head at `at`, with zeros past its end. In an aligned
// operand they are one load.
#define QUADS(n, name, aligned, depth)                                                           \
    QUAD_INPUT(n, name)                                                                          \
    vec4 name##_quad(int at, int quad) {                                                         \
        vec4 loaded;                                                                             \
        if (aligned) {                                                                           \
            loaded = name##_four(at + 4 * min(quad, depth / 4 - 1));                             \
            return quad < depth / 4 ? loaded : vec4(0.0);                                        \
        }                                                                                        \
        [[unroll]] for (int d = 0; d < 4; d++) {                                                 \
            loaded[d] = name##_float(at + min(4 * quad + d, depth - 1) * name##_step);           \
        }                                                                                        \
        return mix(vec4(0.0), loaded, lessThan(4 * quad + ivec4(0, 1, 2, 3), ivec4(depth)));     \
    }
QUADS(1, query, QUERY_ALIGNED, DEPTH)
QUADS(2, key, KEY_ALIGNED, DEPTH)
QUADS(3, value, VALUE_ALIGNED, VALUE_DEPTH)

int first_row, last_row, part;

// False for a workgroup that only fills the grid. Later rows, which see more keys, start first.
bool find_task(int block_rows) {
    int each = max(parts, 1), blocks = (shared_rows + block_rows - 1) / block_rows;
    int task = launch.x - 1 - group_index(), block = task / each, shared_by = block / blocks;
    part = task - block * each;
    first_row = shared_by * shared_rows + (block - shared_by * blocks) * block_rows;
    last_row = min(first_row + block_rows, (shared_by + 1) * shared_rows) - 1;
    return task >= 0;
}

// This workgroup's part of its rows' range, in whole steps.
ivec2 part_of(ivec2 range, int step) {
    if (parts <= 1 || range.x >= range.y) return range;
    int size = max((range.y - range.x + parts - 1) / parts, least_keys);
    size = (size + step - 1) / step * step;
    int start = range.x + part * size;
    return ivec2(start, min(start + size, range.y));
}

int result_start(int row) { return tensors_at(row).x + part * (VALUE_DEPTH + 2); }

// What scales the row's sums. One of its threads `leads`, and stores what a merge needs.
float finish_row(int row, float top, float total, bool leads) {
    if (parts == 0) return row_normaliser(top, total, modifiers_at(row).w);
    [[unroll]] for (int i = 0; i < 2; i++) {
        if (leads) result_store(result_start(row) + VALUE_DEPTH + i, i == 0 ? total : top);
    }
    return 1.0;
}
