// Runs a model again and again while something goes wrong, and exits 1 at the first wrong answer,
// error without a text, or leak. It prints how many rounds gave an error, and how many the answer.
//
//   hardship MODEL PLAN CACHE faults N   fails every Nth allocation or Vulkan call, one a round
//   hardship MODEL PLAN CACHE damage N   damages one of the files, N times
//
// The linker's --wrap sends the player's calls of malloc, calloc, free and dlsym here.
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "device.h"

static long events, failing_event = -1, allocations, objects;
static bool fails(void) { return events++ == failing_event; }

void *__real_malloc(size_t size), *__real_calloc(size_t count, size_t size);
void __real_free(void *memory), *__real_dlsym(void *library, const char *name);
void *__wrap_malloc(size_t size) { return fails() ? NULL : (allocations++, __real_malloc(size)); }
void *__wrap_calloc(size_t count, size_t size) {
    return fails() ? NULL : (allocations++, __real_calloc(count, size));
}
void __wrap_free(void *memory) { allocations -= memory != NULL, __real_free(memory); }

// Each function, with how many objects it makes. Those that destroy one cannot fail.
// clang-format off
#define WATCHED(X) \
    X(CreateInstance, 1) X(CreateDevice, 1) X(CreateCommandPool, 1) X(CreateBuffer, 1) \
    X(AllocateMemory, 1) X(CreateShaderModule, 1) X(CreateComputePipelines, 1) \
    X(CreatePipelineCache, 1) X(CreateDescriptorSetLayout, 1) X(CreatePipelineLayout, 1) \
    X(CreateDescriptorPool, 1) X(DestroyInstance, -1) X(DestroyDevice, -1) \
    X(DestroyCommandPool, -1) X(DestroyBuffer, -1) X(FreeMemory, -1) X(DestroyShaderModule, -1) \
    X(DestroyPipeline, -1) X(DestroyPipelineCache, -1) X(DestroyDescriptorSetLayout, -1) \
    X(DestroyPipelineLayout, -1) X(DestroyDescriptorPool, -1) X(EnumeratePhysicalDevices, 0) \
    X(EnumerateDeviceExtensionProperties, 0) X(QueueSubmit, 0) X(QueueWaitIdle, 0) \
    X(AllocateCommandBuffers, 0) X(BeginCommandBuffer, 0) X(EndCommandBuffer, 0) \
    X(ResetCommandBuffer, 0) X(BindBufferMemory, 0) X(MapMemory, 0) X(FlushMappedMemoryRanges, 0) \
    X(InvalidateMappedMemoryRanges, 0) X(GetPipelineCacheData, 0) X(AllocateDescriptorSets, 0)

// On a 64-bit target, six registers hold the arguments of every one of them.
typedef VkResult (*Call)(void *, void *, void *, void *, void *, void *);
#define WRAPPER(name, made) \
    static Call real##name; \
    static VkResult wrapped##name(void *a, void *b, void *c, void *d, void *e, void *f) { \
        bool is_failed = made >= 0 && fails(), must_run = !strcmp(#name, "QueueWaitIdle"); \
        VkResult result = !is_failed || must_run ? real##name(a, b, c, d, e, f) : VK_SUCCESS; \
        objects += made < 0 || !(is_failed || result) ? made : 0; \
        return is_failed ? VK_ERROR_OUT_OF_HOST_MEMORY : result; \
    }
WATCHED(WRAPPER)

