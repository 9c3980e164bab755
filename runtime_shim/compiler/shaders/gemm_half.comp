#version 450
#extension GL_EXT_shader_explicit_arithmetic_types_float16 : require
#include "gemm_operands.glsl"
#define Staged4 f16vec4
#define HALF_PRODUCTS
#include "gemm_staged_tile.glsl"
