// The records of a compiled file, parsed and checked. serialization/plan/compiled.py defines them.
//
// Parsing needs no device and no file. Every index in a parsed record is within its table.
#pragma once

#include "base.h"
#include "sha256.h"

enum {
    NONE = -1,
    PANEL = 16, // Columns.
    MAX_BINDINGS = 16,
    MAX_OPERANDS = 16,
    MAX_SIZES = 1024,
    OPERAND_WORDS =
        4, // A dispatch's parameters start with as many, and have them for each operand.
};

typedef struct Bytes {
    const uint8_t *data;
    size_t size;
} Bytes;

typedef struct Section {
    uint64_t offset, size;
    uint8_t digest[DIGEST_BYTES];
} Section;

typedef struct Blob {
    const char *key, *label;
    uint64_t offset, size;
    uint8_t digest[DIGEST_BYTES];
} Blob;

typedef enum Layout { PLAIN, PANELS, SCALE_PANELS } Layout;

// It is packed a unit at a time: an element if it is plain, and otherwise a panel.
typedef struct Weight {
    size_t blob_count, *blobs;
    Layout layout;
    vkpte_dtype source, held_as;
    uint64_t groups, columns, channels, taps, merged;
    bool swap_nibbles;
    uint64_t start, size;
    uint64_t units, unit_bytes, run_words;
} Weight;

typedef struct State {
    size_t initial;
    uint64_t heads;
} State;

typedef struct Message {
    int64_t number;
    const char *text;
} Message;

typedef struct Default {
    double fill;
    int64_t like[VKPTE_MAX_RANK];
} Default;

typedef struct Method {
    vkpte_method signature;
    Default *defaults; // For each input.
    int64_t positions;
    size_t size_count, slot_count, call_count;
    int64_t *slots;
    const char *conditions;
    Message *calls;
} Method;

typedef enum Needs {
    NEEDS_LANES = 1,
    NEEDS_SUBGROUPS = 2,
    NEEDS_STORAGE16 = 4,
    NEEDS_FLOAT16 = 8,
    NEEDS_COOPERATIVE = 16,
    NEEDS_DOT = 32,
    NEEDS_FAST_SIGNED_DOT = 64,
    NEEDS_FAST_MIXED_DOT = 128,
    NEEDS_UNPACKS_HALVES = 256,
} Needs;

typedef struct Choice {
    size_t section;
    int64_t *low, *high;
} Choice;

typedef struct Choices {
    size_t count;
    Choice *items;
} Choices;

typedef struct Target {
    const char *profile;
    uint32_t needs, subgroup_size, matrix_shape[3], bindings, binding_bytes;
    int64_t trial;
    uint8_t trial_digest[DIGEST_BYTES];
    Choices *plans; // For each method.
} Target;

typedef struct Index {
    size_t section_count, data_file_count, blob_count, weight_count;
    size_t state_count, error_count, method_count, target_count;
    Section *sections;
    const char **data_files;
    Blob *blobs;
    Weight *weights;
    State *states;
    Message *errors;
    Method *methods;
    Target *targets;
} Index;

typedef struct Pipeline {
    const char *shader;
    size_t code, constant_count;
    uint32_t *constant_ids, *constant_values, bindings;
    bool uses_subgroups;
} Pipeline;

typedef enum BufferKind { ACTIVATION, WEIGHT, STATE } BufferKind;

typedef struct Buffer {
    BufferKind kind;
    size_t which;
    uint64_t bits, size; // The size is in bytes for every kind.
    int64_t first, last;
} Buffer;

typedef struct Tensor {
    size_t port, buffer;
    uint64_t start;    // In bytes.
    vkpte_tensor held; // Its dtype on the device, and its shape.
} Tensor;

typedef struct Operand {
    uint64_t start;
    uint32_t size, buffer;
    uint8_t slot, binding;
    bool written;
} Operand;

typedef struct Dispatch {
    size_t pipeline, operand_count, word_count;
    uint32_t groups[3], status_binding, *words;
    uint64_t work;
    Operand *operands;
} Dispatch;

typedef struct Loop {
    size_t start, stop, count;
} Loop;

// A plan for one set of sizes: its expressions are evaluated as it is parsed.
typedef struct Plan {
    bool serves; // If not, the sizes failed a guard, and the rest is empty.
    size_t buffer_count, input_count, output_count, dispatch_count, loop_count;
    Buffer *buffers;
    Tensor *inputs, *outputs;
    Dispatch *dispatches;
    Loop *loops;
} Plan;

// Each result lives in `pool`, and points to nothing in `bytes`.
bool parse_index(Index *index, Bytes bytes, Pool *pool, Error *error);
bool parse_pipeline(Pipeline *pipeline, Bytes bytes, const Index *index, Pool *pool, Error *error);
bool parse_plan(Plan *plan, Bytes bytes, const Index *index, const int64_t *sizes,
                size_t size_count, Pool *pool, Error *error);
