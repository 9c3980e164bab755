#include "device.h"

#include <ctype.h>
#include <dlfcn.h>
#include <stdio.h>
#include <string.h>

#define TYPE(name) .sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_##name

enum { MAX_DEVICES = 32, MAX_FAMILIES = 32, MAX_MATRIX_FORMS = 128, HONEYKRISP_DRIVER = 26 };

// VK_KHR_cooperative_matrix is newer than the headers that many systems have.
enum { MATRIX_FEATURES_TYPE = 1000506000, MATRIX_FORM_TYPE = 1000506001 };
typedef struct MatrixFeatures {
    VkStructureType sType;
    void *pNext;
    VkBool32 cooperativeMatrix, robustBufferAccess;
} MatrixFeatures;
typedef struct MatrixForm { // NOLINT(clang-analyzer-optin.performance.Padding)
    VkStructureType sType;
    void *pNext;
    uint32_t shape[3], types[4], saturates, scope;
} MatrixForm;
typedef VkResult(VKAPI_PTR *GetMatrixForms)(VkPhysicalDevice, uint32_t *, MatrixForm *);

// Each extension, with the features that cannot do without it.
static const struct {
    char name[40];
    uint32_t needed_by;
} EXTENSIONS[] = {
    {"VK_KHR_buffer_device_address", NEEDS_LANES},
    {"VK_EXT_subgroup_size_control", NEEDS_LANES | NEEDS_SUBGROUPS | NEEDS_COOPERATIVE},
    {"VK_KHR_shader_float16_int8", NEEDS_FLOAT16 | NEEDS_COOPERATIVE},
    {"VK_KHR_vulkan_memory_model", NEEDS_COOPERATIVE},
    {"VK_KHR_cooperative_matrix", NEEDS_COOPERATIVE},
    {"VK_KHR_shader_integer_dot_product", NEEDS_DOT},
};

typedef struct Features {
    VkPhysicalDeviceFeatures2 head;
    VkPhysicalDeviceBufferDeviceAddressFeatures address;
    VkPhysicalDeviceSubgroupSizeControlFeatures sizes;
    VkPhysicalDevice16BitStorageFeatures storage16;
    VkPhysicalDeviceShaderFloat16Int8Features float16;
    VkPhysicalDeviceVulkanMemoryModelFeatures memory_model;
    VkPhysicalDeviceShaderIntegerDotProductFeatures dot;
    MatrixFeatures matrix;
} Features;

bool check(Device *device, VkResult result, const char *doing) {
    if (result >= VK_SUCCESS) return true;
    if (result == VK_ERROR_OUT_OF_HOST_MEMORY || result == VK_ERROR_OUT_OF_DEVICE_MEMORY)
        return FAIL(device->error, VKPTE_NO_MEMORY, "the %s ran out of memory while %s",
                    result == VK_ERROR_OUT_OF_HOST_MEMORY ? "host" : "device", doing);
    if (result == VK_ERROR_DEVICE_LOST)
        return FAIL(device->error, VKPTE_NO_DEVICE,
                    "the driver reset the device while %s; open the program again, with a lower "
                    "max_submit_ms",
                    doing);
    return FAIL(device->error, VKPTE_NO_DEVICE, "Vulkan gave the error %d while %s", result, doing);
}

