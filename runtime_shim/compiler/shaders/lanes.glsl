// Fast loads for drivers that run a workgroup of eight as the lanes of one SIMD register.
//
// There a load whose address differs by lane is eight tested scalar loads, and every descriptor
// load is bounds-checked. Loads from one device address for all lanes are plain, and the compiler
// merges eight of them, chosen by lane, into one vector load.
//
// Such a load happens even when no lane is active, and a loop that tests at the top runs its body
// once more in that state. So a loop must test at the bottom, or clamp its addresses.

layout(local_size_x = 8) in;
layout(buffer_reference, buffer_reference_align = 4, std430) readonly buffer Memory {
    uint words[];
};
layout(buffer_reference, buffer_reference_align = 16, std430) readonly buffer Vectors {
    uvec4 words[];
};
#define Cursor uint64_t

Cursor address_of(int operand) { return packUint2x32(uvec2(operands[operand].yz)); }

Cursor cursor_at(Cursor start, int word) { return start + uint64_t(int64_t(word) * 4l); }
uint word_at(Cursor at, int ahead) { return Memory(at).words[ahead]; }

// Lane i gets word `ahead + i`.
uint lane_word(Cursor at, int ahead) {
    uvec4 low = Vectors(at).words[ahead >> 2], high = Vectors(at).words[(ahead >> 2) + 1];
    uint lane = gl_SubgroupInvocationID;
    uvec4 four = mix(low, high, bvec4(lane >= 4u));
    uvec2 two = mix(four.xy, four.zw, bvec2((lane & 2u) != 0u));
    return mix(two.x, two.y, (lane & 1u) != 0u);
}

float lane_float(Cursor at, int ahead) { return uintBitsToFloat(lane_word(at, ahead)); }
