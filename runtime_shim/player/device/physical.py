"""Finding, ranking and choosing physical devices."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from runtime_shim.limits import Limits
from runtime_shim.player.device.features import offered
from runtime_shim.player.device.instance import API_VERSION, instance
from runtime_shim.player.device.native import checked, install_hint, vk
from runtime_shim.profiles import profile_for
from serialization.errors import DeviceError

# By VkPhysicalDeviceType, in order of preference.
_KINDS = {2: "discrete", 1: "integrated", 3: "virtual", 0: "other", 4: "software"}
_DOZEN = "Microsoft Direct3D12"  # How the names begin that Mesa's Vulkan on Direct3D gives.


@dataclass(frozen=True)
class DeviceInfo:
    """What `vkpte devices` shows about a device."""

    index: int
    name: str
    kind: str
    driver: str
    api_version: str
    memory_bytes: int
    max_binding_bytes: int
    profile: str = "baseline"
    """The class of GPU whose kernels it gets."""


@dataclass(frozen=True)
class MemoryType:
    index: int
    flags: int
    heap: int
    heap_bytes: int


@dataclass(frozen=True)
class PhysicalDevice:
    """A physical device that can run our shaders."""

    handle: Any
    info: DeviceInfo
    limits: Limits
    queue_family: int
    extensions: frozenset[str]
    memory_types: tuple[MemoryType, ...]
    max_allocations: int
    """How many blocks of memory may exist at once."""
    cache_id: str
    """Names this device's cache files. It differs between devices and between driver builds."""
    timestamp_ns: float
    """The length of a timestamp tick, or 0 if the queue has no timestamps."""


def list_devices() -> list[DeviceInfo]:
    """The usable devices, best first."""
    return [physical.info for physical in _physical_devices()]


def choose(wanted: int | str | None) -> PhysicalDevice:
    """Pick by index or by part of the name; None takes `VKPTE_DEVICE`, or else the best."""
    devices = _physical_devices()
    text = os.environ.get("VKPTE_DEVICE", "") if wanted is None else str(wanted)
    for physical in devices:
        info = physical.info
        if int(text) == info.index if text.isdecimal() else text.lower() in info.name.lower():
            return physical
    known = ", ".join(f"{a.info.index}: {a.info.name}" for a in devices)
    raise DeviceError(f"no Vulkan device matches {text!r}; the devices are {known}")


def free_memory(physical: PhysicalDevice, used: int) -> int | None:
    """The bytes that this process can still take of the heaps that hold models.

    If the driver does not say, that is their size less what is `used`. A CPU driver's heap has a
    made-up size, so then the answer is None.
    """
    if "VK_EXT_memory_budget" not in physical.extensions:
        return None if physical.info.kind == "software" else physical.info.memory_bytes - used
    report = vk.VkPhysicalDeviceMemoryBudgetPropertiesEXT()
    chain = vk.VkPhysicalDeviceMemoryProperties2(pNext=report)
    vk.lib.vkGetPhysicalDeviceMemoryProperties2(physical.handle, vk.ffi.addressof(chain))
    heaps = _model_heaps(physical.info.kind, physical.memory_types)
    return sum(max(report.heapBudget[heap] - report.heapUsage[heap], 0) for heap in heaps)


def _model_heaps(kind: str, types: Sequence[MemoryType]) -> dict[int, int]:
    """The sizes of the heaps that hold models, by index.

    An integrated GPU's heaps are all one DRAM, and the one called local may be the smallest. Any
    other device works from its largest local heap.
    """
    if kind != "integrated":
        local = vk.VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT
        types = [max(types, key=lambda each: (each.flags & local, each.heap_bytes))]
    return {each.heap: each.heap_bytes for each in types}


