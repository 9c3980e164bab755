#include "files.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

enum { PLAN_VERSION = 1, PLAN_HEADER_BYTES = 48, MODEL_HEADER_BYTES = 48, WINDOW_BYTES = 4096 };

static bool system_error(Files *files, const File *file) {
    return FAIL(files->error, VKPTE_BAD_FILE, "%s: %s", file->name, strerror(errno));
}

// `role` names a file that has no path.
static bool open_file(Files *files, File *file, const vkpte_file *given, const char *role) {
    const char *name = given->path ? given->path : role;
    char *copy = pool_take(&files->pool, strlen(name) + 1, 1, files->error);
    if (!copy) return false;
    *file = (File){.source = *given, .name = memcpy(copy, name, strlen(name) + 1)};
    vkpte_file *source = &file->source;
    if (given->path) *source = (vkpte_file){0};
    if (source->read) return true;
    source->descriptor = given->path ? open(name, O_RDONLY | O_CLOEXEC | O_NONBLOCK)
                                     : fcntl(given->descriptor, F_DUPFD_CLOEXEC, 0);
    file->owns_descriptor = source->descriptor >= 0;
    struct stat facts;
    if (!file->owns_descriptor || fstat(source->descriptor, &facts))
        return system_error(files, file);
    if (!S_ISREG(facts.st_mode))
        return FAIL(files->error, VKPTE_BAD_FILE, "%s is not a regular file", name);
    uint64_t rest = (uint64_t)facts.st_size - MIN(source->offset, (uint64_t)facts.st_size);
    source->size = source->size ? MIN(source->size, rest) : rest;
    return true;
}

static bool has_range(Files *files, const File *file, uint64_t offset, uint64_t size) {
    return (offset <= file->source.size && size <= file->source.size - offset) ||
           FAIL(files->error, VKPTE_BAD_FILE, "%s is cut short or damaged; copy it again",
                file->name);
}

static bool read_file(Files *files, const File *file, uint64_t offset, void *buffer, size_t size) {
    const vkpte_file *source = &file->source;
    if (!has_range(files, file, offset, size)) return false;
    if (source->read)
        return source->read(source->context, offset, buffer, size) ||
               FAIL(files->error, VKPTE_BAD_FILE, "%s could not be read", file->name);
    for (size_t done = 0; done < size;) {
        ssize_t count = pread(source->descriptor, (uint8_t *)buffer + done, size - done,
                              (off_t)(source->offset + offset + done));
        if (count < 0 && errno != EINTR) return system_error(files, file);
        if (!count) return FAIL(files->error, VKPTE_BAD_FILE, "%s shrank while in use", file->name);
        done += MAX(count, 0);
    }
    return true;
}

// The plan's file

static bool read_checked(Files *files, uint64_t offset, size_t size, const uint8_t *digest,
                         Pool *pool, Bytes *bytes) {
    if (!has_range(files, &files->plan, offset, size)) return false;
    uint8_t *buffer = pool_take(pool, size, 1, files->error);
    if (!buffer || !read_file(files, &files->plan, offset, buffer, size)) return false;
    *bytes = (Bytes){buffer, size};
    return sha256_matches(files->compress, buffer, size, digest) ||
           FAIL(files->error, VKPTE_BAD_FILE, "%s is damaged; copy or compile it again",
                files->plan.name);
}

bool read_section(Files *files, size_t section, Pool *pool, Bytes *bytes) {
    const Section *s = &files->index.sections[section];
    return read_checked(files, files->sections_start + s->offset, s->size, s->digest, pool, bytes);
}

static bool read_index(Files *files) {
    const File *plan = &files->plan;
    uint8_t header[PLAN_HEADER_BYTES] = {0};
    if (!read_file(files, plan, 0, header, MIN(sizeof header, plan->source.size))) return false;
    if (memcmp(header, "VKPTEPLN", 8) != 0)
        return FAIL(files->error, VKPTE_BAD_FILE, "%s is not a plan from `vkpte compile`",
                    plan->name);
    unsigned version = (unsigned)little_endian(header + 8, 4);
    if (version != PLAN_VERSION)
        return FAIL(files->error, VKPTE_BAD_FILE, "%s has version %u, and this player reads %d",
                    plan->name, version, PLAN_VERSION);
    size_t size = little_endian(header + 12, 4);
    files->sections_start = sizeof header + size;
    Pool scratch = {0};
    Bytes bytes;
    bool ok = read_checked(files, sizeof header, size, header + 16, &scratch, &bytes) &&
              parse_index(&files->index, bytes, &files->pool, files->error);
    pool_free(&scratch);
    if (!ok || !files->index.section_count) return ok;
    const Section *last = &files->index.sections[files->index.section_count - 1];
    return has_range(files, plan, files->sections_start + last->offset, last->size);
}

