#version 450
// Each thread stores what subgroups tell it, for subgroup_trial.py to judge. `size` is the subgroup
// size that the driver has reported.
#extension GL_KHR_shader_subgroup_quad : require
#extension GL_KHR_shader_subgroup_shuffle : require
#define SUBGROUPS
#define ARGUMENTS int size;
#include "common.glsl"

layout(local_size_x = 128) in;

OUTPUT(0, result)
STATUS(1)

void main() {
    int me = LOCAL_INDEX, sum = me;
    for (int apart = 1; apart < size; apart *= 2) sum += subgroupShuffleXor(sum, uint(apart));
    ivec4 found = ivec4(gl_SubgroupSize, sum, subgroupQuadBroadcast(me, 3), subgroupQuadSwapVertical(me));
    if (me >= 128) return;
    [[unroll]] for (int i = 0; i < 4; i++) result_store(4 * me + i, found[i]);
}
