#version 450
#include "gemm_registers.glsl"
