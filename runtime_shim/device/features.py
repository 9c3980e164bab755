"""Optional device features. The baseline kernels need none; faster variants ask for them by name."""

from typing import Any

from runtime_shim.device.native import vk

ADDRESSES = "addresses"
"""Buffer device addresses, with 64-bit integers."""

# name -> (extensions, {feature struct: members}). Members of VkPhysicalDeviceFeatures are under "".
_FEATURES: dict[str, tuple[tuple[str, ...], dict[str, tuple[str, ...]]]] = {
    ADDRESSES: (
        ("VK_KHR_buffer_device_address",),
        {
            "": ("shaderInt64",),
            "VkPhysicalDeviceBufferDeviceAddressFeatures": ("bufferDeviceAddress",),
        },
    ),
}


class FeatureChain:
    """A VkPhysicalDeviceFeatures2 chain with the named features set. It owns its structs."""

    def __init__(self, names: frozenset[str]) -> None:
        self.head = vk.VkPhysicalDeviceFeatures2()
        self.extensions = {extension for name in names for extension in _FEATURES[name][0]}
        self.structs: dict[str, Any] = {"": self.head.features}
        for name in names:
            for kind, members in _FEATURES[name][1].items():
                if kind not in self.structs:
                    struct = self.structs[kind] = getattr(vk, kind)()
                    struct.pNext, self.head.pNext = self.head.pNext, vk.ffi.addressof(struct)
                for member in members:
                    setattr(self.structs[kind], member, 1)


def offered(physical: Any, extensions: frozenset[str]) -> frozenset[str]:
    names = frozenset(name for name, (needs, _) in _FEATURES.items() if extensions >= set(needs))
    chain = FeatureChain(names)
    vk.lib.vkGetPhysicalDeviceFeatures2(physical, vk.ffi.addressof(chain.head))
    return frozenset(
        name
        for name in names
        if all(
            getattr(chain.structs[kind], member)
            for kind, members in _FEATURES[name][1].items()
            for member in members
        )
    )
