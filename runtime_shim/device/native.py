"""Imports the `vulkan` binding, and turns its failures into our errors."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from serialization.errors import DeviceError, DeviceLostError, DeviceMemoryError

INSTALL_HINT = (
    "install your GPU's Vulkan driver, or Mesa's software one "
    "(Debian and Ubuntu: apt install libvulkan1 mesa-vulkan-drivers)"
)

vk: Any
try:
    import vulkan as vk  # type: ignore[no-redef]
except OSError:  # No loader library. Files can still be inspected, so only opening a device fails.
    vk = None


@contextmanager
def checked(doing: str) -> Iterator[None]:
    """Turn a failing Vulkan result code into a DeviceError that says what was being done."""
    try:
        yield
    except (vk.VkErrorOutOfDeviceMemory, vk.VkErrorOutOfHostMemory, vk.VkErrorTooManyObjects):
        raise DeviceMemoryError(
            f"the Vulkan device ran out of memory while {doing}; "
            "close other programs or set a memory budget"
        ) from None
    except vk.VkErrorDeviceLost:
        raise DeviceLostError(
            f"the Vulkan device was lost while {doing}; load the program again, and if it recurs, "
            "lower max_submit_ms or VKPTE_MAX_SUBMIT_MS"
        ) from None
    except (vk.VkError, vk.VkException) as error:
        raise DeviceError(f"Vulkan reported {type(error).__name__} while {doing}") from None


def check_result(result: int, doing: str) -> None:
    """Like `checked`, for a C function that was called without the binding's wrapper."""
    if result:
        with checked(doing):
            raise vk.exception_codes.get(result, vk.VkError)