static bool open_instance(Device *d) {
    d->loader = dlopen("libvulkan.so.1", RTLD_NOW | RTLD_LOCAL);
    if (!d->loader) d->loader = dlopen("libvulkan.so", RTLD_NOW | RTLD_LOCAL); // Android's name.
    PFN_vkGetInstanceProcAddr find =
        d->loader ? (PFN_vkGetInstanceProcAddr)dlsym(d->loader, "vkGetInstanceProcAddr") : NULL;
    PFN_vkCreateInstance create =
        find ? (PFN_vkCreateInstance)find(NULL, "vkCreateInstance") : NULL;
    if (!create) return FAIL(d->error, VKPTE_NO_DEVICE, "this system has no Vulkan loader");
    VkApplicationInfo application = {.sType = VK_STRUCTURE_TYPE_APPLICATION_INFO,
                                     .pEngineName = "vkpte",
                                     .apiVersion = VK_API_VERSION_1_1};
    VkInstanceCreateInfo info = {.sType = VK_STRUCTURE_TYPE_INSTANCE_CREATE_INFO,
                                 .pApplicationInfo = &application};
    VkInstance instance;
    VkResult result = create(&info, NULL, &instance);
    if (result != VK_ERROR_INCOMPATIBLE_DRIVER) {
        if (!check(d, result, "starting Vulkan")) return false;
        bool has_all = true;
        d->instance = instance, d->vk.GetInstanceProcAddr = find;
#define LOAD(name) has_all &= (d->vk.name = (PFN_vk##name)find(instance, "vk" #name)) != NULL;
        VULKAN_FUNCTIONS(LOAD)
        if (has_all) return true;
    }
    return FAIL(d->error, VKPTE_NO_DEVICE, "this system has no driver for Vulkan 1.1");
}

static bool is_named(const char *wanted, uint32_t index, const char *name) {
    char number[16];
    snprintf(number, sizeof number, "%u", index);
    if (*wanted && !wanted[strspn(wanted, "0123456789")]) return !strcmp(wanted, number);
    for (; *name; name++) {
        size_t i = 0;
        while (wanted[i] && tolower((uint8_t)wanted[i]) == tolower((uint8_t)name[i])) i++;
        if (!wanted[i]) return true;
    }
    return false;
}

// A wrapper of Direct3D comes after every native driver of a GPU, whatever it claims.
static int merit(const VkPhysicalDeviceProperties *device) {
    if (device->deviceType == VK_PHYSICAL_DEVICE_TYPE_CPU) return 1;
    if (!strncmp(device->deviceName, "Microsoft Direct3D12", 20)) return 2;
    if (device->deviceType == VK_PHYSICAL_DEVICE_TYPE_DISCRETE_GPU) return 5;
    return device->deviceType == VK_PHYSICAL_DEVICE_TYPE_INTEGRATED_GPU ? 4 : 3;
}

static bool choose_device(Device *d, const char *wanted) {
    VkPhysicalDevice devices[MAX_DEVICES];
    uint32_t count = MAX_DEVICES;
    VkResult result = d->vk.EnumeratePhysicalDevices(d->instance, &count, devices);
    if (result == VK_ERROR_INITIALIZATION_FAILED)
        count = 0;
    else if (!check(d, result, "listing devices"))
        return false;
    for (uint32_t i = 0; i < count; i++) {
        VkPhysicalDeviceProperties found;
        VkQueueFamilyProperties families[MAX_FAMILIES];
        uint32_t family = 0, family_count = MAX_FAMILIES;
        d->vk.GetPhysicalDeviceProperties(devices[i], &found);
        d->vk.GetPhysicalDeviceQueueFamilyProperties(devices[i], &family_count, families);
        while (family < family_count && !(families[family].queueFlags & VK_QUEUE_COMPUTE_BIT))
            family++;
        if (found.apiVersion < VK_API_VERSION_1_1 || family == family_count) continue;
        if (is_named(wanted, i, found.deviceName) &&
            (!d->physical || merit(&found) > merit(&d->properties)))
            d->physical = devices[i], d->properties = found, d->family = family;
    }
    if (d->physical) return true;
    set_error(d->error, VKPTE_NO_DEVICE, "there is no Vulkan 1.1 device with compute support");
    if (*wanted) append_error(d->error, " that matches '%s'", wanted);
    return false;
}

