#version 450
#include "gemm_operands.glsl"
#include "gemm_staged_tile.glsl"
