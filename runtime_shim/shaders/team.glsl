// Sums and maxima over a team of TEAM neighbouring threads, a power of two up to the workgroup's
// 64. Every thread of the workgroup must make each call, so callers may not return early.
// With SUBGROUPS defined, threads of one subgroup exchange values without shared memory.

shared float team_values[64];

float team_join(float a, float b, bool maximum) { return maximum ? max(a, b) : a + b; }

float team_fold(float value, bool maximum) {
    if (TEAM == 1) return value;
#ifdef SUBGROUPS
    uint joined = min(uint(TEAM), gl_SubgroupSize), me = LOCAL_INDEX;
    for (uint apart = 1u; apart < joined; apart *= 2u) {
        value = team_join(value, subgroupShuffleXor(value, apart), maximum);
    }
#else
    uint joined = 1u, me = LOCAL_INDEX;
#endif
    for (uint apart = joined; apart < TEAM; apart *= 2u) {
        team_values[me] = value;
        barrier();
        value = team_join(value, team_values[me ^ apart], maximum);
        barrier();
    }
    return value;
}
