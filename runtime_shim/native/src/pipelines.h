// Compute pipelines, made on first use, with the driver's cache kept in a file.
#pragma once

#include "device.h"
#include "files.h"

typedef struct Compiled {
    VkPipeline handle;
    uint32_t bindings; // Its storage buffers.
} Compiled;

typedef struct Pipelines {
    Device *device;
    Files *files;
    Pool pool;
    Compiled *compiled;                                  // By section.
    VkDescriptorSetLayout set_layouts[MAX_BINDINGS + 1]; // By the number of storage buffers.
    VkPipelineLayout layouts[MAX_BINDINGS + 1];
    VkPipelineCache cache;
    char *path, *temporary_path;
    size_t saved_bytes;
    bool has_grown;
} Pipelines;

// With no `path`, nothing is kept.
bool pipelines_open(Pipelines *pipelines, Device *device, Files *files, const char *path);
void pipelines_close(Pipelines *pipelines);

// Fills in `compiled[section]`, unless that is done.
bool compile_pipeline(Pipelines *pipelines, size_t section, uint32_t subgroup_size);
// Writes the cache if it has grown. A file that cannot be written only costs time.
void pipelines_save(Pipelines *pipelines);
