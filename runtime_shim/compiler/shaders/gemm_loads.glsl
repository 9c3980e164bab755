// 128-bit loads of a product's operands. Loading and unpacking are apart, so that a kernel can do
// other work while it waits for memory.

layout(constant_id = 17) const bool ALIGNED = false;  // Every step of a starts on a multiple of 4.

layout(binding = 2, std430) readonly buffer a_vector_buffer { uvec4 a_vectors[]; };
layout(binding = 2, std430) readonly buffer a_pair_buffer { uvec2 a_pairs[]; };
layout(binding = 3, std430) readonly buffer b_vector_buffer { uvec4 b_vectors[]; };
layout(binding = 9, std430) readonly buffer b1_vector_buffer { uvec4 b1_vectors[]; };
layout(binding = 13, std430) readonly buffer b2_vector_buffer { uvec4 b2_vectors[]; };
layout(binding = 6, std430) readonly buffer scale_vector_buffer { uvec4 scale_vectors[]; };
layout(binding = 11, std430) readonly buffer scale1_vector_buffer { uvec4 scale1_vectors[]; };
layout(binding = 15, std430) readonly buffer scale2_vector_buffer { uvec4 scale2_vectors[]; };

// Four values of a, from `at + ahead`. Both are multiples of four.
uvec4 load_a(int at, int ahead) {
    int i = ((a_base() + at) >> 2) + (ahead >> 2);
    return a_encoding == F32 ? a_vectors[i] : a_pairs[i].xyxy;
}

vec4 unpack_a(uvec4 loaded) {
    if (a_encoding == F32) return uintBitsToFloat(loaded);
    if (a_encoding == F16) return vec4(halves_in(loaded.x), halves_in(loaded.y));
    return uintBitsToFloat(loaded.xxyy << uvec4(16, 0, 16, 0) & 0xffff0000u);
}

// A word for each of four columns, from word `at + ahead`. Both are multiples of four.
uvec4 load_b(int at, int ahead) {
    int i = (at >> 2) + (ahead >> 2);
    return OWN(b_vectors[i], b1_vectors[i], b2_vectors[i]);
}

uvec4 load_scales(int at) {
    int i = (OWN(scales_base(), scales1_base(), scales2_base()) + at) >> 2;
    return OWN(scale_vectors[i], scale1_vectors[i], scale2_vectors[i]);
}

#define Columns vec4
#define Words uvec4
const int WIDTH = 4;
#include "blocks.glsl"
