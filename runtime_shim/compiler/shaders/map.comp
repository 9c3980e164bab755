#version 450
// One elementwise function. It is apart from chain.comp because a driver reads it much faster.
#define ARGUMENTS int count;
#define CHAIN_LINKS 1
#include "common.glsl"
#include "math.glsl"

OUTPUT(0, result)
INPUT(1, input0)
INPUT(2, input1)
INPUT(3, input2)
STATUS(4)
#include "map.glsl"
