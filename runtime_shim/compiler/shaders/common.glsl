// What every kernel shares: its parameters, its operands, and strided indexing.
//
// Before including this, a shader defines ARGUMENTS as its own int and float parameters. It then
// declares operands with INPUT and OUTPUT, and STATUS with the next number. build.py lists
// arguments, operands and specialisation constants in the manifest, so that Python passes all three
// by name.

#extension GL_EXT_control_flow_attributes : require
#extension GL_EXT_shader_16bit_storage : require

// One axis of an iteration space: (size, magic, shift) and the strides of up to four operands.
struct Axis {
    ivec4 extent;
    ivec4 strides;
};

layout(binding = 0, std140) uniform Parameters {
    ivec4 launch;              // workgroups in all, along x, along y; the call, for error reports
    ivec4 operands[OPERANDS];  // first element; device address, low and high
#ifdef CHAIN_LINKS
    ivec4 links[CHAIN_LINKS];  // the bits of three numbers; the call
#endif
    ARGUMENTS
    Axis axes[16];
};

// How an operand's elements are held. These match Encoding in packing.py.
const int ABSENT = 0;
const int F32 = 1, F16 = 2, BF16 = 3, FLOAT_SCALAR = 4;
const int I32 = 5, I64 = 6, BOOL = 7, I8 = 8, U8 = 9;  // a 32-bit word each
const int PACKED_I8 = 10, PACKED_U8 = 11, PACKED_I4 = 12, INT_SCALAR = 13, IOTA = 14;

const int INT_MIN = -2147483647 - 1, INT_MAX = 2147483647;
#define INF uintBitsToFloat(0x7f800000u)
#define NAN uintBitsToFloat(0x7fc00000u)

// By the bits, because compilers may assume that isnan() is false.
bool is_nan(float x) { return (floatBitsToUint(x) & 0x7fffffffu) > 0x7f800000u; }
bool is_inf(float x) { return (floatBitsToUint(x) & 0x7fffffffu) == 0x7f800000u; }

bool holds_floats(int encoding) { return encoding <= FLOAT_SCALAR; }

// log2 of the elements in a word.
int word_shift(int encoding) {
    if (encoding == F16 || encoding == BF16) return 1;
    if (encoding == PACKED_I8 || encoding == PACKED_U8) return 2;
    return encoding == PACKED_I4 ? 3 : 0;
}

// Element i of a buffer, given the word that holds it.
int int_in(int encoding, uint word, int i) {
    if (encoding == PACKED_I8) return int(word << (24 - 8 * (i & 3))) >> 24;
    if (encoding == PACKED_U8) return int(word >> (8 * (i & 3)) & 255u);
    if (encoding == PACKED_I4) return int((word ^ 0x88888888u) << (28 - 4 * (i & 7))) >> 28;
    return int(word);
}

// Set on a CPU driver without float16. There, Mesa 22's unpackHalf2x16 crashes or gives nonsense.
layout(constant_id = 63) const bool HALVES_BY_BITS = false;

vec2 halves_in(uint word) {
    if (!HALVES_BY_BITS) return unpackHalf2x16(word);
    uvec2 bits = uvec2(word, word >> 16), size = bits & 0x7fffu;
    uvec2 rebias = (uvec2(greaterThanEqual(size, uvec2(0x7c00u))) + 1u) * (112u << 23);
    vec2 normal = uintBitsToFloat((size << 13) + rebias), subnormal = vec2(size) * exp2(-24.0);
    vec2 value = mix(normal, subnormal, lessThan(size, uvec2(0x400u)));
    return uintBitsToFloat(floatBitsToUint(value) + (bits >> 15 << 31));
}

float float_in(int encoding, uint word, int i) {
    if (encoding == F16) return halves_in(word >> (16 * (i & 1))).x;
    if (encoding == BF16) return uintBitsToFloat(word >> (16 * (i & 1)) << 16);
    return holds_floats(encoding) ? uintBitsToFloat(word) : float(int_in(encoding, word, i));
}