static PFN_vkGetInstanceProcAddr real_find;
static PFN_vkVoidFunction find(VkInstance instance, const char *wanted) {
    PFN_vkVoidFunction found = real_find(instance, wanted);
#define SWAP(name, made) \
    if (!strcmp(wanted, "vk" #name)) return real##name = (Call)found, (PFN_vkVoidFunction)wrapped##name;
    WATCHED(SWAP)
    return found;
}
// clang-format on

void *__wrap_dlsym(void *library, const char *name) {
    real_find = (PFN_vkGetInstanceProcAddr)__real_dlsym(library, name);
    return fails() ? NULL : (void *)find;
}

static bool read_memory(void *context, uint64_t offset, void *buffer, size_t size) {
    return !fails() && memcpy(buffer, (uint8_t *)context + offset, size);
}

static vkpte_file in_memory(const char *path) {
    FILE *file = fopen(path, "rb");
    fseek(file, 0, SEEK_END);
    size_t size = (size_t)ftell(file);
    vkpte_file result = {.read = read_memory, .context = __real_malloc(size), .size = size};
    rewind(file);
    if (fread(result.context, 1, size, file) != size) exit(2);
    fclose(file);
    return result;
}

// One token, and then one so far on that the cache grows.
static vkpte_status converse(vkpte_program *program, uint8_t answer[DIGEST_BYTES]) {
    Sha256 sha = sha256_begin(sha256_portable);
    for (int64_t number = 0; number <= 257; number += 257) {
        const vkpte_tensor inputs[] = {{VKPTE_INT64, 2, {1, 1}, &number},
                                       {VKPTE_INT64, 1, {1}, &number}};
        const vkpte_tensor *logits;
        vkpte_status status = vkpte_run(program, "decode", inputs, 2, &logits);
        if (status) return status;
        sha256_add(&sha, logits->data, vkpte_nbytes(logits));
    }
    sha256_end(&sha, answer);
    return VKPTE_OK;
}

static void require(bool holds, const char *problem, long round) {
    if (holds) return;
    printf("round %ld: %s\n", round, problem);
    exit(1);
}

// Whether the first try gave an answer. After a passing fault, the same program must give it too.
static bool try_once(const vkpte_options *options, long round, bool recovers) {
    static uint8_t right[DIGEST_BYTES];
    uint8_t answer[DIGEST_BYTES];
    int free_descriptor = dup(0);
    close(free_descriptor);
    events = 0;
    vkpte_program *program;
    vkpte_status opening = vkpte_open(options, &program);
    vkpte_status first = opening ? opening : converse(program, answer), last = first;
    require(!first || *vkpte_error(program), "an error has no text", round);
    if (first && !opening && recovers) {
        vkpte_reset(program);
        last = converse(program, answer);
        require(!last, vkpte_error(program), round);
    }
    if (round < 0)
        require(!first, vkpte_error(program), round), memcpy(right, answer, sizeof right);
    require(last || !memcmp(answer, right, sizeof right), "the answer is wrong", round);
    vkpte_close(program);
    require(!allocations, "host memory leaked", round);
    require(!objects, "a Vulkan object leaked", round);
    require(round < 0 || dup(0) == free_descriptor, "a descriptor leaked", round);
    if (round >= 0) close(free_descriptor);
    return !first;
}

// Half of the damage falls near the start, where the headers and indexes are.
static bool try_damaged(vkpte_options options, long round) {
    vkpte_file *file = round % 2 ? &options.model : &options.plan;
    uint8_t *bytes = file->context, old[8];
    size_t at = (size_t)rand() % ((rand() % 2 ? file->size : MIN(file->size, 4096)) - sizeof old);
    memcpy(old, bytes + at, sizeof old);
    int kind = rand() % 8;
    if (kind == 0)
        file->size = at;
    else if (kind < 3)
        memset(bytes + at, kind == 1 ? 0 : 0xff, sizeof old);
    else
        bytes[at] ^= 1 << rand() % 8;
    bool has_answer = try_once(&options, round, false);
    memcpy(bytes + at, old, sizeof old);
    return has_answer;
}

int main(int count, char **arguments) {
    if (count != 6) return 2;
    bool injects = !strcmp(arguments[4], "faults");
    long number = atol(arguments[5]), counts[2] = {0};
    vkpte_options options = {.model = in_memory(arguments[1]),
                             .plan = in_memory(arguments[2]),
                             .pipeline_cache = arguments[3],
                             .force_staging = injects,
                             .force_noncoherent = injects};
    // This program stays open, or the driver would be loaded anew in every round.
    vkpte_program *keeper;
    require(!vkpte_open(&options, &keeper), vkpte_error(keeper), -1);
    long kept_allocations = allocations, kept_objects = objects;
    allocations = objects = 0;
    try_once(&options, -1, false);
    try_once(&options, -1, false);
    for (long round = 0, total = events; round < (injects ? total : number);
         round += injects ? number : 1) {
        failing_event = injects ? round : -1;
        counts[injects ? try_once(&options, round, true) : try_damaged(options, round)]++;
    }
    failing_event = -1, allocations = kept_allocations, objects = kept_objects;
    vkpte_close(keeper);
    printf("%ld %ld\n", counts[0], counts[1]);
    return 0;
}
