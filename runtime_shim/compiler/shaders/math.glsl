// Float functions with PyTorch's results where GLSL's are undefined, inexact or missing.

const float PI = 3.14159265358979, LN2 = 0.693147180559945;

// Mesa 22 miscompiles a merge of two words under a constant mask on CPUs with AVX-512, so this
// flips the sign where it differs.
float with_sign(float size, float of) {
    int bits = floatBitsToInt(size);
    return intBitsToFloat((bits < 0) != (floatBitsToInt(of) < 0) ? bits ^ INT_MIN : bits);
}

float max_or_nan(float a, float b) { return is_nan(a) || is_nan(b) ? NAN : max(a, b); }
float min_or_nan(float a, float b) { return is_nan(a) || is_nan(b) ? NAN : min(a, b); }
float clamp_or_nan(float x, float low, float high) {
    return min_or_nan(max_or_nan(x, low), high);
}

// a - n b without rounding the product. Both factors are split into halves.
float minus_multiple(float a, float n, float b) {
    float n1 = round_mantissa(n, 12), b1 = round_mantissa(b, 12);
    precise float n2 = n - n1, b2 = b - b1;
    precise float rest = (((a - n1 * b1) - n1 * b2) - n2 * b1) - n2 * b2;
    return rest;
}

// Vulkan lets a / b be 2.5 ULP off, so that trunc(x / x) may be 0. One step on the exact remainder
// gives the nearest float. Operands near either end of the range are scaled to keep it exact.
float divide(float a, float b) {
    const float BIG = 18446744073709551616.0;  // 2^64
    float least = min(abs(a), abs(b)), most = max(abs(a), abs(b));
    float scale = least < 1.0 / BIG ? BIG : most > BIG ? 1.0 / 4294967296.0 : 1.0;
    precise float top = a * scale, bottom = b * scale;
    precise float rough = top / bottom;
    precise float fine = rough + minus_multiple(top, rough, bottom) / bottom;
    return rough == 0.0 || is_nan(fine) || is_inf(fine) ? rough : fine;
}

float exp_of(float x) {
    float y = exp(clamp(x, -87.3, 88.0)) * (x > 88.0 ? 1.0 + (x - 88.0) * (x - 86.0) / 2.0 : 1.0);
    return is_nan(x) ? NAN : x > 88.72 ? INF : x < -87.3 ? 0.0 : y;
}

float expm1_of(float x) {
    float series = 1.0;
    [[unroll]] for (int n = 8; n > 1; n--) series = 1.0 + series * x * (1.0 / n);
    return abs(x) < 0.35 ? x * series : exp_of(x) - 1.0;
}

// log(1 + f) for small f, as 2 atanh(s) with s = f / (2 + f). Its first term, 2s, is written as
// f - s f, so that the error of the division hardly counts.
float log_near_one(float f) {
    float s = f / (2.0 + f), series = 0.0;
    [[unroll]] for (int n = 11; n > 1; n -= 2) series = (series + 2.0 / n) * s * s;
    return f - s * (f - series);
}

// Vulkan promises log only to 3 ULP, or 2^-21 near 1. This one is exact at the powers of its base.
// `of_two` is the logarithm of 2 in two parts, the first short, and `of_e` is that of e.
float logarithm_of(float x, vec2 of_two, float of_e) {
    bool is_tiny = x < 1e-30;  // A device may keep subnormals, which have no exponent to read.
    int bits = floatBitsToInt(is_tiny ? x * 16777216.0 : x);
    int exponent = (bits - floatBitsToInt(0.70710678)) >> 23;
    float small = log_near_one(intBitsToFloat(bits - (exponent << 23)) - 1.0);
    float twos = float(is_tiny ? exponent - 24 : exponent);
    precise float y = twos * of_two.x + (twos * of_two.y + small * of_e);
    return is_nan(x) || x < 0.0 ? NAN : x == 0.0 ? -INF : is_inf(x) ? INF : y;
}

float log_of(float x) { return logarithm_of(x, vec2(0.693145751953125, 1.42860682e-6), 1.0); }
float log2_of(float x) { return logarithm_of(x, vec2(1.0, 0.0), 1.0 / LN2); }
float log10_of(float x) { return logarithm_of(x, vec2(0.301025390625, 4.60503898e-6), 0.434294482); }
float log1p_of(float x) { return abs(x) < 0.3 ? log_near_one(x) : log_of(1.0 + x); }