// As in runtime_shim/profiles.py.
static const char *profile_of(const VkPhysicalDeviceProperties *device, uint32_t driver) {
    if (device->deviceType == VK_PHYSICAL_DEVICE_TYPE_CPU) return "cpu";
    if (driver == HONEYKRISP_DRIVER) return "apple";
    switch (device->vendorID) {
    case 0x5143: return "adreno";
    case 0x13B5: return "mali";
    case 0x106B: return "apple";
    case 0x1002: return "amd";
    case 0x10DE: return "nvidia";
    case 0x8086: return "intel";
    default: return "baseline";
    }
}

static void link_if(bool wanted, void *head, void *member) {
    if (!wanted) return;
    VkBaseOutStructure *first = head, *added = member;
    added->pNext = first->pNext, first->pNext = added;
}

// A chain that asks for exactly these features.
static void chain_features(Features *f, uint32_t needs) {
    *f = (Features){
        .head = {TYPE(FEATURES_2), .features.shaderInt64 = !!(needs & NEEDS_LANES)},
        .address = {TYPE(BUFFER_DEVICE_ADDRESS_FEATURES), .bufferDeviceAddress = 1},
        .sizes = {TYPE(SUBGROUP_SIZE_CONTROL_FEATURES), .subgroupSizeControl = 1,
                  .computeFullSubgroups = 1},
        .storage16 = {TYPE(16BIT_STORAGE_FEATURES), .storageBuffer16BitAccess = 1},
        .float16 = {TYPE(SHADER_FLOAT16_INT8_FEATURES), .shaderFloat16 = 1},
        .memory_model = {TYPE(VULKAN_MEMORY_MODEL_FEATURES), .vulkanMemoryModel = 1,
                         .vulkanMemoryModelDeviceScope = 1},
        .dot = {TYPE(SHADER_INTEGER_DOT_PRODUCT_FEATURES), .shaderIntegerDotProduct = 1},
        .matrix = {.sType = (VkStructureType)MATRIX_FEATURES_TYPE, .cooperativeMatrix = 1},
    };
    link_if(needs & NEEDS_LANES, f, &f->address);
    link_if(needs & (NEEDS_LANES | NEEDS_SUBGROUPS | NEEDS_COOPERATIVE), f, &f->sizes);
    link_if(needs & NEEDS_STORAGE16, f, &f->storage16);
    link_if(needs & (NEEDS_FLOAT16 | NEEDS_COOPERATIVE), f, &f->float16);
    link_if(needs & NEEDS_COOPERATIVE, f, &f->memory_model);
    link_if(needs & NEEDS_COOPERATIVE, f, &f->matrix);
    link_if(needs & NEEDS_DOT, f, &f->dot);
}

// Takes from `offers` each feature that lacks an extension.
static bool read_extensions(Device *d, bool *names_driver) {
    Pool scratch = {0};
    uint32_t count = 0;
    VkExtensionProperties *found = NULL;
    const char *doing = "listing extensions";
    if (check(d, d->vk.EnumerateDeviceExtensionProperties(d->physical, NULL, &count, NULL), doing))
        found = pool_take(&scratch, count, sizeof *found, d->error);
    bool ok =
        found &&
        check(d, d->vk.EnumerateDeviceExtensionProperties(d->physical, NULL, &count, found), doing);
    for (size_t e = 0; ok && e < COUNT(EXTENSIONS); e++) {
        uint32_t i = 0;
        while (i < count && strcmp(found[i].extensionName, EXTENSIONS[e].name) != 0) i++;
        if (i == count) d->offers &= ~EXTENSIONS[e].needed_by;
    }
    for (uint32_t i = 0; ok && i < count; i++)
        *names_driver |= !strcmp(found[i].extensionName, "VK_KHR_driver_properties");
    pool_free(&scratch);
    return ok;
}

static void keep_if(Device *d, uint32_t needs, bool holds) { d->offers &= holds ? ~0U : ~needs; }