def _physical_devices() -> list[PhysicalDevice]:
    vulkan = instance()
    vulkan.check_process()
    with checked("listing devices"):
        try:
            handles = vk.vkEnumeratePhysicalDevices(vulkan.handle)
        except vk.VkErrorInitializationFailed:
            handles = []
        found = [a for index, handle in enumerate(handles) if (a := _describe(index, handle))]
    if not found:
        raise DeviceError(f"no Vulkan 1.1 device with compute support was found: {install_hint()}")
    return sorted(found, key=lambda physical: _rank(physical.info))


def _rank(info: DeviceInfo) -> tuple[int, ...]:
    """A wrapper of another API comes after every native driver of a GPU, whatever it claims."""
    kind = list(_KINDS.values()).index(info.kind)
    return info.kind == "software", info.name.startswith(_DOZEN), kind, -info.memory_bytes


def _describe(index: int, handle: Any) -> PhysicalDevice | None:
    basic = vk.vkGetPhysicalDeviceProperties(handle)
    limits = basic.limits
    families = vk.vkGetPhysicalDeviceQueueFamilyProperties(handle)
    compute = [i for i, f in enumerate(families) if f.queueFlags & vk.VK_QUEUE_COMPUTE_BIT]
    if basic.apiVersion < API_VERSION or not compute:
        return None
    extensions = frozenset(
        e.extensionName for e in vk.vkEnumerateDeviceExtensionProperties(handle, None)
    )
    driver = vk.VkPhysicalDeviceDriverProperties()
    sizes = vk.VkPhysicalDeviceMaintenance3Properties(
        pNext=driver if "VK_KHR_driver_properties" in extensions else None
    )
    chain = vk.VkPhysicalDeviceProperties2(pNext=sizes)
    vk.lib.vkGetPhysicalDeviceProperties2(handle, vk.ffi.addressof(chain))
    driver_text = b" ".join(map(vk.ffi.string, (driver.driverName, driver.driverInfo)))

    memory = vk.vkGetPhysicalDeviceMemoryProperties(handle)
    types = tuple(
        MemoryType(i, kind.propertyFlags, kind.heapIndex, memory.memoryHeaps[kind.heapIndex].size)
        for i, kind in enumerate(memory.memoryTypes[0 : memory.memoryTypeCount])
    )
    if not types:
        return None
    version, kind = basic.apiVersion, _KINDS.get(basic.deviceType, "other")
    profile = profile_for(basic.vendorID, driver.driverID, kind == "software")
    offer = offered(handle, extensions, profile)
    info = DeviceInfo(
        index=index,
        name=basic.deviceName,
        kind=kind,
        driver=driver_text.decode(errors="replace").strip() or f"{basic.driverVersion:#x}",
        api_version=f"{version >> 22 & 0x7F}.{version >> 12 & 0x3FF}.{version & 0xFFF}",
        memory_bytes=sum(_model_heaps(kind, types).values()),
        max_binding_bytes=limits.maxStorageBufferRange,
        profile=profile.name,
    )
    return PhysicalDevice(
        handle=handle,
        info=info,
        limits=Limits(
            # Shaders index elements with 32-bit signed integers.
            max_binding_bytes=min(limits.maxStorageBufferRange, 1 << 30),
            max_allocation_bytes=sizes.maxMemoryAllocationSize,
            max_bindings=limits.maxPerStageDescriptorStorageBuffers,
            max_groups=min(limits.maxComputeWorkGroupCount),
            **offer._asdict(),
            software=info.kind == "software",
            max_loop=60_000 if info.kind == "software" else 1 << 24,
            alignment=max(
                64,
                limits.minStorageBufferOffsetAlignment,
                limits.minUniformBufferOffsetAlignment,
                limits.nonCoherentAtomSize,
            ),
        ).with_profile(offer.profile),
        queue_family=compute[0],
        extensions=extensions,
        memory_types=types,
        max_allocations=limits.maxMemoryAllocationCount,
        cache_id=f"{basic.vendorID:x}-{basic.deviceID:x}-{basic.driverVersion:x}-"
        + bytes(list(basic.pipelineCacheUUID)).hex(),
        timestamp_ns=limits.timestampPeriod if families[compute[0]].timestampValidBits else 0.0,
    )
