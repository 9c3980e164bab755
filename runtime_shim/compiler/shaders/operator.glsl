// What the shader of a user's own operator includes, once it has defined ARGUMENTS.
// docs/export.md lists the names that it may rely on.
#include "common.glsl"

layout(local_size_x = 64) in;