// These are the rules of runtime_shim/player/device/features.py.
static bool describe(Device *d, uint32_t wanted) {
    bool names_driver = false, is_cpu = d->properties.deviceType == VK_PHYSICAL_DEVICE_TYPE_CPU;
    d->offers = wanted | NEEDS_FLOAT16;
    if (!read_extensions(d, &names_driver)) return false;
    Features f;
    chain_features(&f, d->offers);
    d->vk.GetPhysicalDeviceFeatures2(d->physical, &f.head);

    VkPhysicalDeviceProperties2 head = {TYPE(PROPERTIES_2)};
    VkPhysicalDeviceMaintenance3Properties allocation = {TYPE(MAINTENANCE_3_PROPERTIES)};
    VkPhysicalDeviceDriverProperties driver = {TYPE(DRIVER_PROPERTIES)};
    VkPhysicalDeviceSubgroupProperties subgroup = {TYPE(SUBGROUP_PROPERTIES)};
    VkPhysicalDeviceSubgroupSizeControlProperties sizes = {TYPE(SUBGROUP_SIZE_CONTROL_PROPERTIES)};
    VkPhysicalDeviceShaderIntegerDotProductProperties dots = {
        TYPE(SHADER_INTEGER_DOT_PRODUCT_PROPERTIES)};
    const uint32_t with_subgroups = NEEDS_LANES | NEEDS_SUBGROUPS | NEEDS_COOPERATIVE;
    link_if(true, &head, &allocation);
    link_if(true, &head, &subgroup);
    link_if(names_driver, &head, &driver);
    link_if(d->offers & with_subgroups, &head, &sizes);
    link_if(d->offers & NEEDS_DOT, &head, &dots);
    d->vk.GetPhysicalDeviceProperties2(d->physical, &head);
    d->vk.GetPhysicalDeviceMemoryProperties(d->physical, &d->memory);

    d->profile = profile_of(&d->properties, driver.driverID);
    d->max_allocation_bytes = allocation.maxMemoryAllocationSize;
    d->can_require_subgroup = sizes.requiredSubgroupSizeStages & VK_SHADER_STAGE_COMPUTE_BIT;
    d->min_subgroup = d->can_require_subgroup ? sizes.minSubgroupSize : subgroup.subgroupSize;
    d->max_subgroup = d->can_require_subgroup ? sizes.maxSubgroupSize : subgroup.subgroupSize;
    d->max_subgroups = d->can_require_subgroup ? sizes.maxComputeWorkgroupSubgroups : UINT16_MAX;

    const uint32_t exchanges = VK_SUBGROUP_FEATURE_SHUFFLE_BIT | VK_SUBGROUP_FEATURE_QUAD_BIT;
    keep_if(d, with_subgroups, f.sizes.subgroupSizeControl && f.sizes.computeFullSubgroups);
    keep_if(d, NEEDS_SUBGROUPS, (subgroup.supportedOperations & exchanges) == exchanges);
    keep_if(d, NEEDS_LANES, f.head.features.shaderInt64 && f.address.bufferDeviceAddress);
    keep_if(d, NEEDS_LANES, is_cpu && d->properties.driverVersion >> 22 >= 26);
    keep_if(d, NEEDS_STORAGE16, f.storage16.storageBuffer16BitAccess);
    keep_if(d, NEEDS_FLOAT16 | NEEDS_COOPERATIVE, f.float16.shaderFloat16);
    keep_if(d, NEEDS_COOPERATIVE,
            f.matrix.cooperativeMatrix && f.memory_model.vulkanMemoryModel &&
                f.memory_model.vulkanMemoryModelDeviceScope);
    keep_if(d, NEEDS_COOPERATIVE, d->properties.limits.maxComputeSharedMemorySize >= 32 << 10);
    keep_if(d, NEEDS_DOT, f.dot.shaderIntegerDotProduct);
    keep_if(d, NEEDS_FAST_SIGNED_DOT, dots.integerDotProduct4x8BitPackedSignedAccelerated);
    keep_if(d, NEEDS_FAST_MIXED_DOT, dots.integerDotProduct4x8BitPackedMixedSignednessAccelerated);
    keep_if(d, NEEDS_UNPACKS_HALVES, !is_cpu || d->offers & NEEDS_FLOAT16);
    d->offers &= wanted;
    return true;
}

