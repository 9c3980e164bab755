// Runs a .pte on a Vulkan GPU, from the plans that `vkpte compile` made for it.
//
// A program serves one thread at a time. Programs share nothing, so each thread may have its own.
#ifndef VKPTE_H
#define VKPTE_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define VKPTE_API __attribute__((visibility("default")))
#define VKPTE_MAX_RANK 16

typedef enum vkpte_status {
    VKPTE_OK = 0,
    VKPTE_BAD_INPUT,   // An argument or a tensor does not suit the method.
    VKPTE_BAD_FILE,    // A file is missing, damaged, or not the one that was compiled.
    VKPTE_NO_MEMORY,   // On the host or on the device.
    VKPTE_NO_DEVICE,   // There is none that can run the plans, or its driver failed.
    VKPTE_NEEDS_RESET, // A failed run may have left the model's state half written.
} vkpte_status;

// The numbers are PyTorch's and ExecuTorch's.
typedef enum vkpte_dtype {
    VKPTE_UINT8 = 0,
    VKPTE_INT8 = 1,
    VKPTE_INT16 = 2,
    VKPTE_INT32 = 3,
    VKPTE_INT64 = 4,
    VKPTE_FLOAT16 = 5,
    VKPTE_FLOAT32 = 6,
    VKPTE_FLOAT64 = 7,
    VKPTE_BOOL = 11,
    VKPTE_BFLOAT16 = 15,
} vkpte_dtype;

// Elements in row-major order, with no gaps.
typedef struct vkpte_tensor {
    vkpte_dtype dtype;
    size_t rank;
    int64_t shape[VKPTE_MAX_RANK];
    const void *data;
} vkpte_tensor;

typedef struct vkpte_port {
    const char *name;
    vkpte_dtype dtype;
    size_t rank;
    int64_t min_shape[VKPTE_MAX_RANK], max_shape[VKPTE_MAX_RANK];
    bool optional; // An input that may be left off the end of the list.
} vkpte_port;

typedef struct vkpte_method {
    const char *name;
    size_t input_count, output_count;
    const vkpte_port *inputs, *outputs;
} vkpte_method;

// Set `path`, or `read` and `size`, or else `descriptor`. The file must stay as it is while the
// program is open.
typedef struct vkpte_file {
    const char *path;
    bool (*read)(void *context, uint64_t offset, void *buffer, size_t size);
    void *context;
    int descriptor;  // It is duplicated, so the caller may close it.
    uint64_t offset; // Where the file starts within `descriptor`, as an Android asset does.
    uint64_t size;   // With a descriptor, 0 is all the rest.
} vkpte_file;

// Zero is the default for all but `model` and `plan`.
typedef struct vkpte_options {
    vkpte_file model; // The .pte.
    vkpte_file plan;
    const vkpte_file *data; // Its .ptd files. Those beside a model's `path` need not be given.
    size_t data_count;
    // Stands for `model` and `data`, for a host that has the weights by key.
    bool (*read_weight)(void *context, const char *key, uint64_t offset, void *buffer, size_t size);
    void *weight_context;

    const char *pipeline_cache; // A file in which the driver's compiled shaders are kept.
    const char *device;         // An index, or part of a name. Default: the best.
    const char *profile;        // Default: the device's own, or else "baseline".
    uint32_t max_submit_ms;     // The longest estimated time of one submit. Default: 400.
    const uint64_t *seed;       // For the model's random numbers. Default: a new one at each reset.
    bool force_staging;         // For tests: act as if device memory could not be mapped,
    bool force_noncoherent;     // or as if it had to be flushed.
} vkpte_options;

typedef struct vkpte_program vkpte_program;

// Reads no weight. Call `vkpte_close` even if it fails: until then, `vkpte_error` has the reason.
VKPTE_API vkpte_status vkpte_open(const vkpte_options *options, vkpte_program **program);
VKPTE_API void vkpte_close(vkpte_program *program);

// What the last failed call found, as one line. It is valid until the next call.
VKPTE_API const char *vkpte_error(const vkpte_program *program);

// The method at `index`, or NULL past the last.
VKPTE_API const vkpte_method *vkpte_method_at(const vkpte_program *program, size_t index);
VKPTE_API const char *vkpte_device_name(const vkpte_program *program);
VKPTE_API const char *vkpte_profile_name(const vkpte_program *program);

// `*outputs` gets as many tensors as the method has. They are the program's, and stay valid until
// its next run ends, so they may be that run's inputs.
VKPTE_API vkpte_status vkpte_run(vkpte_program *program, const char *method,
                                 const vkpte_tensor *inputs, size_t input_count,
                                 const vkpte_tensor **outputs);

// Loads the weights and compiles the shaders for inputs of these shapes, and runs nothing. Their
// `data` is not read. With no inputs, it takes the largest shapes.
VKPTE_API vkpte_status vkpte_warm_up(vkpte_program *program, const char *method,
                                     const vkpte_tensor *inputs, size_t input_count);

// Gives the model's buffers, such as its key-value cache, their initial values. Its random numbers
// start from the seed again.
VKPTE_API void vkpte_reset(vkpte_program *program);

// The size of a tensor's data.
VKPTE_API size_t vkpte_nbytes(const vkpte_tensor *tensor);

#ifdef __cplusplus
}
#endif
#endif
