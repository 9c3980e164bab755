"""Optional device features. Baseline kernels need none, and faster ones list what they need."""

from typing import Any

from runtime_shim.device.instance import instance
from runtime_shim.device.native import vk

LANES = "lanes"
"""Buffer device addresses, on a CPU driver that compiles them as lanes.glsl expects."""
SUBGROUPS = "subgroups"
FLOAT16 = "float16"
COOPERATIVE = "cooperative"

_FLOAT16: dict[str, tuple[str, ...]] = {"ShaderFloat16Int8Features": ("shaderFloat16",)}
# For each feature: the extensions that it needs, and the members to set in each VkPhysicalDevice...
# struct.
_NEEDS: dict[str, tuple[set[str], dict[str, tuple[str, ...]]]] = {
    LANES: (
        {"VK_KHR_buffer_device_address"},
        {"Features": ("shaderInt64",), "BufferDeviceAddressFeatures": ("bufferDeviceAddress",)},
    ),
    SUBGROUPS: (set(), {}),
    FLOAT16: ({"VK_KHR_shader_float16_int8"}, _FLOAT16),
    COOPERATIVE: (
        {"VK_KHR_cooperative_matrix", "VK_KHR_vulkan_memory_model", "VK_KHR_shader_float16_int8"},
        {
            "CooperativeMatrixFeaturesKHR": ("cooperativeMatrix",),
            "VulkanMemoryModelFeatures": ("vulkanMemoryModel", "vulkanMemoryModelDeviceScope"),
            **_FLOAT16,
        },
    ),
}
_FIRST_COOPERATIVE_LAYER = 1 << 22 | 3 << 12 | 255
_SHUFFLE, _HALF, _FLOAT, _SUBGROUP_SCOPE = 0x10, 0, 1, 3  # From the Vulkan registry.


class FeatureChain:
    """A VkPhysicalDeviceFeatures2 chain with the named features set. It owns its structs."""

    def __init__(self, names: frozenset[str]) -> None:
        self.head = vk.VkPhysicalDeviceFeatures2()
        self.extensions = {extension for name in names for extension in _NEEDS[name][0]}
        self._structs: dict[str, Any] = {"Features": self.head.features}
        for name in names:
            for kind, members in _NEEDS[name][1].items():
                if kind not in self._structs:
                    struct = self._structs[kind] = getattr(vk, f"VkPhysicalDevice{kind}")()
                    struct.pNext, self.head.pNext = self.head.pNext, vk.ffi.addressof(struct)
                for member in members:
                    setattr(self._structs[kind], member, 1)

    def has(self, name: str) -> bool:
        needs = _NEEDS[name][1].items()
        return all(getattr(self._structs[kind], m) for kind, members in needs for m in members)


def offered(physical: Any, extensions: frozenset[str]) -> tuple[frozenset[str], int, int]:
    """The usable features, the subgroup's size, and the side of a cooperative matrix."""
    names = {name for name, (needs, _) in _NEEDS.items() if extensions >= needs}
    if 0 < instance().validation_version < _FIRST_COOPERATIVE_LAYER:
        names.discard(COOPERATIVE)  # An older validation layer rejects what it does not know.
    chain = FeatureChain(frozenset(names))
    vk.lib.vkGetPhysicalDeviceFeatures2(physical, vk.ffi.addressof(chain.head))

    sizes = vk.VkPhysicalDeviceSubgroupSizeControlProperties()
    has_sizes = "VK_EXT_subgroup_size_control" in extensions
    subgroup = vk.VkPhysicalDeviceSubgroupProperties(pNext=sizes if has_sizes else None)
    head = vk.VkPhysicalDeviceProperties2(pNext=subgroup)
    vk.lib.vkGetPhysicalDeviceProperties2(physical, vk.ffi.addressof(head))
    device, size = head.properties, subgroup.subgroupSize
    side = _matrix_side(physical) if COOPERATIVE in names else 0
    is_cpu = device.deviceType == vk.VK_PHYSICAL_DEVICE_TYPE_CPU
    suits = {
        LANES: is_cpu and size == 8 and device.driverVersion >> 22 >= 26,
        SUBGROUPS: bool(subgroup.supportedOperations & _SHUFFLE),
        # The shader divides its tiles among the subgroups, so the subgroup size must not vary.
        COOPERATIVE: side > 0 and sizes.minSubgroupSize == sizes.maxSubgroupSize == size <= 64,
    }
    return (
        frozenset(name for name in names if chain.has(name) and suits.get(name, True)),
        size,
        side,
    )


def _matrix_side(physical: Any) -> int:
    """The size (16 or 8) of the float16 matrices that the device multiplies natively, or 0."""
    name = "vkGetPhysicalDeviceCooperativeMatrixPropertiesKHR"
    query = vk.ffi.cast(
        f"PFN_{name}", vk.lib.vkGetInstanceProcAddr(instance().handle, name.encode())
    )
    count = vk.ffi.new("uint32_t*")
    if not query or query(physical, count, vk.ffi.NULL):
        return 0
    blank = {"sType": vk.lib.VK_STRUCTURE_TYPE_COOPERATIVE_MATRIX_PROPERTIES_KHR}
    forms = vk.ffi.new("VkCooperativeMatrixPropertiesKHR[]", [blank] * count[0])
    if query(physical, count, forms):
        return 0
    wanted = _HALF, _HALF, _FLOAT, _FLOAT, _SUBGROUP_SCOPE
    sides = [
        form.MSize
        for form in forms
        if form.MSize == form.NSize == form.KSize in (8, 16)
        and (form.AType, form.BType, form.CType, form.ResultType, form.scope) == wanted
    ]
    return int(max(sides, default=0))
