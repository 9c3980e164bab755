// One program's memory on a device, and the playing of its plans.
#pragma once

#include "memory.h"
#include "pipelines.h"

enum { MAX_PLAYBACKS = 8 };

// A plan for one set of sizes, recorded. It is dropped when memory that it uses moves.
typedef struct Playback {
    Pool pool;
    Plan plan;
    const Method *method;
    int64_t *sizes;
    uint64_t *places; // For each buffer that is an activation, its offset in the arena.
    Block parameters;
    VkDescriptorPool descriptors;
    struct Recording *recordings;
    bool has_state;
} Playback;

typedef struct HeldWeight {
    Range range;
    bool is_loaded;
} HeldWeight;

typedef struct HeldState {
    Block block;
    uint64_t size;
    bool is_set; // If not, it gets its initial value before its next use.
} HeldState;

typedef struct Player {
    Error *error;
    Pool pool;
    Files files;
    Device device;
    Pipelines pipelines;
    const Target *target;
    double max_submit_seconds;
    bool has_seed;
    uint64_t seed;
    Block arena, status;
    struct WeightBlock *weight_blocks;
    HeldWeight *weights; // Both go by the index's tables.
    HeldState *states;
    Playback *playbacks[MAX_PLAYBACKS]; // The one used last comes first.
} Player;

// What a kernel that met bad data reports; see common.glsl.
typedef struct Failure {
    int32_t code, call, value, limit;
} Failure;

bool player_open(Player *player, const vkpte_options *options, Error *error);
void player_close(Player *player);

// The recorded plan for these sizes, with its weights loaded. If the result is true and there is
// no playback, no plan serves the sizes.
bool prepare(Player *player, const Method *method, const int64_t *sizes, Playback **playback);

// Where an input or an output lies.
Range range_of(const Player *player, const Playback *playback, const Tensor *tensor);

// Runs on the inputs that have been written, and waits.
bool play(Player *player, const Playback *playback, Failure *failure);