// Refined like divide(), so that the root of a square is whole.
float sqrt_of(float x) {
    precise float rough = sqrt(x);
    precise float fine = rough + minus_multiple(x, rough, rough) * 0.5 / rough;
    return x < 0.0 ? NAN : x < 1e-23 || is_nan(fine) || is_inf(fine) ? rough : fine;
}

// Even 1 / 1 may be inexact, and this and tanh_of() must end at 1 and never pass it.
float sigmoid(float x) {
    float divisor = 1.0 + exp_of(-x);
    return divisor == 1.0 ? 1.0 : 1.0 / divisor;
}

// The built-in gives NaN for large arguments on Mali, AMD and MoltenVK.
float tanh_of(float x) {
    float e = expm1_of(2.0 * min(abs(x), 20.0));
    return is_nan(x) ? NAN : with_sign(abs(x) > 9.0 ? 1.0 : min(e / (e + 2.0), 1.0), x);
}

// The fraction of a turn in |x| radians, in 64 bits, for |x| from 0.5 up. Integers are exact at
// any size, and a compiler cannot merge their terms as it may those of floats.
uvec2 turns_in(float x) {
    // The bits of 1 / (2 pi). Those that only make whole turns at x's exponent are skipped.
    const uint bits[8] = {0u,          0x28be60dbu, 0x9391054au, 0x7f09d5f4u,
                          0x7d4d3770u, 0x36d8a566u, 0x4f10e410u, 0x7f9458eau};
    uint skipped = (floatBitsToUint(x) >> 23 & 255u) - 118u, shift = skipped & 31u;
    uvec4 words = uvec4(bits[0], bits[1], bits[2], bits[3]);
    [[unroll]] for (uint n = 1u; n < 5u; n++) {
        words = skipped >= 32u * n ? uvec4(words.yzw, bits[n + 3u]) : words;
    }
    uvec3 window = words.xyz << shift | words.yzw >> 1 >> (31u - shift), high, low;
    umulExtended(window, uvec3((floatBitsToUint(x) & 0x7fffffu) + 0x800000u), high, low);
    uint lower = low.y + high.z;
    return uvec2(low.x + high.y + uint(lower < low.y), lower);
}

// Vulkan promises sin and cos only to 2^-11, and only within one turn. This is sin(x + q pi/2).
float sine(float x, int quarters) {
    uvec2 turns = turns_in(x);
    uint nearest = (turns.x + (1u << 29)) >> 30;
    turns.x -= nearest << 30;
    bool is_short = int(turns.x) < 0, is_small = abs(x) < PI / 4.0;
    vec2 rest = vec2(is_short ? ~turns : turns);
    float r = (rest.x + rest.y * (1.0 / 4294967296.0)) * (PI / 2147483648.0);
    r = is_small ? x : is_short != (x < 0.0) ? -r : r;
    int quadrant = (is_small ? 0 : x < 0.0 ? -int(nearest) : int(nearest)) + quarters;
    float square = r * r, odd = 1.0, even = 1.0;
    [[unroll]] for (int k = 10; k > 0; k -= 2) {
        odd = 1.0 - odd * square * (1.0 / (k * (k + 1)));
        even = 1.0 - even * square * (1.0 / (k * (k - 1)));
    }
    float y = (quadrant & 1) == 0 ? r * odd : even;
    return is_nan(x) || is_inf(x) ? NAN : (quadrant & 2) == 0 ? y : -y;
}

float atan_of(float x) {
    float t = abs(x), base = 0.0;
    if (t > 2.414213562) {
        base = PI / 2.0, t = -1.0 / t;
    } else if (t > 0.414213562) {
        base = PI / 4.0, t = (t - 1.0) / (t + 1.0);
    }
    float series = 0.0;
    [[unroll]] for (int n = 17; n > 0; n -= 2) series = 1.0 / n - series * t * t;
    return with_sign(base + t * series, x);
}

