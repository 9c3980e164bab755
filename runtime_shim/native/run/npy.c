#include "npy.h"

#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

enum { MAX_HEADER = 4096 };

static const struct {
    char code[3];
    vkpte_dtype dtype;
} CODES[] = {{"u1", VKPTE_UINT8},   {"i1", VKPTE_INT8},    {"i2", VKPTE_INT16},
             {"i4", VKPTE_INT32},   {"i8", VKPTE_INT64},   {"f2", VKPTE_FLOAT16},
             {"f4", VKPTE_FLOAT32}, {"f8", VKPTE_FLOAT64}, {"b1", VKPTE_BOOL}};
static const size_t CODE_COUNT = sizeof CODES / sizeof *CODES;

static const char *parse_header(const char *header, vkpte_tensor *tensor, uint64_t file_bytes) {
    const char *type = strstr(header, "'descr': '"), *shape = strstr(header, "'shape': (");
    if (!type || !shape) return "it is not an array of numbers";
    type += strlen("'descr': '");
    size_t found = 0;
    while (*type && found < CODE_COUNT && strncmp(type + 1, CODES[found].code, 2) != 0) found++;
    if (!*type || *type == '>' || found == CODE_COUNT || type[3] != '\'')
        return "its dtype is not a little-endian bool, integer or float";
    tensor->dtype = CODES[found].dtype;
    double bytes = (double)vkpte_nbytes(tensor);
    for (shape += strlen("'shape': ("); *shape != ')'; shape += strspn(shape, ", ")) {
        char *end;
        int64_t size = strtoll(shape, &end, 10);
        if (end == shape || size < 0 || tensor->rank == VKPTE_MAX_RANK)
            return "its shape is damaged";
        tensor->shape[tensor->rank++] = size, bytes *= (double)size, shape = end;
    }
    return bytes > (double)file_bytes ? "it is cut short" : NULL;
}

// NumPy saves a transposed array as it lies, with the first axis changing fastest.
static void to_row_major(const vkpte_tensor *tensor, const uint8_t *source, uint8_t *target) {
    size_t size = vkpte_nbytes(&(vkpte_tensor){.dtype = tensor->dtype});
    for (size_t i = 0; i < vkpte_nbytes(tensor) / size; i++) {
        size_t at = 0, rest = i;
        for (size_t axis = 0; axis < tensor->rank; rest /= tensor->shape[axis++])
            at = at * tensor->shape[axis] + rest % tensor->shape[axis];
        memcpy(target + at * size, source + i * size, size);
    }
}

static const char *read_open(FILE *file, vkpte_tensor *tensor) {
    uint8_t start[12] = {0};
    char header[MAX_HEADER + 1] = "";
    struct stat facts;
    if (fread(start, 1, 10, file) != 10 || memcmp(start, "\x93NUMPY", 6) != 0 ||
        (start[6] > 1 && fread(start + 10, 1, 2, file) != 2))
        return "it is not a .npy file";
    size_t length = start[8] | (size_t)start[9] << 8;
    if (start[10] || start[11] || length > MAX_HEADER || fread(header, 1, length, file) != length ||
        fstat(fileno(file), &facts))
        return "its header is damaged";
    const char *problem = parse_header(header, tensor, facts.st_size);
    if (problem) return problem;
    size_t bytes = vkpte_nbytes(tensor),
           skipped = strstr(header, "'fortran_order': True") ? bytes : 0;
    uint8_t *data = malloc(bytes + skipped + 1);
    tensor->data = data;
    if (!data) return strerror(ENOMEM);
    if (fread(data + skipped, 1, bytes, file) != bytes) return "it is cut short";
    if (skipped) to_row_major(tensor, data + skipped, data);
    return NULL;
}

const char *read_npy(const char *path, vkpte_tensor *tensor) {
    *tensor = (vkpte_tensor){0};
    FILE *file = fopen(path, "rb");
    if (!file) return strerror(errno);
    const char *problem = read_open(file, tensor);
    fclose(file);
    return problem;
}

const char *write_npy(const char *path, const vkpte_tensor *tensor) {
    size_t found = 0;
    while (found < CODE_COUNT && CODES[found].dtype != tensor->dtype) found++;
    if (found == CODE_COUNT) return "a .npy file cannot hold bfloat16";
    char header[MAX_HEADER], temporary[MAX_HEADER];
    int length = snprintf(header, sizeof header,
                          "{'descr': '<%s', 'fortran_order': False, 'shape': (", CODES[found].code);
    for (size_t axis = 0; axis < tensor->rank; axis++)
        length +=
            snprintf(header + length, sizeof header - length, "%" PRId64 ", ", tensor->shape[axis]);
    length +=
        snprintf(header + length, sizeof header - length, ")}%*s\n", 63 - (length + 12) % 64, "");
    const uint8_t start[10] = {0x93, 'N', 'U', 'M', 'P', 'Y', 1, 0, length % 256, length / 256};

    struct stat facts;
    if (!stat(path, &facts) && !S_ISREG(facts.st_mode)) return "it is not a regular file";
    if (snprintf(temporary, sizeof temporary, "%s.%d.tmp", path, getpid()) >= MAX_HEADER)
        return strerror(ENAMETOOLONG);
    FILE *file = fopen(temporary, "wbx");
    if (!file) return strerror(errno);
    size_t bytes = vkpte_nbytes(tensor);
    bool is_written = fwrite(start, sizeof start, 1, file) && fwrite(header, length, 1, file) &&
                      fwrite(tensor->data, 1, bytes, file) == bytes;
    if (!fclose(file) && is_written && !rename(temporary, path)) return NULL;
    const char *problem = strerror(errno);
    unlink(temporary);
    return problem;
}
