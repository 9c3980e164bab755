"""Finds the Vulkan loader, imports the `vulkan` binding, and turns its failures into our errors."""

import importlib
import os
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from serialization.errors import DeviceError, DeviceLostError, DeviceMemoryError

_HINTS = {
    "linux": "install your GPU's Vulkan driver, or Mesa's software one (Debian and Ubuntu: apt "
    "install libvulkan1 mesa-vulkan-drivers; Fedora: dnf install vulkan-loader "
    "mesa-vulkan-drivers; Arch: pacman -S vulkan-icd-loader vulkan-swrast)",
    "darwin": "install MoltenVK and the loader (brew install molten-vk vulkan-loader), or install "
    "LunarG's Vulkan SDK and source its setup-env.sh",
    "win32": "install the current graphics driver from your GPU's maker, which includes Vulkan",
    "android": "in Termux, run pkg install vulkan-loader-android for the phone's own driver",
}


def _system() -> str:
    # Before 3.13, Python on Android says that it runs on Linux.
    return "android" if hasattr(sys, "getandroidapilevel") else sys.platform


def install_hint() -> str:
    return _HINTS.get(_system(), "install the Vulkan loader and your GPU's Vulkan driver")


def loader_paths() -> list[Path]:
    """Usual places of the loader that the system does not search, or not under that name."""
    prefix = Path(sys.prefix)  # A conda environment may have its own.
    match _system():
        case "darwin":
            homes = (
                os.environ.get("VULKAN_SDK"),
                prefix,
                "/opt/homebrew",
                "/usr/local",
                "/opt/local",
            )
            return [Path(home, "lib", "libvulkan.1.dylib") for home in homes if home]
        case "win32":
            return [prefix / "Library" / "bin" / "vulkan-1.dll"]
        case "android":
            return [prefix / "lib" / "libvulkan.so", Path("/system/lib64/libvulkan.so")]
    return [prefix / "lib" / "libvulkan.so.1"]


# Out of host memory, out of device memory, too many objects, a fragmented pool, out of pool
# memory, and fragmentation. The binding has no exception for the last two.
_OUT_OF_MEMORY = -1, -2, -10, -12, -1000069000, -1000161000
_DEVICE_LOST = -4


class _Redirected:
    """The binding's FFI, which opens one path whatever it is asked for."""

    def __init__(self, ffi: Any, path: str) -> None:
        self._ffi, self._path = ffi, path

    def dlopen(self, _name: str) -> Any:
        return self._ffi.dlopen(self._path)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._ffi, name)


def _import_binding() -> Any:
    """None without a loader. Files can still be inspected, so only opening a device fails.

    As it is imported, the binding opens the loader by a few bare names, and it takes no path.
    """
    with suppress(OSError):
        return importlib.import_module("vulkan")
    declarations: Any = sys.modules.get("vulkan._vulkancache")
    for path in loader_paths() if declarations else ():
        ffi = declarations.ffi
        declarations.ffi = _Redirected(ffi, str(path))
        try:
            binding: Any = importlib.import_module("vulkan")
        except OSError:
            continue
        finally:
            declarations.ffi = ffi
        binding.ffi = binding._vulkan.ffi = ffi
        return binding
    return None


vk: Any = _import_binding()


@contextmanager
def checked(doing: str) -> Iterator[None]:
    """Turn a failing Vulkan result code into a DeviceError that says what was being done."""
    try:
        yield
    except (vk.VkError, vk.VkException) as error:
        codes = {kind: code for code, kind in vk.exception_codes.items()}
        raise _error_for(codes.get(type(error)), doing) from None
    except KeyError as error:
        # This is how the binding fails on a result code that it does not know.
        *_, (frame, _) = traceback.walk_tb(error.__traceback__)
        if frame.f_globals is not vars(vk._vulkan):
            raise
        raise _error_for(error.args[0], doing) from None


def check_result(result: int, doing: str) -> None:
    """Like `checked`, for a C function that was called without the binding's wrapper."""
    if result:
        raise _error_for(result, doing)


def _error_for(code: int | None, doing: str) -> DeviceError:
    if code in _OUT_OF_MEMORY:
        return DeviceMemoryError(
            f"the Vulkan device ran out of memory while {doing}; "
            "close other programs or set a memory budget"
        )
    if code == _DEVICE_LOST:
        return DeviceLostError(
            f"the Vulkan device was lost while {doing}; load the program again, and if it recurs, "
            "lower max_submit_ms or VKPTE_MAX_SUBMIT_MS"
        )
    name = vk.exception_codes[code].__name__ if code in vk.exception_codes else f"result {code}"
    return DeviceError(f"Vulkan reported {name} while {doing}")