// Round to nearest even, dropping the low bits of the mantissa.
float round_mantissa(float x, int dropped) {
    uint bits = floatBitsToUint(x);
    bits += (1u << (dropped - 1)) - 1u + (bits >> dropped & 1u);
    return is_nan(x) ? NAN : uintBitsToFloat(bits >> dropped << dropped);
}

// packHalf2x16 rounds and overflows as the driver likes, so the bits are made here.
uint half_bits(float x) {
    uint sign = floatBitsToUint(x) >> 16 & 0x8000u;
    float size = round_mantissa(abs(x), 13);
    if (is_nan(x)) return 0x7e00u;
    if (size > 65504.0) return sign | 0x7c00u;
    if (size < 6.103515625e-5) return sign | uint(roundEven(abs(x) * 16777216.0));
    return sign | (floatBitsToUint(size) >> 13) - (112u << 10);
}

// The first failure of a run is kept for the host. The codes match encoder.py.
const uint BAD_INDEX = 1u, OVERFLOW = 2u, ZERO_DIVISION = 3u, HALF_OVERFLOW = 4u;
int current_call = launch.w;  // A fused kernel changes it as it goes from call to call.
void fail(uint code, int value, int limit);
#define STATUS(n)                                                                                \
    layout(binding = n + 1, std430) buffer status_buffer { uint status[4]; };                    \
    void fail(uint code, int value, int limit) {                                                 \
        if (atomicCompSwap(status[0], 0u, code) != 0u) return;                                   \
        status[1] = uint(current_call);                                                          \
        status[2] = uint(value);                                                                 \
        status[3] = uint(limit);                                                                 \
    }

// Set where a half stands for the model's float32, so that an overflow is ours and not the model's.
layout(constant_id = 31) const bool CHECKS_HALVES = false;

uint checked_half(float x) {
    uint bits = half_bits(x);
    if (CHECKS_HALVES) {
        if ((bits & 0x7fffu) == 0x7c00u && !is_inf(x)) fail(HALF_OVERFLOW, floatBitsToInt(x), 0);
    }
    return bits;
}

// Narrow integers wrap, as in PyTorch.
uint int_word(int encoding, int x) {
    if (encoding == BOOL) return uint(x != 0);
    if (encoding == I8) return uint(x << 24 >> 24);
    return encoding == U8 ? uint(x & 255) : uint(x);
}

uint float_word(int encoding, float x) {
    if (encoding == F32) return floatBitsToUint(x);
    if (encoding == BOOL) return uint(x != 0.0 || is_nan(x));
    return int_word(encoding, int(x));
}

