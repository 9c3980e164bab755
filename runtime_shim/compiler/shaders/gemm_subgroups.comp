#version 450
#extension GL_KHR_shader_subgroup_quad : require
#extension GL_KHR_shader_subgroup_shuffle : require
#define SUBGROUPS
#include "gemm_team.glsl"