// The named data of a .pte or a .ptd. Only keys and segments are read of its flatbuffer, which may
// hold megabytes of graphs. A wrong offset in it can do no harm, as each blob has a digest.

typedef struct Flatbuffer {
    Files *files;
    const File *file;
    bool failed;
    uint64_t window_start, window_size;
    uint8_t window[WINDOW_BYTES];
} Flatbuffer;

static const uint8_t *bytes_at(Flatbuffer *b, uint64_t at, size_t size) {
    b->failed = b->failed || !has_range(b->files, b->file, at, size);
    if (!b->failed && (at < b->window_start || at + size > b->window_start + b->window_size)) {
        b->window_start = at - MIN(at, WINDOW_BYTES / 2);
        b->window_size = MIN(WINDOW_BYTES, b->file->source.size - b->window_start);
        b->failed = !read_file(b->files, b->file, b->window_start, b->window, b->window_size);
    }
    return b->failed ? NULL : b->window + (at - b->window_start);
}

// 0 for a field that is absent, whose position is 0.
static uint64_t scalar(Flatbuffer *b, uint64_t at, size_t size) {
    const uint8_t *bytes = at ? bytes_at(b, at, size) : NULL;
    return bytes ? little_endian(bytes, size) : 0;
}

static uint64_t follow(Flatbuffer *b, uint64_t at) { return at + scalar(b, at, 4); }

static uint64_t field(Flatbuffer *b, uint64_t table, uint64_t slot) {
    uint64_t vtable = table - (uint64_t)(int32_t)scalar(b, table, 4), entry = 4 + 2 * slot;
    uint64_t offset = entry < scalar(b, vtable, 2) ? scalar(b, vtable + entry, 2) : 0;
    return offset ? table + offset : 0;
}

static int by_key(const void *x, const void *y) {
    return strcmp((*(const Blob *const *)x)->key, (*(const Blob *const *)y)->key);
}

// `sorted` has the index's blobs in the order of their keys.
static bool find_blobs(Files *files, const File *file, bool is_pte, const Blob **sorted) {
    uint8_t header[MODEL_HEADER_BYTES] = {0};
    if (!read_file(files, file, 0, header, MIN(sizeof header, file->source.size))) return false;
    if (memcmp(header + 4, is_pte ? "ET12" : "FT01", 4) != 0)
        return FAIL(files->error, VKPTE_BAD_FILE, "%s is not a %s file%s", file->name,
                    is_pte ? ".pte" : ".ptd",
                    memcmp(header, "version https://git-lfs", 23) ? "" : ", but a Git LFS pointer");
    Flatbuffer *b = &(Flatbuffer){.files = files, .file = file};
    uint64_t root = little_endian(header, 4), base = little_endian(header + (is_pte ? 24 : 32), 8);
    uint64_t segments = follow(b, field(b, root, is_pte ? 4 : 1));
    uint64_t keys = follow(b, field(b, root, is_pte ? 7 : 2));
    for (uint64_t i = 0, count = scalar(b, keys, 4); i < count && !b->failed; i++) {
        uint64_t entry = follow(b, keys + 4 + 4 * i), text = follow(b, field(b, entry, 0));
        char key[WINDOW_BYTES / 4] = "";
        size_t length = scalar(b, text, 4);
        const uint8_t *bytes = length < sizeof key ? bytes_at(b, text + 4, length) : NULL;
        if (!bytes) continue;
        memcpy(key, bytes, length);
        const Blob *wanted = &(Blob){.key = key};
        const Blob **found =
            bsearch(&wanted, sorted, files->index.blob_count, sizeof(Blob *), by_key);
        BlobPlace *place = found ? &files->places[*found - files->index.blobs] : NULL;
        if (!place || place->file) continue;
        uint64_t segment = follow(b, segments + 4 + 4 * scalar(b, field(b, entry, 1), 4));
        *place = (BlobPlace){.file = file, .offset = base + scalar(b, field(b, segment, 0), 8)};
        if (!b->failed && !has_range(files, file, place->offset, (*found)->size)) return false;
    }
    return !b->failed;
}