float atan2_of(float y, float x) {
    float slope = y == 0.0 && !is_nan(x) ? 0.0 : is_inf(x) && is_inf(y) ? 1.0 : abs(y / x);
    float angle = atan_of(slope);
    return with_sign(floatBitsToInt(x) < 0 ? PI - angle : angle, y);
}

float asinh_of(float x) {
    float t = abs(x);
    float y = t > 1e8 ? log_of(t) + LN2 : log1p_of(t + t * t / (1.0 + sqrt(1.0 + t * t)));
    return with_sign(y, x);
}

float acosh_of(float x) {
    if (x < 1.0) return NAN;
    return x > 1e8 ? log_of(x) + LN2 : log1p_of(x - 1.0 + sqrt((x - 1.0) * (x + 1.0)));
}

// For x >= 0, erfc(x) exp(x^2) / t is smooth in t = 2 / (2 + x). This is its least-squares fit
// at Chebyshev nodes, within 4e-9 up to x = 10.5.
float erfc_of(float x) {
    const float fit[11] = {3.58510715e-05, -2.5474801e-05, -0.000296535851, 0.000417975533,
                           0.00153093749,  -0.00323858253, -0.0107527122,   0.0182209739,
                           0.139735871,    0.343580346,    0.510791355};
    float t = 2.0 / (2.0 + abs(x)), sum = 0.0;
    [[unroll]] for (int n = 0; n < 11; n++) sum = sum * (2.0 * t - 1.0) + fit[n];
    float tail = t * sum * exp_of(-x * x);
    return x < 0.0 ? 2.0 - tail : tail;
}

float erf_of(float x) {
    float series = 0.0;
    [[unroll]] for (int n = 6; n >= 0; n--) series = 1.0 / (2 * n + 1) - series * x * x / (n + 1);
    return abs(x) < 0.5 ? 1.128379167 * x * series : with_sign(1.0 - erfc_of(abs(x)), x);
}

float pow_of(float x, float y) {
    if (y == 0.0 || x == 1.0 || (x == -1.0 && is_inf(y))) return 1.0;
    bool whole = y == trunc(y), odd = whole && abs(y) < 16777216.0 && (int(y) & 1) == 1;
    if (x < 0.0 && !whole && !is_inf(x)) return NAN;
    float size = exp_of(y * log_of(abs(x)));
    // By squaring, so that 2 ** 30 is exact. A long run of squares magnifies a fraction's error.
    if (whole && abs(y) < (x == trunc(x) ? 128.0 : 16.0)) {
        float power = abs(x), product = 1.0;
        [[unroll]] for (int bit = 1; bit < 128; bit *= 2) {
            product *= (int(abs(y)) & bit) != 0 ? power : 1.0;
            power *= power;
        }
        size = y < 0.0 ? divide(1.0, product) : product;
    }
    return odd ? with_sign(size, x) : size;
}

// C's fmod: the result has the sign of a.
float fmod_of(float a, float b) {
    if (is_nan(a) || is_nan(b) || is_inf(a) || b == 0.0) return NAN;
    float rest = abs(a), step = abs(b);
    if (rest < step) return a;
    [[unroll]] for (int pass = 0; pass < 2; pass++) {
        rest = minus_multiple(rest, floor(divide(rest, step)), step);
    }
    rest += rest < 0.0 ? step : 0.0;
    return with_sign(rest >= step ? rest - step : rest, a);
}

// Python's %: the result has the sign of b.
float remainder_of(float a, float b) {
    float rest = fmod_of(a, b);
    return rest != 0.0 && (rest < 0.0) != (b < 0.0) ? rest + b : rest;
}

float floor_divide(float a, float b) {
    if (b == 0.0) return a / b;
    float rest = fmod_of(a, b), quotient = roundEven(divide(a - rest, b));
    return rest != 0.0 && (rest < 0.0) != (b < 0.0) ? quotient - 1.0 : quotient;
}

float gelu(float x) { return 0.5 * x * erfc_of(-0.7071067812 * x); }
float gelu_tanh(float x) { return x * sigmoid(1.595769122 * (x + 0.044715 * x * x * x)); }
float hardsigmoid(float x) { return clamp_or_nan((x + 3.0) * (1.0 / 6.0), 0.0, 1.0); }
