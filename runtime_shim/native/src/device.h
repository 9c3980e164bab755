// Vulkan's loader, the choice of a device, what it offers, and its queue.
#pragma once

#define VK_NO_PROTOTYPES
#include <vulkan/vulkan_core.h>

#include "plan.h"

// clang-format off
#define VULKAN_FUNCTIONS(X) \
    X(DestroyInstance) X(EnumeratePhysicalDevices) X(EnumerateDeviceExtensionProperties) \
    X(GetPhysicalDeviceProperties) X(GetPhysicalDeviceProperties2) X(GetPhysicalDeviceFeatures2) \
    X(GetPhysicalDeviceQueueFamilyProperties) X(GetPhysicalDeviceMemoryProperties) \
    X(CreateDevice) X(DestroyDevice) X(GetDeviceProcAddr) X(GetDeviceQueue) \
    X(QueueSubmit) X(QueueWaitIdle) X(CreateCommandPool) X(DestroyCommandPool) \
    X(AllocateCommandBuffers) X(FreeCommandBuffers) X(BeginCommandBuffer) X(EndCommandBuffer) \
    X(ResetCommandBuffer) \
    X(CmdPipelineBarrier) X(CmdCopyBuffer) X(CmdBindPipeline) X(CmdBindDescriptorSets) \
    X(CmdDispatch) X(CreateBuffer) X(DestroyBuffer) X(GetBufferMemoryRequirements) \
    X(AllocateMemory) X(FreeMemory) X(BindBufferMemory) X(MapMemory) \
    X(FlushMappedMemoryRanges) X(InvalidateMappedMemoryRanges) \
    X(CreateShaderModule) X(DestroyShaderModule) X(CreateComputePipelines) X(DestroyPipeline) \
    X(CreatePipelineCache) X(DestroyPipelineCache) X(GetPipelineCacheData) \
    X(CreateDescriptorSetLayout) X(DestroyDescriptorSetLayout) \
    X(CreatePipelineLayout) X(DestroyPipelineLayout) X(CreateDescriptorPool) \
    X(DestroyDescriptorPool) X(AllocateDescriptorSets) X(UpdateDescriptorSets)

typedef struct Functions {
#define DECLARE(name) PFN_vk##name name;
    VULKAN_FUNCTIONS(DECLARE)
#undef DECLARE
    PFN_vkGetInstanceProcAddr GetInstanceProcAddr;
    PFN_vkGetBufferDeviceAddress GetBufferDeviceAddress; // Only with NEEDS_LANES.
} Functions;
// clang-format on

// One VkDeviceMemory under one VkBuffer.
typedef struct Block {
    VkBuffer buffer;
    VkDeviceMemory memory;
    uint8_t *mapped; // NULL if the host cannot reach it.
    uint64_t size, address;
    bool is_coherent, is_cached;
} Block;

typedef struct Device {
    Error *error;
    void *loader;
    Functions vk;
    VkInstance instance;
    VkPhysicalDevice physical;
    VkPhysicalDeviceProperties properties;
    VkPhysicalDeviceMemoryProperties memory;
    uint64_t max_allocation_bytes;
    const char *profile; // That of its class.
    uint32_t offers;     // As `Needs`.
    uint32_t min_subgroup, max_subgroup, max_subgroups;
    bool can_require_subgroup, force_staging, force_noncoherent;

    VkDevice handle;
    uint32_t family;
    VkQueue queue;
    VkCommandPool command_pool;
    Block staging;
    VkCommandBuffer copy_commands;
} Device;

// It enables the features that it offers and that one of the index's targets needs.
bool device_open(Device *device, const vkpte_options *options, const Index *index, Error *error);
// Every other object must have been destroyed.
void device_close(Device *device);
bool device_suits(const Device *device, const Target *target);

// `doing` completes "while ...".
bool check(Device *device, VkResult result, const char *doing);

// A command buffer waits for all earlier submits, and its writes reach the host.
bool begin_commands(Device *device, VkCommandBuffer *commands);
void add_barrier(Device *device, VkCommandBuffer commands);
bool end_commands(Device *device, VkCommandBuffer commands);
bool submit(Device *device, VkCommandBuffer commands);
bool wait_idle(Device *device);
