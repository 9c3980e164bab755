// The chain that a product or a norm applies to each value before it stores it.

float of_floats(int op, float a, float b, float c) {
    switch (op) {
#include "common_formulas.glsl"
    }
    return NAN;
}

#define FLOATS_ONLY
#include "chain.glsl"

// `first` and `second` are the elements of the chain's two tensors, if it reads any.
float finished(float value, float first, float second) {
    floats[0] = first, floats[1] = second, floats[FIRST_LINK - 1] = value;
    run_chain();
    return floats[FIRST_LINK + LINKS - 1];
}
