// The ways to combine two values into one, for reductions and scatters. Needs REDUCE and WIDE.

float combine(float a, float b) {
    switch (REDUCE) {
    case REDUCE_SUM: return a + b;
    case REDUCE_PROD: return a * b;
    case REDUCE_MAX: return max_or_nan(a, b);
    case REDUCE_MIN: return min_or_nan(a, b);
    case REDUCE_LAST: return b;
    }
    return b;
}

int combine(int a, int b) {
    switch (REDUCE) {
    case REDUCE_SUM: return add_ints(a, b, WIDE);
    case REDUCE_PROD: return multiply_ints(a, b, WIDE);
    case REDUCE_MAX: return max(a, b);
    case REDUCE_MIN: return min(a, b);
    }
    return b;
}
