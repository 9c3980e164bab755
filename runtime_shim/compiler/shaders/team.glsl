// Teams of TEAM threads that share a line. A team's members are PITCH apart, so that where lines
// interleave in memory, their teams do too. Both are powers of two, and their product is at most 64.
//
// Every thread of the workgroup must take part in each exchange, so callers may not return early.
// With SUBGROUPS defined, threads of one subgroup exchange values without shared memory.

layout(constant_id = 28) const int TEAM = 1;
layout(constant_id = 29) const int PITCH = 1;

int team_member() { return TEAM == 1 ? 0 : LOCAL_INDEX / PITCH % TEAM; }

int team_index() {
    int i = THREAD_INDEX;
    return TEAM == 1 ? i : i / (PITCH * TEAM) * PITCH + i % PITCH;
}

// Exchanges take turns at two halves, so that one barrier is enough for each.
shared uint team_words[TEAM == 1 ? 1 : 128];
int team_half = 0;

uint exchanged(uint word, int apart) {
#ifdef SUBGROUPS
    if (apart < int(gl_SubgroupSize)) return subgroupShuffleXor(word, uint(apart));
#endif
    team_half ^= 64;
    team_words[team_half + LOCAL_INDEX] = word;
    barrier();
    return team_words[team_half + (LOCAL_INDEX ^ apart)];
}

int exchanged(int x, int apart) { return int(exchanged(uint(x), apart)); }
float exchanged(float x, int apart) { return uintBitsToFloat(exchanged(floatBitsToUint(x), apart)); }

// Leaves every member with `join` of all their values.
#define TEAM_FOLD(value, join)                                                                   \
    [[unroll]] for (int apart = PITCH; apart < PITCH * TEAM; apart *= 2) {                       \
        value = join(value, exchanged(value, apart));                                            \
    }
