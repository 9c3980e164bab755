#version 450
// result[i] = the row of the quantised table `b` that index[i] names. A table too large to bind is
// taken some panels at a time, so a row outside these is left for another dispatch.
#define ARGUMENTS int count; int first_row; int rows; int panel_words; int scale_stride;
#include "common.glsl"

layout(local_size_x = 64) in;
layout(constant_id = 8) const int GROUP = 0;
layout(constant_id = 9) const int BITS = 0;

OUTPUT(0, result)
INPUT(1, index)
INPUT(2, b)
INPUT(3, scales)
STATUS(4)

// The decoder works on vectors, and the compiler drops the column that nothing reads.
#define Columns vec2
#define Words uvec2
const int WIDTH = 2, PANEL = 16, own_bits = BITS;
Words load_b(int at, int ahead) { return Words(b_word(at + ahead << word_shift(b_encoding))); }
Words load_scales(int at) { return Words(scales_word(at)); }
#include "blocks.glsl"

void main() {
    int i = THREAD_INDEX;
    if (i >= count) return;
    ivec4 at = locate(i, 0, 2);
    int row = index_int(at.y), k = at.z;
    if (row < first_row || row - first_row >= rows) return;
    int panel = (row - first_row) / PANEL, column = row % PANEL;
    Place place = Place(panel * panel_words + column, panel * PANEL * scale_stride + column);
    Packed packed = load_packed(place, k & -8, place.b + (k >> word_shift(b_encoding)) * PANEL, 0);
    Scaling scaling = scaling_in(load_header(place, k), k);
    result_store(at.x, weight_in(from_phase(packed, phase_of(k, 8)), k & 7, scaling).x);
}
