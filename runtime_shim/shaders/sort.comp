#version 450
// One stage of a bitonic network over contiguous rows. Every comparison puts the earlier element
// first, so a row needs no padding to a power of two. Ties go by index, which makes it stable.
#define ARGUMENTS int count; int size; int partner_mask; int descending;
#include "common.glsl"

layout(local_size_x = 64) in;

OUTPUT(0, keys)
OUTPUT(1, indices)
STATUS(2)

// An integer that orders as the key does, with NaN above everything.
int rank_of(int i) {
    if (!holds_floats(keys_encoding)) return keys_int(i);
    float key = keys_float(i);
    int magnitude = floatBitsToInt(key) & INT_MAX;
    return is_nan(key) ? INT_MAX : floatBitsToInt(key) < 0 ? -magnitude : magnitude;
}

void main() {
    int i = THREAD_INDEX;
    if (i >= count) return;
    int column = i % size, partner = column ^ partner_mask;
    if (partner <= column || partner >= size) return;
    int j = i + partner - column, mine = rank_of(i), theirs = rank_of(j);
    int my_index = indices_int(i), their_index = indices_int(j);
    if (mine == theirs ? my_index < their_index : (mine < theirs) != (descending != 0)) return;
    uint key = keys_word(i);
    keys_words[keys_base() + i] = keys_word(j);
    keys_words[keys_base() + j] = key;
    indices_store(i, their_index);
    indices_store(j, my_index);
}
