#version 450
#extension GL_EXT_shader_explicit_arithmetic_types_float16 : require
#define HALF_PRODUCTS
#include "gemm_registers.glsl"
