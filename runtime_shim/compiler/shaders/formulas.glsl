// Every elementwise function of up to three operands. Copies and casts are OP_COPY.
#include "integers.glsl"

float of_floats(int op, float a, float b, float c) {
    switch (op) {
#include "common_formulas.glsl"
    case OP_ACOS: return atan2_of(sqrt_of((1.0 - a) * (1.0 + a)), a);
    case OP_ACOSH: return acosh_of(a);
    case OP_ASIN: return atan2_of(a, sqrt_of((1.0 - a) * (1.0 + a)));
    case OP_ASINH: return asinh_of(a);
    case OP_ATAN: return atan_of(a);
    case OP_ATAN2: return atan2_of(a, b);
    case OP_ATANH: return 0.5 * (log1p_of(a) - log1p_of(-a));
    case OP_CEIL: return ceil(a);
    case OP_COPYSIGN: return with_sign(a, b);
    case OP_COS: return sine(a, 1);
    case OP_COSH: return 0.5 * (exp_of(a) + exp_of(-a));
    case OP_DEQUANTISE: return (a - c) * b;
    case OP_ELU: return a > 0.0 ? a : b * expm1_of(a * c);
    case OP_EQ: return float(a == b && !is_nan(a));
    case OP_ERF: return erf_of(a);
    case OP_ERFC: return erfc_of(a);
    case OP_EXPM1: return expm1_of(a);
    case OP_FLOOR: return floor(a);
    case OP_FLOOR_DIVIDE: return floor_divide(a, b);
    case OP_FMOD: return fmod_of(a, b);
    case OP_GE: return float(a >= b);
    case OP_GT: return float(a > b);
    case OP_HARDSHRINK: return abs(a) <= b ? 0.0 : a;
    case OP_ISINF: return float(is_inf(a));
    case OP_ISNAN: return float(is_nan(a));
    case OP_LE: return float(a <= b);
    case OP_LOG: return log_of(a);
    case OP_LOG10: return log10_of(a);
    case OP_LOG1P: return log1p_of(a);
    case OP_LOG2: return log2_of(a);
    case OP_LOGICAL_AND: return float(a != 0.0 && b != 0.0);
    case OP_LOGICAL_NOT: return float(a == 0.0);
    case OP_LOGICAL_OR: return float(a != 0.0 || b != 0.0);
    case OP_LOGICAL_XOR: return float((a != 0.0) != (b != 0.0));
    case OP_LT: return float(a < b);
    case OP_MATCHES: return float(a == b || is_nan(a));
    case OP_NE: return float(a != b || is_nan(a));
    case OP_POW: return pow_of(a, b);
    case OP_PRODUCT: return a * b * c;
    case OP_QUANTISE: return roundEven(a * b) + c;
    case OP_RECIPROCAL: return divide(1.0, a);
    case OP_REMAINDER: return remainder_of(a, b);
    case OP_ROUND: return roundEven(a);
    case OP_ROUND_BFLOAT16: return round_mantissa(a, 16);
    case OP_RSQRT: return divide(1.0, sqrt_of(a));
    case OP_SIGN: return float(a > 0.0) - float(a < 0.0);
    case OP_SIN: return sine(a, 0);
    case OP_SINH: return 0.5 * (expm1_of(a) - expm1_of(-a));
    case OP_SOFTPLUS: return a * b > c ? a : log1p_of(exp_of(a * b)) / b;
    case OP_SQRT: return sqrt_of(a);
    case OP_SQUARED_DIFFERENCE: return (a - b) * (a - b);
    case OP_TAN: return sine(a, 0) / sine(a, 1);
    case OP_TRUNC: return trunc(a);
    case OP_TRUNC_DIVIDE: return trunc(divide(a, b));
    }
    return NAN;
}

// An index into an axis of `size`, or INT_MIN, which gather and scatter skip.
int checked_index(int index, int size, bool from_end) {
    int wrapped = from_end && index < 0 ? index + size : index;
    if (uint(wrapped) < uint(size)) return wrapped;
    fail(BAD_INDEX, index, size);
    return INT_MIN;
}

// A status code, after those of common.glsl: one of the model's own checks has failed.
const uint FAILED_CHECK = 5u;

int of_ints(int op, int encoding, int a, int b, int c) {
    bool wide = encoding == I64;
    switch (op) {
    case OP_ABS: return a < 0 ? subtract_ints(0, a, wide) : a;
    case OP_ADD: return add_ints(a, b, wide);
    case OP_BITWISE_AND: return a & b;
    case OP_BITWISE_NOT: return encoding == BOOL ? a ^ 1 : ~a;
    case OP_BITWISE_OR: return a | b;
    case OP_BITWISE_XOR: return a ^ b;
    case OP_CHECK:
        if (a == 0) fail(FAILED_CHECK, 0, 0);
        return 0;
    case OP_CLAMP: return min(max(a, b), c);
    case OP_EQ: case OP_MATCHES: return int(a == b);
    case OP_FLOOR_DIVIDE: return floored_quotient(a, b, wide);
    case OP_FMA: return add_ints(multiply_ints(a, b, wide), c, wide);
    case OP_FMOD: return truncated_rest(a, b);
    case OP_GE: return int(a >= b);
    case OP_GT: return int(a > b);
    case OP_INDEX: return checked_index(a, b, c != 0);
    case OP_INDEX_STEP: return a == INT_MIN || c == INT_MIN ? INT_MIN : a * b + c;
    case OP_LE: return int(a <= b);
    case OP_LT: return int(a < b);
    case OP_MAXIMUM: return max(a, b);
    case OP_MINIMUM: return min(a, b);
    case OP_MUL: return multiply_ints(a, b, wide);
    case OP_NE: return int(a != b);
    case OP_NEG: return subtract_ints(0, a, wide);
    case OP_PANEL_ROW: return a == INT_MIN ? a : (a >> 4) * b + (a & 15) * c;
    case OP_POW: return power_of_int(a, b, wide);
    case OP_REFLECT: return b - abs(b - abs(a));
    case OP_REMAINDER: return a - b * floored_quotient(a, b, false);
    case OP_SIGN: return sign(a);
    case OP_SUB: return subtract_ints(a, b, wide);
    case OP_TRUNC_DIVIDE: return truncated_quotient(a, b, wide);
    case OP_WHERE: return a != 0 ? b : c;
    case OP_COPY: case OP_CEIL: case OP_FLOOR: case OP_ROUND: case OP_TRUNC: return a;
    }
    return 0;
}
