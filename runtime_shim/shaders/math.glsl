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

float exp_of(float x) {
    float y = exp(clamp(x, -87.3, 88.0)) * (x > 88.0 ? 1.0 + (x - 88.0) * (x - 86.0) / 2.0 : 1.0);
    return is_nan(x) ? NAN : x > 88.72 ? INF : x < -87.3 ? 0.0 : y;
}

float expm1_of(float x) {
    float series = 1.0;
    [[unroll]] for (int n = 8; n > 1; n--) series = 1.0 + series * x * (1.0 / n);
    return abs(x) < 0.35 ? x * series : exp_of(x) - 1.0;
}

// log((1 + s) / (1 - s)) for small s.
float log_ratio(float s) {
    float series = 0.0;
    [[unroll]] for (int n = 11; n > 0; n -= 2) series = series * s * s + 2.0 / n;
    return s * series;
}

float log_of(float x) {
    if (is_nan(x) || x < 0.0) return NAN;
    if (x == 0.0 || is_inf(x)) return x == 0.0 ? -INF : INF;
    return abs(x - 1.0) < 0.3 ? log_ratio((x - 1.0) / (x + 1.0)) : log(x);
}

float log1p_of(float x) { return abs(x) < 0.3 ? log_ratio(x / (x + 2.0)) : log_of(1.0 + x); }
float sqrt_of(float x) { return x < 0.0 ? NAN : sqrt(x); }
float sigmoid(float x) { return 1.0 / (1.0 + exp_of(-x)); }

// The built-in gives NaN for large arguments on Mali, AMD and MoltenVK.
float tanh_of(float x) {
    float e = expm1_of(2.0 * min(abs(x), 20.0));
    return is_nan(x) ? NAN : with_sign(e / (e + 2.0), x);
}

// Vulkan promises sin and cos only to 2^-11, and only within one turn. This is sin(x + q pi/2).
float sine(float x, int quarters) {
    float n = roundEven(x * (2.0 / PI));
    precise float r = fma(-n, 1.5703125, x);  // pi/2 in three parts, the first two short
    r = fma(-n, 4.837512969970703125e-4, r);
    r = fma(-n, 7.54978995489188e-8, r);
    int quadrant = int(n - 4.0 * floor(n * 0.25)) + quarters;
    float square = min(r * r, 1.0), odd = 1.0, even = 1.0;
    [[unroll]] for (int k = 10; k > 0; k -= 2) {
        odd = 1.0 - odd * square * (1.0 / (k * (k + 1)));
        even = 1.0 - even * square * (1.0 / (k * (k - 1)));
    }
    float y = (quadrant & 1) == 0 ? clamp(r, -1.0, 1.0) * odd : even;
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
    if (whole && abs(y) < 16.0) {  // By squaring, so that 2 ** 3 is exactly 8.
        float power = abs(x), product = 1.0;
        [[unroll]] for (int bit = 1; bit < 16; bit *= 2) {
            product *= (int(abs(y)) & bit) != 0 ? power : 1.0;
            power *= power;
        }
        size = y < 0.0 ? 1.0 / product : product;
    }
    return odd ? with_sign(size, x) : size;
}

// a - n b without rounding the product, where n is whole. Both factors are split into halves.
float minus_multiple(float a, float n, float b) {
    float n1 = round_mantissa(n, 12), b1 = round_mantissa(b, 12);
    precise float n2 = n - n1, b2 = b - b1;
    precise float rest = (((a - n1 * b1) - n1 * b2) - n2 * b1) - n2 * b2;
    return rest;
}

// C's fmod: the result has the sign of a.
float fmod_of(float a, float b) {
    if (is_nan(a) || is_nan(b) || is_inf(a) || b == 0.0) return NAN;
    float rest = abs(a), step = abs(b);
    if (rest < step) return a;
    [[unroll]] for (int pass = 0; pass < 2; pass++) {
        rest = minus_multiple(rest, floor(rest / step), step);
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
    float rest = fmod_of(a, b), quotient = roundEven((a - rest) / b);
    return rest != 0.0 && (rest < 0.0) != (b < 0.0) ? quotient - 1.0 : quotient;
}

float gelu(float x) { return 0.5 * x * erfc_of(-0.7071067812 * x); }
float gelu_tanh(float x) { return x * sigmoid(1.595769122 * (x + 0.044715 * x * x * x)); }
float hardsigmoid(float x) { return clamp_or_nan(x + 3.0, 0.0, 6.0) / 6.0; }