static const Blob *first_missing(const Files *files) {
    for (size_t i = 0; i < files->index.blob_count; i++)
        if (!files->places[i].file) return &files->index.blobs[i];
    return NULL;
}

static bool add_model(Files *files, const vkpte_file *given, const Blob **sorted) {
    File *file = &files->models[files->model_count++];
    bool is_pte = file == files->models;
    return open_file(files, file, given, is_pte ? "the model" : "a data file") &&
           find_blobs(files, file, is_pte, sorted);
}

static bool add_neighbour(Files *files, const char *model, const char *name, const Blob **sorted) {
    const char *slash = strrchr(model, '/');
    int folder = slash ? (int)(slash + 1 - model) : 0;
    size_t size = folder + strlen(name) + 1;
    char *path = pool_take(&files->pool, size, 1, files->error);
    if (!path) return false;
    snprintf(path, size, "%.*s%s", folder, model, name);
    return access(path, F_OK) || add_model(files, &(vkpte_file){.path = path}, sorted);
}

static bool open_models(Files *files, const vkpte_options *options) {
    const Index *index = &files->index;
    size_t most = 1 + options->data_count + index->data_file_count;
    files->models = pool_take(&files->pool, most, sizeof *files->models, files->error);
    const Blob **sorted = pool_take(&files->pool, index->blob_count, sizeof(Blob *), files->error);
    if (!files->models || !sorted) return false;
    for (size_t i = 0; i < index->blob_count; i++) sorted[i] = &index->blobs[i];
    qsort(sorted, index->blob_count, sizeof(Blob *), by_key);

    if (!add_model(files, &options->model, sorted)) return false;
    for (size_t i = 0; i < options->data_count; i++)
        if (!add_model(files, &options->data[i], sorted)) return false;
    for (size_t i = 0; i < index->blob_count; i++)
        if (!files->places[i].file && index->blobs[i].offset)
            files->places[i] = (BlobPlace){.file = files->models, .offset = index->blobs[i].offset};
    for (size_t i = 0; i < index->data_file_count && options->model.path && first_missing(files);
         i++)
        if (!add_neighbour(files, options->model.path, index->data_files[i], sorted)) return false;

    const Blob *missing = first_missing(files);
    if (!missing) return true;
    set_error(files->error, VKPTE_BAD_FILE, "%s has no data for %s; ", files->models->name,
              missing->label);
    if (index->data_file_count)
        append_error(files->error, "it needs %s, or ", index->data_files[0]);
    append_error(files->error, "%s was compiled for another model", files->plan.name);
    return false;
}

bool files_open(Files *files, const vkpte_options *options, Error *error) {
    *files = (Files){.error = error,
                     .compress = sha256_fastest(),
                     .read_weight = options->read_weight,
                     .weight_context = options->weight_context};
    if (!open_file(files, &files->plan, &options->plan, "the plan") || !read_index(files))
        return false;
    files->places = pool_take(&files->pool, files->index.blob_count, sizeof *files->places, error);
    return files->places && (files->read_weight || open_models(files, options));
}

void files_close(Files *files) {
    if (files->plan.owns_descriptor) close(files->plan.source.descriptor);
    for (size_t i = 0; i < files->model_count; i++)
        if (files->models[i].owns_descriptor) close(files->models[i].source.descriptor);
    pool_free(&files->pool);
}

bool read_blob(Files *files, size_t blob, uint64_t offset, void *buffer, size_t size) {
    const BlobPlace *place = &files->places[blob];
    const Blob *b = &files->index.blobs[blob];
    if (place->file) return read_file(files, place->file, place->offset + offset, buffer, size);
    return files->read_weight(files->weight_context, b->key, offset, buffer, size) ||
           FAIL(files->error, VKPTE_BAD_FILE, "the weight %s could not be read", b->label);
}

bool finish_blob(Files *files, size_t blob, Sha256 *sha) {
    BlobPlace *place = &files->places[blob];
    uint8_t digest[DIGEST_BYTES];
    sha256_end(sha, digest);
    place->is_checked = !memcmp(digest, files->index.blobs[blob].digest, sizeof digest);
    return place->is_checked ||
           FAIL(files->error, VKPTE_BAD_FILE,
                "%s: the weight %s does not match its SHA256; the file is damaged or was "
                "overwritten, so copy or export it again",
                place->file ? place->file->name : "the model", files->index.blobs[blob].label);
}
