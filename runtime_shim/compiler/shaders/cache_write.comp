#version 450
// What a decoder's layer does between its projections and its attention: it writes the new keys and
// values into their caches. With ROTATES, it first turns the keys by the rotary embedding, and the
// threads after `key_count` turn the queries.
//
// A row is DEPTH neighbouring elements. There are two lists of axes over the rows:
//   RANK axes with the strides of (key and value, cosine and sine, place, offset)
//   QUERY_RANK axes with those of (query, cosine and sine, rotated)
#define ARGUMENTS int count; int key_count; int first_place; int cache_size; \
    int value_call; int query_call;
#include "common.glsl"

layout(local_size_x = 64) in;
layout(constant_id = 8) const int RANK = 1;
layout(constant_id = 9) const int QUERY_RANK = 1;
layout(constant_id = 10) const int DEPTH = 64;
layout(constant_id = 11) const bool ROTATES = false;

OUTPUT(0, keys)
OUTPUT(1, values)
OUTPUT(2, old_keys)  // Given only if no two threads can write one element.
OUTPUT(3, old_values)
OUTPUT(4, rotated)
INPUT(5, key)
INPUT(6, value)
INPUT(7, query)
INPUT(8, cosine)
INPUT(9, sine)
INPUT(10, offset)
STATUS(11)

int partner(int d) { return d < DEPTH / 2 ? d + DEPTH / 2 : d - DEPTH / 2; }

float turned(float x, float other, int table, int d) {
    return x * cosine_float(table + d) + (d < DEPTH / 2 ? -other : other) * sine_float(table + d);
}

void main() {
    int i = THREAD_INDEX, d = i % DEPTH;
    if (i >= count) return;
    if (ROTATES && i >= key_count) {
        ivec4 at = locate((i - key_count) / DEPTH, RANK, QUERY_RANK);
        current_call = query_call;
        rotated_store(at.z + d, turned(query_float(at.x + d), query_float(at.x + partner(d)), at.y, d));
        return;
    }
    ivec4 at = locate(i / DEPTH, 0, RANK);
    int jump = offset_int(at.w), address = first_place + at.z + d + jump;
    if (jump == INT_MIN || uint(address) >= uint(cache_size)) return;
    if (old_keys_encoding != ABSENT) {
        old_keys_store(i, keys_float(address));
        old_values_store(i, values_float(address));
    }
    float x = key_float(at.x + d);
    keys_replace(address, ROTATES ? turned(x, key_float(at.x + partner(d)), at.y, d) : x);
    current_call = value_call;
    values_replace(address, value_float(at.x + d));
}
