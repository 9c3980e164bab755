#include "pipelines.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

// Drivers do not check a cache for damage, so its file starts with a SHA256 of the rest. Some do
// not check that it is theirs either.
static Bytes read_cache(const Pipelines *p, Pool *scratch) {
    const VkPhysicalDeviceProperties *device = &p->device->properties;
    const size_t header_bytes = 16 + VK_UUID_SIZE;
    Bytes found = {0};
    struct stat facts;
    if (!p->path || stat(p->path, &facts) || !S_ISREG(facts.st_mode)) return found;
    size_t size = (size_t)facts.st_size;
    uint8_t *bytes =
        size >= DIGEST_BYTES + header_bytes ? pool_take(scratch, size, 1, &(Error){0}) : NULL;
    FILE *file = bytes ? fopen(p->path, "rbe") : NULL;
    if (!file) return found;
    const uint8_t *cache = bytes + DIGEST_BYTES;
    if (fread(bytes, 1, size, file) == size &&
        sha256_matches(p->files->compress, cache, size - DIGEST_BYTES, bytes) &&
        little_endian(cache + 8, 4) == device->vendorID &&
        little_endian(cache + 12, 4) == device->deviceID &&
        !memcmp(cache + 16, device->pipelineCacheUUID, VK_UUID_SIZE))
        found = (Bytes){cache, size - DIGEST_BYTES};
    fclose(file);
    return found;
}

static VkResult create_cache(Pipelines *p, Bytes saved) {
    VkPipelineCacheCreateInfo info = {.sType = VK_STRUCTURE_TYPE_PIPELINE_CACHE_CREATE_INFO,
                                      .initialDataSize = saved.size,
                                      .pInitialData = saved.data};
    VkPipelineCache cache;
    VkResult result = p->device->vk.CreatePipelineCache(p->device->handle, &info, NULL, &cache);
    if (!result) p->cache = cache, p->saved_bytes = saved.size;
    return result;
}

bool pipelines_open(Pipelines *p, Device *device, Files *files, const char *path) {
    *p = (Pipelines){.device = device, .files = files};
    p->compiled =
        pool_take(&p->pool, files->index.section_count, sizeof *p->compiled, device->error);
    if (!p->compiled || !path) return p->compiled;
    size_t room = strlen(path) + sizeof ".XXXXXX";
    p->path = pool_take(&p->pool, 2, room, device->error);
    if (!p->path) return false;
    snprintf(p->path, room, "%s", path);
    p->temporary_path = p->path + room;
    Pool scratch = {0};
    Bytes saved = read_cache(p, &scratch);
    VkResult result = create_cache(p, saved);
    // A driver may refuse a cache that it should have ignored.
    if (result && saved.size) result = create_cache(p, (Bytes){0});
    pool_free(&scratch);
    return check(device, result, "opening the pipeline cache");
}

static void write_cache(Pipelines *p, const uint8_t *bytes, size_t size) {
    snprintf(p->temporary_path, strlen(p->path) + sizeof ".XXXXXX", "%s.XXXXXX", p->path);
    int file = mkstemp(p->temporary_path);
    if (file < 0) return;
    bool is_written = write(file, bytes, size) == (ssize_t)size;
    if (close(file) || !is_written || rename(p->temporary_path, p->path)) unlink(p->temporary_path);
}

void pipelines_save(Pipelines *p) {
    Device *d = p->device;
    size_t size = 0;
    if (!p->cache || !p->has_grown) return;
    p->has_grown = false;
    if (d->vk.GetPipelineCacheData(d->handle, p->cache, &size, NULL) || size <= p->saved_bytes)
        return;
    uint8_t *bytes = malloc(DIGEST_BYTES + size);
    if (bytes && !d->vk.GetPipelineCacheData(d->handle, p->cache, &size, bytes + DIGEST_BYTES)) {
        Sha256 sha = sha256_begin(p->files->compress);
        sha256_add(&sha, bytes + DIGEST_BYTES, size);
        sha256_end(&sha, bytes);
        write_cache(p, bytes, DIGEST_BYTES + size);
        p->saved_bytes = size;
    }
    free(bytes);
}

static VkResult create_layouts(Pipelines *p, uint32_t buffers) {
    Device *d = p->device;
    VkDescriptorSetLayoutBinding bindings[MAX_BINDINGS + 1];
    for (uint32_t i = 0; i <= buffers; i++)
        bindings[i] =
            (VkDescriptorSetLayoutBinding){.binding = i,
                                           .descriptorType = i ? VK_DESCRIPTOR_TYPE_STORAGE_BUFFER
                                                               : VK_DESCRIPTOR_TYPE_UNIFORM_BUFFER,
                                           .descriptorCount = 1,
                                           .stageFlags = VK_SHADER_STAGE_COMPUTE_BIT};
    VkDescriptorSetLayoutCreateInfo set = {.sType =
                                               VK_STRUCTURE_TYPE_DESCRIPTOR_SET_LAYOUT_CREATE_INFO,
                                           .bindingCount = buffers + 1,
                                           .pBindings = bindings};
    VkDescriptorSetLayout set_layout = p->set_layouts[buffers];
    VkResult result = set_layout
                          ? VK_SUCCESS
                          : d->vk.CreateDescriptorSetLayout(d->handle, &set, NULL, &set_layout);
    if (result || p->layouts[buffers]) return result;
    p->set_layouts[buffers] = set_layout;
    VkPipelineLayoutCreateInfo info = {.sType = VK_STRUCTURE_TYPE_PIPELINE_LAYOUT_CREATE_INFO,
                                       .setLayoutCount = 1,
                                       .pSetLayouts = &set_layout};
    VkPipelineLayout layout;
    result = d->vk.CreatePipelineLayout(d->handle, &info, NULL, &layout);
    if (!result) p->layouts[buffers] = layout;
    return result;
}

