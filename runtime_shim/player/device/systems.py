"""What differs between operating systems: where the Vulkan loader lies, and how to get one."""

import os
import sys
from pathlib import Path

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
