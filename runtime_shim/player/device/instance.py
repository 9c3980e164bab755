"""The process's one Vulkan instance, and the validation layer's messages."""

import functools
import os
import sys
from typing import Any

from runtime_shim.player.device.native import checked, install_hint, vk
from serialization.errors import DeviceError

API_VERSION = (1 << 22) | (1 << 12)
_VALIDATION_LAYER = "VK_LAYER_KHRONOS_validation"
_PORTABILITY = "VK_KHR_portability_enumeration"

validation_messages: list[str] = []
"""What the validation layer has said, when `VKPTE_VALIDATE=1` turned it on."""


class Instance:
    def __init__(self) -> None:
        if sys.maxsize < 1 << 32:
            # The binding declares every handle as a pointer, though most have 64 bits everywhere.
            raise DeviceError(
                "this Python is a 32-bit one; running on Vulkan needs a 64-bit Python"
            )
        if vk is None:
            raise DeviceError(f"no Vulkan loader library was found: {install_hint()}")
        self.pid = os.getpid()
        self.validating = os.environ.get("VKPTE_VALIDATE", "0") not in ("", "0")
        self.validation_version = 0
        with checked("starting Vulkan"):
            try:
                self.handle = self._create()
            except (vk.VkErrorIncompatibleDriver, vk.VkErrorInitializationFailed):
                raise DeviceError(f"no Vulkan driver was found: {install_hint()}") from None
            except vk.VkErrorLayerNotPresent:
                raise DeviceError(
                    "VKPTE_VALIDATE is set but the Khronos validation layer is not installed "
                    "(Debian and Ubuntu: apt install vulkan-validationlayers), or cannot be loaded "
                    "(VK_LOADER_DEBUG=error shows why)"
                ) from None
            if self.validating:
                self._listen()

    def _create(self) -> Any:
        offered = {e.extensionName for e in vk.vkEnumerateInstanceExtensionProperties(None)}
        extensions = [_PORTABILITY] if _PORTABILITY in offered else []
        flags = vk.VK_INSTANCE_CREATE_ENUMERATE_PORTABILITY_BIT_KHR if extensions else 0
        features = None
        if self.validating:
            extensions += ["VK_EXT_debug_utils", "VK_EXT_validation_features"]
            features = vk.VkValidationFeaturesEXT(
                pEnabledValidationFeatures=[
                    vk.VK_VALIDATION_FEATURE_ENABLE_SYNCHRONIZATION_VALIDATION_EXT
                ]
            )
        application = vk.VkApplicationInfo(pApplicationName="vkpte", apiVersion=API_VERSION)
        info = vk.VkInstanceCreateInfo(
            pNext=features,
            flags=flags,
            pApplicationInfo=application,
            ppEnabledLayerNames=[_VALIDATION_LAYER] if self.validating else [],
            ppEnabledExtensionNames=extensions,
        )
        return vk.vkCreateInstance(info, None)

    def _listen(self) -> None:
        def collect(_severity: int, _kind: int, data: Any, _user: Any) -> int:
            validation_messages.append(vk.ffi.string(data.pMessage).decode(errors="replace"))
            return 0

        layers = vk.vkEnumerateInstanceLayerProperties()
        self.validation_version = max(
            x.specVersion for x in layers if x.layerName == _VALIDATION_LAYER
        )
        info = vk.VkDebugUtilsMessengerCreateInfoEXT(
            messageSeverity=vk.VK_DEBUG_UTILS_MESSAGE_SEVERITY_WARNING_BIT_EXT
            | vk.VK_DEBUG_UTILS_MESSAGE_SEVERITY_ERROR_BIT_EXT,
            messageType=vk.VK_DEBUG_UTILS_MESSAGE_TYPE_VALIDATION_BIT_EXT
            | vk.VK_DEBUG_UTILS_MESSAGE_TYPE_PERFORMANCE_BIT_EXT,
        )
        self._callback = vk.ffi.callback("PFN_vkDebugUtilsMessengerCallbackEXT", collect)
        info.pfnUserCallback = self._callback
        create = vk.vkGetInstanceProcAddr(self.handle, "vkCreateDebugUtilsMessengerEXT")
        self._messenger = create(self.handle, info, None)

    def check_process(self) -> None:
        """A driver's threads do not survive fork(), so a child that called it would hang."""
        if os.getpid() != self.pid:
            raise DeviceError(
                "Vulkan was started before this process was forked and cannot be used in it; "
                'use the "spawn" start method, or load programs only after forking'
            )


@functools.cache
def instance() -> Instance:
    return Instance()
