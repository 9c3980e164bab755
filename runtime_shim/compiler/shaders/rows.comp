#version 450
#include "rows.glsl"