// Of float16 matrices with float32 sums, within a subgroup.
static bool has_matrices(const Device *d, const uint32_t shape[3]) {
    const uint32_t types[4] = {0, 0, 1, 1}, subgroup_scope = 3;
    GetMatrixForms query = (GetMatrixForms)d->vk.GetInstanceProcAddr(
        d->instance, "vkGetPhysicalDeviceCooperativeMatrixPropertiesKHR");
    MatrixForm forms[MAX_MATRIX_FORMS];
    uint32_t count = MAX_MATRIX_FORMS;
    for (uint32_t i = 0; i < count; i++)
        forms[i] = (MatrixForm){.sType = (VkStructureType)MATRIX_FORM_TYPE};
    if (!query || query(d->physical, &count, forms) < VK_SUCCESS) return false;
    for (uint32_t i = 0; i < count; i++)
        if (!memcmp(forms[i].shape, shape, sizeof forms[i].shape) &&
            !memcmp(forms[i].types, types, sizeof types) && forms[i].scope == subgroup_scope)
            return true;
    return false;
}

bool device_suits(const Device *d, const Target *target) {
    const VkPhysicalDeviceLimits *limits = &d->properties.limits;
    const uint32_t size = target->subgroup_size, largest_workgroup = 128;
    bool has_size = size >= d->min_subgroup && size <= d->max_subgroup &&
                    size * d->max_subgroups >= largest_workgroup;
    return !(target->needs & ~d->offers) &&
           target->bindings <= limits->maxPerStageDescriptorStorageBuffers &&
           target->binding_bytes <= limits->maxStorageBufferRange &&
           (!(target->needs & (NEEDS_SUBGROUPS | NEEDS_LANES)) || has_size) &&
           (!(target->needs & NEEDS_COOPERATIVE) || has_matrices(d, target->matrix_shape));
}

static bool create_device(Device *d) {
    const char *names[COUNT(EXTENSIONS)];
    Features features;
    chain_features(&features, d->offers);
    VkDeviceQueueCreateInfo queue = {.sType = VK_STRUCTURE_TYPE_DEVICE_QUEUE_CREATE_INFO,
                                     .queueFamilyIndex = d->family,
                                     .queueCount = 1,
                                     .pQueuePriorities = &(float){1}};
    VkDeviceCreateInfo info = {.sType = VK_STRUCTURE_TYPE_DEVICE_CREATE_INFO,
                               .pNext = &features,
                               .queueCreateInfoCount = 1,
                               .pQueueCreateInfos = &queue,
                               .ppEnabledExtensionNames = names};
    for (size_t e = 0; e < COUNT(EXTENSIONS); e++)
        if (d->offers & EXTENSIONS[e].needed_by)
            names[info.enabledExtensionCount++] = EXTENSIONS[e].name;
    VkDevice handle;
    if (!check(d, d->vk.CreateDevice(d->physical, &info, NULL, &handle), "opening the device"))
        return false;
    d->handle = handle;
    d->vk.GetDeviceQueue(handle, d->family, 0, &d->queue);
    if (d->offers & NEEDS_LANES)
        d->vk.GetBufferDeviceAddress = (PFN_vkGetBufferDeviceAddress)d->vk.GetDeviceProcAddr(
            handle, "vkGetBufferDeviceAddressKHR");
    VkCommandPoolCreateInfo pool_info = {.sType = VK_STRUCTURE_TYPE_COMMAND_POOL_CREATE_INFO,
                                         .flags = VK_COMMAND_POOL_CREATE_RESET_COMMAND_BUFFER_BIT,
                                         .queueFamilyIndex = d->family};
    VkCommandPool pool;
    if (!check(d, d->vk.CreateCommandPool(handle, &pool_info, NULL, &pool), "opening the device"))
        return false;
    d->command_pool = pool;
    return true;
}

