// The weights of an online softmax. No infinity takes part, since fast math may assume that there
// is none. The lowest float stands for the score of a key that is not seen. Every other score is at
// least the next float, LOWEST, which is 2e31 higher and is where a row's top starts.

const uint MINUS_INF_BITS = 0xff800000u;
#define HIDDEN uintBitsToFloat(0xff7fffffu)
#define LOWEST uintBitsToFloat(0xff7ffffeu)

// Minus infinity becomes HIDDEN, and the lowest float, which masks are made of, becomes LOWEST.
float finite_score(float score) {
    uint bits = floatBitsToUint(score);
    return uintBitsToFloat(bits - uint(MINUS_INF_BITS - bits <= 1u));
}

// Even exp(0) may be 3 ULP off, and a running total is multiplied by it at almost every key.
float weight_of(float score, float top) {
    float gap = score - top;
    return is_nan(gap) ? NAN : gap < -87.0 ? 0.0 : gap == 0.0 ? 1.0 : exp(gap);
}

vec4 weight_of(vec4 score, vec4 top) {
    return vec4(weight_of(score.x, top.x), weight_of(score.y, top.y), weight_of(score.z, top.z),
                weight_of(score.w, top.w));
}

// What scales a row's weights so that they and the sink's add up to one. A row that sees nothing
// gets `unseen`.
float normaliser(float top, float total, bool has_sink, float sink, float unseen) {
    float fade = 1.0;
    if (has_sink) {
        float score = finite_score(sink), highest = max(top, score);
        fade = weight_of(top, highest);
        total = total * fade + weight_of(score, highest);
    }
    return floatBitsToUint(total) == 0u ? unseen : fade / total;
}
