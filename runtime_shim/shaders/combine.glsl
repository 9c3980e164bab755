// The ways to fold two values into one, for reductions and scatters. Needs FOLD and WIDE.

float combine(float a, float b) {
    switch (FOLD) {
    case FOLD_SUM: return a + b;
    case FOLD_PROD: return a * b;
    case FOLD_MAX: return max_or_nan(a, b);
    case FOLD_MIN: return min_or_nan(a, b);
    case FOLD_LAST: return b;
    }
    return b;
}

int combine(int a, int b) {
    switch (FOLD) {
    case FOLD_SUM: return add_ints(a, b, WIDE);
    case FOLD_PROD: return multiply_ints(a, b, WIDE);
    case FOLD_MAX: return max(a, b);
    case FOLD_MIN: return min(a, b);
    }
    return b;
}
