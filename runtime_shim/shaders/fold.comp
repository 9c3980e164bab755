#version 450
#include "fold.glsl"
