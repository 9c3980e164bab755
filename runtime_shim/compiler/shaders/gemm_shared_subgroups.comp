#version 450
#extension GL_KHR_shader_subgroup_basic : require
#define SUBGROUPS
#include "gemm_operands.glsl"
#include "gemm_staged_tile.glsl"