bool device_open(Device *d, const vkpte_options *options, const Index *index, Error *error) {
    *d = (Device){.error = error,
                  .force_staging = options->force_staging,
                  .force_noncoherent = options->force_noncoherent};
    uint32_t wanted = 0;
    for (size_t i = 0; i < index->target_count; i++) wanted |= index->targets[i].needs;
    wanted &= 2 * NEEDS_UNPACKS_HALVES - 1;
    if (!open_instance(d) || !choose_device(d, options->device ? options->device : "") ||
        !describe(d, wanted))
        return false;
    if (options->profile) d->profile = options->profile;
    uint32_t used = 0;
    for (size_t i = 0; i < index->target_count; i++) {
        const Target *target = &index->targets[i];
        bool is_own = !strcmp(target->profile, d->profile) || !strcmp(target->profile, "baseline");
        if (is_own && device_suits(d, target)) used |= target->needs;
    }
    d->offers &= used;
    return create_device(d);
}

void device_close(Device *d) {
    if (d->command_pool) d->vk.DestroyCommandPool(d->handle, d->command_pool, NULL);
    if (d->handle) d->vk.DestroyDevice(d->handle, NULL);
    if (d->instance && d->vk.DestroyInstance) d->vk.DestroyInstance(d->instance, NULL);
    if (d->loader) dlclose(d->loader);
}

static void barrier(Device *d, VkCommandBuffer commands, bool to_host) {
    const VkPipelineStageFlags stages =
        VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT | VK_PIPELINE_STAGE_TRANSFER_BIT;
    const VkAccessFlags writes = VK_ACCESS_SHADER_WRITE_BIT | VK_ACCESS_TRANSFER_WRITE_BIT;
    const VkAccessFlags reads =
        VK_ACCESS_SHADER_READ_BIT | VK_ACCESS_TRANSFER_READ_BIT | VK_ACCESS_UNIFORM_READ_BIT;
    VkMemoryBarrier memory = {.sType = VK_STRUCTURE_TYPE_MEMORY_BARRIER,
                              .srcAccessMask = writes,
                              .dstAccessMask = to_host ? VK_ACCESS_HOST_READ_BIT : reads | writes};
    d->vk.CmdPipelineBarrier(commands, stages, to_host ? VK_PIPELINE_STAGE_HOST_BIT : stages, 0, 1,
                             &memory, 0, NULL, 0, NULL);
}

void add_barrier(Device *d, VkCommandBuffer commands) { barrier(d, commands, false); }

bool begin_commands(Device *d, VkCommandBuffer *commands) {
    VkCommandBufferAllocateInfo one = {.sType = VK_STRUCTURE_TYPE_COMMAND_BUFFER_ALLOCATE_INFO,
                                       .commandPool = d->command_pool,
                                       .commandBufferCount = 1};
    VkCommandBufferBeginInfo info = {.sType = VK_STRUCTURE_TYPE_COMMAND_BUFFER_BEGIN_INFO};
    VkResult result = *commands ? d->vk.ResetCommandBuffer(*commands, 0)
                                : d->vk.AllocateCommandBuffers(d->handle, &one, commands);
    if (!check(d, result, "recording commands") ||
        !check(d, d->vk.BeginCommandBuffer(*commands, &info), "recording commands"))
        return false;
    add_barrier(d, *commands);
    return true;
}

bool end_commands(Device *d, VkCommandBuffer commands) {
    barrier(d, commands, true);
    return check(d, d->vk.EndCommandBuffer(commands), "recording commands");
}

bool submit(Device *d, VkCommandBuffer commands) {
    VkSubmitInfo info = {.sType = VK_STRUCTURE_TYPE_SUBMIT_INFO,
                         .commandBufferCount = 1,
                         .pCommandBuffers = &commands};
    return check(d, d->vk.QueueSubmit(d->queue, 1, &info, VK_NULL_HANDLE), "submitting work");
}

bool wait_idle(Device *d) { return check(d, d->vk.QueueWaitIdle(d->queue), "running"); }
