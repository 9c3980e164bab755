// Integer arithmetic. An int64 is held in 32 bits, so with `wide` set an overflow is reported.
// Include this after STATUS.

int add_ints(int a, int b, bool wide) {
    int sum = a + b;
    if (wide && ((a ^ sum) & (b ^ sum)) < 0) fail(OVERFLOW, 0, 0);
    return sum;
}

int subtract_ints(int a, int b, bool wide) {
    int difference = a - b;
    if (wide && ((a ^ b) & (a ^ difference)) < 0) fail(OVERFLOW, 0, 0);
    return difference;
}

int multiply_ints(int a, int b, bool wide) {
    int high, low;
    imulExtended(a, b, high, low);
    if (wide && high != low >> 31) fail(OVERFLOW, 0, 0);
    return low;
}

// GLSL leaves / and % undefined for negative operands, so these divide the magnitudes.
int truncated_quotient(int a, int b, bool wide) {
    if (b == 0) fail(ZERO_DIVISION, 0, 0);
    if (wide && a == INT_MIN && b == -1) fail(OVERFLOW, 0, 0);
    int size = int(uint(a < 0 ? -a : a) / max(uint(b < 0 ? -b : b), 1u));
    return (a ^ b) < 0 ? -size : size;
}

int truncated_rest(int a, int b) { return a - b * truncated_quotient(a, b, false); }

int floored_quotient(int a, int b, bool wide) {
    int quotient = truncated_quotient(a, b, wide);
    return quotient - int((a ^ b) < 0 && quotient * b != a);
}

int power_of_int(int base, int exponent, bool wide) {
    if (exponent < 0) return base == 1 || base == -1 ? ((exponent & 1) == 1 ? base : 1) : 0;
    int product = 1;
    for (; exponent > 0; exponent >>= 1) {
        if ((exponent & 1) == 1) product = multiply_ints(product, base, wide);
        if (exponent > 1) base = multiply_ints(base, base, wide);
    }
    return product;
}
