#version 450
// Up to eight elementwise functions in a row.
#define ARGUMENTS int count;
#define CHAIN_LINKS 8
#include "common.glsl"
#include "math.glsl"

OUTPUT(0, result)
INPUT(1, input0)
INPUT(2, input1)
INPUT(3, input2)
INPUT(4, input3)
INPUT(5, input4)
INPUT(6, input5)
INPUT(7, input6)
STATUS(8)
#include "map.glsl"