static VkResult create_pipeline(Pipelines *p, const Pipeline *source, Bytes code,
                                const VkSpecializationMapEntry *entries, uint32_t subgroup_size,
                                VkPipeline *handle) {
    Device *d = p->device;
    VkShaderModuleCreateInfo module_info = {.sType = VK_STRUCTURE_TYPE_SHADER_MODULE_CREATE_INFO,
                                            .codeSize = code.size,
                                            .pCode = (const void *)code.data};
    VkShaderModule module;
    VkResult result = create_layouts(p, source->bindings);
    if (!result) result = d->vk.CreateShaderModule(d->handle, &module_info, NULL, &module);
    if (result) return result;
    VkSpecializationInfo constants = {.mapEntryCount = (uint32_t)source->constant_count,
                                      .pMapEntries = entries,
                                      .dataSize = source->constant_count * sizeof(uint32_t),
                                      .pData = source->constant_values};
    VkPipelineShaderStageRequiredSubgroupSizeCreateInfo size = {
        .sType = VK_STRUCTURE_TYPE_PIPELINE_SHADER_STAGE_REQUIRED_SUBGROUP_SIZE_CREATE_INFO,
        .requiredSubgroupSize = subgroup_size};
    VkComputePipelineCreateInfo info = {
        .sType = VK_STRUCTURE_TYPE_COMPUTE_PIPELINE_CREATE_INFO,
        .stage = {.sType = VK_STRUCTURE_TYPE_PIPELINE_SHADER_STAGE_CREATE_INFO,
                  .stage = VK_SHADER_STAGE_COMPUTE_BIT,
                  .module = module,
                  .pName = "main",
                  .pSpecializationInfo = &constants},
        .layout = p->layouts[source->bindings]};
    if (source->uses_subgroups) {
        info.stage.flags = VK_PIPELINE_SHADER_STAGE_CREATE_REQUIRE_FULL_SUBGROUPS_BIT;
        info.stage.pNext = d->can_require_subgroup ? &size : NULL;
    }
    result = d->vk.CreateComputePipelines(d->handle, p->cache, 1, &info, NULL, handle);
    d->vk.DestroyShaderModule(d->handle, module, NULL);
    return result;
}

static bool compile(Pipelines *p, size_t section, uint32_t subgroup_size, Pool *scratch) {
    Error *error = p->device->error;
    Pipeline source;
    Bytes bytes;
    if (!read_section(p->files, section, scratch, &bytes) ||
        !parse_pipeline(&source, bytes, &p->files->index, scratch, error) ||
        !read_section(p->files, source.code, scratch, &bytes))
        return false;
    VkSpecializationMapEntry *entries =
        pool_take(scratch, source.constant_count, sizeof *entries, error);
    if (!entries) return false;
    for (uint32_t i = 0; i < source.constant_count; i++)
        entries[i] = (VkSpecializationMapEntry){source.constant_ids[i], i * 4, 4};
    VkPipeline handle = VK_NULL_HANDLE;
    if (!check(p->device, create_pipeline(p, &source, bytes, entries, subgroup_size, &handle),
               "compiling the shader ")) {
        append_error(error, "%s", source.shader);
        return false;
    }
    p->compiled[section] = (Compiled){handle, source.bindings};
    p->has_grown = true;
    return true;
}

bool compile_pipeline(Pipelines *p, size_t section, uint32_t subgroup_size) {
    Pool scratch = {0};
    bool ok = p->compiled[section].handle || compile(p, section, subgroup_size, &scratch);
    pool_free(&scratch);
    return ok;
}

void pipelines_close(Pipelines *p) {
    Device *d = p->device;
    for (size_t i = 0; p->compiled && i < p->files->index.section_count; i++)
        if (p->compiled[i].handle) d->vk.DestroyPipeline(d->handle, p->compiled[i].handle, NULL);
    for (size_t i = 0; i <= MAX_BINDINGS; i++) {
        if (p->layouts[i]) d->vk.DestroyPipelineLayout(d->handle, p->layouts[i], NULL);
        if (p->set_layouts[i]) d->vk.DestroyDescriptorSetLayout(d->handle, p->set_layouts[i], NULL);
    }
    if (p->cache) d->vk.DestroyPipelineCache(d->handle, p->cache, NULL);
    pool_free(&p->pool);
}
