"""Optional device features. Baseline kernels need none, and faster ones list what they need."""

from typing import Any, NamedTuple

from runtime_shim.limits import COOPERATIVE, DOT, FLOAT16, LANES, STORAGE16, SUBGROUPS
from runtime_shim.player.device.instance import instance
from runtime_shim.player.device.native import vk
from runtime_shim.profiles import KernelProfile

Members = dict[str, tuple[str, ...]]
_FLOAT16: Members = {"ShaderFloat16Int8Features": ("shaderFloat16",)}
_SIZE_CONTROL = "VK_EXT_subgroup_size_control"
_FULL: Members = {"SubgroupSizeControlFeatures": ("subgroupSizeControl", "computeFullSubgroups")}
# For each feature: the extensions that it needs, and the members to set in each VkPhysicalDevice...
# struct.
_NEEDS: dict[str, tuple[set[str], Members]] = {
    LANES: (
        {"VK_KHR_buffer_device_address", _SIZE_CONTROL},
        {
            "Features": ("shaderInt64",),
            "BufferDeviceAddressFeatures": ("bufferDeviceAddress",),
            **_FULL,
        },
    ),
    SUBGROUPS: ({_SIZE_CONTROL}, _FULL),
    STORAGE16: (set(), {"16BitStorageFeatures": ("storageBuffer16BitAccess",)}),
    FLOAT16: ({"VK_KHR_shader_float16_int8"}, _FLOAT16),
    COOPERATIVE: (
        {
            "VK_KHR_cooperative_matrix",
            "VK_KHR_vulkan_memory_model",
            "VK_KHR_shader_float16_int8",
            _SIZE_CONTROL,
        },
        {
            "CooperativeMatrixFeaturesKHR": ("cooperativeMatrix",),
            "VulkanMemoryModelFeatures": ("vulkanMemoryModel", "vulkanMemoryModelDeviceScope"),
            **_FLOAT16,
            **_FULL,
        },
    ),
    DOT: (
        {"VK_KHR_shader_integer_dot_product"},
        {"ShaderIntegerDotProductFeatures": ("shaderIntegerDotProduct",)},
    ),
}
_FIRST_COOPERATIVE_LAYER = 1 << 22 | 3 << 12 | 255
_SHUFFLE_AND_QUAD, _HALF, _FLOAT, _SUBGROUP_SCOPE = 0x90, 0, 1, 3  # From the Vulkan registry.
_COOPERATIVE_BYTES = 32 << 10  # Of shared memory, in gemm_cooperative.
_SMALLEST_WORKGROUP, _LARGEST_WORKGROUP = 64, 128  # Of the shaders that use subgroups.


class Offer(NamedTuple):
    """The usable features of a device, and the facts that go with them; see `Limits`."""

    profile: KernelProfile
    features: frozenset[str]
    subgroup_size: int
    requires_subgroup_size: bool
    matrix_side: int = 0
    matrix_columns: int = 0
    matrix_depth: int = 0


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


def offered(physical: Any, extensions: frozenset[str], profile: KernelProfile) -> Offer:
    """`profile` is that of the device's class. The offer's keeps only what this device has."""
    names = {name for name, (needs, _) in _NEEDS.items() if extensions >= needs}
    if 0 < instance().validation_version < _FIRST_COOPERATIVE_LAYER:
        names.discard(COOPERATIVE)  # An older validation layer rejects what it does not know.
    chain = FeatureChain(frozenset(names))
    vk.lib.vkGetPhysicalDeviceFeatures2(physical, vk.ffi.addressof(chain.head))

    sizes = vk.VkPhysicalDeviceSubgroupSizeControlProperties()
    has_sizes = _SIZE_CONTROL in extensions
    subgroup = vk.VkPhysicalDeviceSubgroupProperties(pNext=sizes if has_sizes else None)
    dots = vk.VkPhysicalDeviceShaderIntegerDotProductProperties(pNext=subgroup)
    head = vk.VkPhysicalDeviceProperties2(pNext=dots if DOT in names else subgroup)
    vk.lib.vkGetPhysicalDeviceProperties2(physical, vk.ffi.addressof(head))
    device, required = head.properties, size_to_require(sizes)
    size = required or subgroup.subgroupSize
    profile = profile.narrowed(
        bool(dots.integerDotProduct4x8BitPackedSignedAccelerated),
        bool(dots.integerDotProduct4x8BitPackedMixedSignednessAccelerated),
    )
    shapes = _matrix_shapes(physical) if COOPERATIVE in names else []
    shape: tuple[int, ...] = next((each for each in profile.matrix_shapes if each in shapes), ())
    is_cpu = device.deviceType == vk.VK_PHYSICAL_DEVICE_TYPE_CPU
    suits = {
        LANES: is_cpu and size == 8 and device.driverVersion >> 22 >= 26,
        SUBGROUPS: not _SHUFFLE_AND_QUAD & ~subgroup.supportedOperations
        and 4 <= size <= _SMALLEST_WORKGROUP,
        COOPERATIVE: bool(shape)
        and shape[0] <= size <= _SMALLEST_WORKGROUP
        and device.limits.maxComputeSharedMemorySize >= _COOPERATIVE_BYTES,
    }
    features = frozenset(name for name in names if chain.has(name) and suits.get(name, True))
    return Offer(profile, features, size, bool(required), *shape)


def size_to_require(sizes: Any) -> int:
    """The subgroup size that pipelines ask for, or 0 if the device lets them ask for none.

    It is the smallest from 16 up, since a narrow subgroup leaves each thread more registers.
    """
    if not sizes.requiredSubgroupSizeStages & vk.VK_SHADER_STAGE_COMPUTE_BIT:
        return 0
    size = min(max(16, sizes.minSubgroupSize), sizes.maxSubgroupSize)
    return int(size) if size * sizes.maxComputeWorkgroupSubgroups >= _LARGEST_WORKGROUP else 0


def _matrix_shapes(physical: Any) -> list[tuple[int, int, int]]:
    """The products of float16 matrices, with float32 sums, that the device offers."""
    name = "vkGetPhysicalDeviceCooperativeMatrixPropertiesKHR"
    query = vk.ffi.cast(
        f"PFN_{name}", vk.lib.vkGetInstanceProcAddr(instance().handle, name.encode())
    )
    count = vk.ffi.new("uint32_t*")
    if not query or query(physical, count, vk.ffi.NULL):
        return []
    blank = {"sType": vk.lib.VK_STRUCTURE_TYPE_COOPERATIVE_MATRIX_PROPERTIES_KHR}
    forms = vk.ffi.new("VkCooperativeMatrixPropertiesKHR[]", [blank] * count[0])
    if query(physical, count, forms):
        return []
    wanted = _HALF, _HALF, _FLOAT, _FLOAT, _SUBGROUP_SCOPE
    return [
        (form.MSize, form.NSize, form.KSize)
        for form in forms
        if (form.AType, form.BType, form.CType, form.ResultType, form.scope) == wanted
    ]
