// Sums and maxima over a team of TEAM neighbouring threads, a power of two up to the workgroup's
// 64. Every thread of the workgroup must make each call, so callers may not return early.

shared float team_values[64];

float team_fold(float value, bool maximum) {
    if (TEAM == 1) return value;
    uint me = gl_LocalInvocationID.x;
    team_values[me] = value;
    barrier();
    [[unroll]] for (int half_size = TEAM / 2; half_size > 0; half_size /= 2) {
        if (me % TEAM < half_size) {
            float other = team_values[me + half_size];
            team_values[me] = maximum ? max(team_values[me], other) : team_values[me] + other;
        }
        barrier();
    }
    value = team_values[me - me % TEAM];
    barrier();
    return value;
}