// Indices are relative to the operand's first element. A scalar's bits travel in its place, and an
// IOTA's elements are their own indices.
#define OPERAND(n, name, access)                                                                 \
    layout(constant_id = 64 + n) const int name##_encoding = ABSENT;                             \
    layout(binding = n + 1, std430) access buffer name##_buffer { uint name##_words[]; };        \
    int name##_base() { return operands[n].x; }                                                  \
    uint name##_word(int i) {                                                                    \
        if (name##_encoding == ABSENT) return 0u;                                                \
        if (name##_encoding == FLOAT_SCALAR || name##_encoding == INT_SCALAR)                    \
            return uint(name##_base());                                                          \
        if (name##_encoding == IOTA) return uint(name##_base() + i);                             \
        return name##_words[(name##_base() + i) >> word_shift(name##_encoding)];                 \
    }                                                                                            \
    float name##_float(int i) {                                                                  \
        return float_in(name##_encoding, name##_word(i), name##_base() + i);                     \
    }                                                                                            \
    int name##_int(int i) {                                                                      \
        if (holds_floats(name##_encoding)) return int(name##_float(i));                          \
        return int_in(name##_encoding, name##_word(i), name##_base() + i);                       \
    }

#define INPUT(n, name) OPERAND(n, name, readonly)

// Set where the device has 16-bit storage and a result needs it. Otherwise pruning.py removes
// it, and since two halves share a word and may belong to different threads, stores are atomic.
layout(constant_id = 30) const bool HALF_STORAGE = false;

#define OUTPUT(n, name)                                                                          \
    OPERAND(n, name, )                                                                           \
    layout(binding = n + 1, std430) buffer name##_half_buffer { uint16_t name##_halves[]; };     \
    void name##_store(int i, float x) {                                                          \
        i += name##_base();                                                                      \
        if (name##_encoding == F16) {                                                            \
            uint bits = checked_half(x);                                                         \
            if (HALF_STORAGE) {                                                                  \
                name##_halves[i] = uint16_t(bits);                                               \
            } else {                                                                             \
                atomicAnd(name##_words[i >> 1], 0xffff0000u >> (16 * (i & 1)));                  \
                atomicOr(name##_words[i >> 1], bits << (16 * (i & 1)));                          \
            }                                                                                    \
        } else {                                                                                 \
            name##_words[i] = float_word(name##_encoding, x);                                    \
        }                                                                                        \
    }                                                                                            \
    /* For threads that may meet at one element, whose halves a store would mix. */              \
    void name##_replace(int i, float x) {                                                        \
        if (name##_encoding == F16 && !HALF_STORAGE) {                                           \
            i += name##_base();                                                                  \
            uint shift = 16 * (i & 1), bits = checked_half(x) << shift;                          \
            uint seen = atomicOr(name##_words[i >> 1], 0u), old;                                 \
            do {                                                                                 \
                old = seen;                                                                      \
                uint word = old & ~(0xffffu << shift) | bits;                                    \
                seen = atomicCompSwap(name##_words[i >> 1], old, word);                          \
                /* If another thread has just replaced this half, that one counts as later. */   \
            } while (seen != old && ((seen ^ old) >> shift & 0xffffu) == 0u);                    \
        } else {                                                                                 \
            name##_store(i, x);                                                                  \
        }                                                                                        \
    }                                                                                            \
    void name##_store(int i, int x) {                                                            \
        if (holds_floats(name##_encoding)) name##_store(i, float(x));                            \
        else name##_words[name##_base() + i] = int_word(name##_encoding, x);                     \
    }

// A grid axis may be capped, so workgroups are numbered through all three.
int group_index() {
    ivec3 id = ivec3(gl_WorkGroupID);
    return id.x + launch.y * (id.y + launch.z * id.z);
}

// A thread's place in its workgroup. Vulkan does not say which local ids share a subgroup, so a
// shader that defines SUBGROUPS numbers its threads by their lanes. Its pipeline asks for full
// subgroups, without which gl_SubgroupSize may be more than the lanes that run.
#ifdef SUBGROUPS
#define LOCAL_INDEX int(gl_SubgroupID * gl_SubgroupSize + gl_SubgroupInvocationID)
#else
#define LOCAL_INDEX int(gl_LocalInvocationID.x)
#endif
#define THREAD_INDEX (group_index() * int(gl_WorkGroupSize.x) + LOCAL_INDEX)

// The operands' offsets at step i of the row-major space made of `rank` axes from `first`.
// Division is a multiplication by the host's magic number: dividing is slow on every device.
ivec4 locate(int i, int first, int rank) {
    ivec4 offsets = ivec4(0);
    [[unroll]] for (int d = rank - 1; d > 0; d--) {
        ivec4 extent = axes[first + d].extent;
        uint high, low;
        umulExtended(uint(i), uint(extent.y), high, low);
        int outer = int((high + uint(i)) >> extent.z);
        offsets += (i - outer * extent.x) * axes[first + d].strides;
        i = outer;
    }
    return rank > 0 ? offsets + i * axes[first].strides : offsets;
}
