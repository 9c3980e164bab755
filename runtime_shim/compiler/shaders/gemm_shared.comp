#version 450
#include "gemm_operands.glsl"
#define Staged4 vec4
#include "gemm_staged_tile.glsl"
