#version 450
#include "gemm_operands.glsl"
#define Staged float
#define Staged4 vec4
#include "gemm_staged_tile.glsl"
