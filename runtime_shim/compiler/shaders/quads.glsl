// Four neighbouring floats in one load or store. They must start on a multiple of four.

vec4 four_halves(int encoding, uvec2 words) {
    if (encoding == F16) return vec4(halves_in(words.x), halves_in(words.y));
    return uintBitsToFloat(uvec4(words << 16, words & 0xffff0000u).xzyw);
}

#define QUAD_INPUT(n, name)                                                                      \
    layout(binding = n + 1, std430) readonly buffer name##_by_four { vec4 name##_fours[]; };     \
    layout(binding = n + 1, std430) readonly buffer name##_by_two { uvec2 name##_twos[]; };      \
    vec4 name##_four(int at) {                                                                   \
        int i = (name##_base() + at) >> 2;                                                       \
        if (name##_encoding == F32) return name##_fours[i];                                      \
        return four_halves(name##_encoding, name##_twos[i]);                                     \
    }

#define QUAD_OUTPUT(n, name)                                                                     \
    layout(binding = n + 1, std430) buffer name##_by_four { vec4 name##_fours[]; };              \
    layout(binding = n + 1, std430) buffer name##_by_two { uvec2 name##_twos[]; };               \
    void name##_store_four(int at, vec4 x) {                                                     \
        int i = (name##_base() + at) >> 2;                                                       \
        if (name##_encoding == F32) name##_fours[i] = x;                                         \
        else name##_twos[i] = uvec2(checked_half(x.x) | checked_half(x.y) << 16,                 \
                                    checked_half(x.z) | checked_half(x.w) << 16);                \
    }
