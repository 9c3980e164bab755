#version 450
#include "gemm_team.glsl"
