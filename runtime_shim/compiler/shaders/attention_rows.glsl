// What a row of attention, which is one query of one head, makes of its products with the keys.
//
// A row sees the keys from `first` to `last`. Their scores are scaled, capped, and then masked by
// `bias`, which is added or boolean. A `sink` is one more score, which has no value. A dispatch has
// `keys` keys, from `key_start` on.
//
// The axes are listed twice: with the strides of (result, query, key, value), and then with those of
// (bias, first, last, sink).
#include "softmax.glsl"

layout(constant_id = 8) const int RANK = 1;
layout(constant_id = 9) const bool CAPPED = false;

ivec4 tensors_at(int row) { return locate(row, 0, RANK); }
ivec4 modifiers_at(int row) { return locate(row, RANK, RANK); }

// The first key that the row sees, and one past the last. Without any, it is NO_KEYS.
const ivec2 NO_KEYS = ivec2(INT_MAX, 0);
ivec2 range_at(ivec4 at) {
    ivec2 range = ivec2(0, keys);
    int end = key_start + keys;
    if (first_encoding != ABSENT) range.x = clamp(first_int(at.y), key_start, end) - key_start;
    if (last_encoding != ABSENT) {
        range.y = clamp(last_int(at.z), key_start - 1, end - 1) + 1 - key_start;
    }
    return range.x < range.y ? range : NO_KEYS;
}

ivec2 joined(ivec2 a, ivec2 b) { return ivec2(min(a.x, b.x), max(a.y, b.y)); }

// Export writes `masked_fill` with a number this low as a bias. Such a bias takes the score's place,
// which equals the sum for a finite score, and hides a NaN as the fill does.
const float REPLACES = -1e30;

float score_of(float product, int key, ivec2 range, int bias_at) {
    float score = product * scale;
    bool is_seen = key >= range.x && key < range.y;
    if (CAPPED) score = cap * tanh_of(score / cap);
    if (bias_encoding != ABSENT) {
        float bias = bias_float(bias_at + min(key, keys - 1) * bias_stride);
        uint hiding = holds_floats(bias_encoding) ? MINUS_INF_BITS : 0u;
        is_seen = is_seen && floatBitsToUint(bias) != hiding;
        if (holds_floats(bias_encoding)) score = bias <= REPLACES ? bias : score + bias;
    }
    return is_seen ? finite_score(score) : HIDDEN;
}

float row_normaliser(float top, float total, int sink_at) {
    return normaliser(top, total, sink_encoding != ABSENT, sink_float(sink_at), unseen);
}
