// The plan's file and the model's, and where in those the plan's sections and blobs lie.
#pragma once

#include "plan.h"

typedef struct File {
    vkpte_file source;
    const char *name; // For messages.
    bool owns_descriptor;
} File;

typedef struct BlobPlace {
    const File *file; // NULL if the host reads it by key.
    uint64_t offset;
    bool is_checked;
} BlobPlace;

typedef struct Files {
    Error *error;
    Pool pool;
    Compress compress;
    Index index;
    File plan, *models; // The .pte, and then its .ptd files.
    size_t model_count;
    uint64_t sections_start;
    BlobPlace *places; // For each of the index's blobs.
    bool (*read_weight)(void *context, const char *key, uint64_t offset, void *buffer, size_t size);
    void *weight_context;
} Files;

// Reads the plan's index, and finds every blob. No blob is read.
bool files_open(Files *files, const vkpte_options *options, Error *error);
void files_close(Files *files);

// The section's bytes, checked against their digest.
bool read_section(Files *files, size_t section, Pool *pool, Bytes *bytes);

// The bytes are not checked.
bool read_blob(Files *files, size_t blob, uint64_t offset, void *buffer, size_t size);
// Marks a blob as checked if `sha`, which has had all its bytes, gives its digest.
bool finish_blob(Files *files, size_t blob, Sha256 *sha);
