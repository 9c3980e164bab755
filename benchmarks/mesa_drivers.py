"""Runs Python on Mesa's driver for a GPU that is not there, over Mesa's stand-in for the kernel."""

import os
import subprocess
import sys
import sysconfig
from pathlib import Path
from typing import NamedTuple


class PretendDevice(NamedTuple):
    driver: str
    shim: str
    chip: dict[str, str]
    """The environment that tells the shim which chip to be."""


DEVICES = {
    "adreno-740": PretendDevice("freedreno", "freedreno", {"FD_GPU_ID": "740"}),
    "adreno-750": PretendDevice("freedreno", "freedreno", {"FD_GPU_ID": "750"}),
    "mali-g720": PretendDevice(
        "panfrost", "panfrost", {"PAN_GPU_ID": "c800:4", "PAN_I_WANT_A_BROKEN_VULKAN_DRIVER": "1"}
    ),
    "apple-m1": PretendDevice("asahi", "asahi", {}),
    "rdna3": PretendDevice("radeon", "amdgpu", {"AMDGPU_GPU_ID": "navi31"}),
    "ampere": PretendDevice("nouveau", "nouveau", {"NOUVEAU_CHIPSET": "172"}),
}
_MESA = "mesa-vulkan-drivers", "mesa-drm-shim", "libvulkan1"
_PACKAGES = {
    "amd64": (*_MESA, "qemu-user"),
    "arm64": (*_MESA, "python3", "python3-cffi-backend", "python3-msgspec", "python3-numpy"),
}


def unpacked(folder: Path, architecture: str) -> Path:
    """Debian sid's packages, with all that they need, from the mirror that this system uses."""
    root, apt = folder / architecture, folder / f"apt-{architecture}"
    if (root / "lib").is_symlink():
        return root
    listing = "apt-get", "indextargets", "--format", "$(REPO_URI)"
    mirrors = subprocess.check_output(listing, text=True).split()
    if not (mirror := next((each for each in mirrors if each.endswith("/debian/")), None)):
        sys.exit("error: this needs a Debian system, after `apt-get update`")
    for part in root, apt / "lists/partial", apt / "archives/partial", apt / "none":
        part.mkdir(parents=True, exist_ok=True)
    (apt / "status").touch()
    keys = "/usr/share/keyrings/debian-archive-keyring.gpg"
    (apt / "sources.list").write_text(f"deb [signed-by={keys}] {mirror} sid main\n")
    settings = {
        "Dir::Etc::sourcelist": apt / "sources.list",
        "Dir::Etc::sourceparts": apt / "none",
        "Dir::State::lists": apt / "lists",
        "Dir::State::status": apt / "status",
        "Dir::Cache": apt,
        "Dir::Cache::archives": apt / "archives",
        "APT::Architecture": architecture,
        "APT::Architectures": architecture,
    }
    get = ["apt-get", "-qq", "-y", *(f"-o{name}={value}" for name, value in settings.items())]
    download = "install", "--download-only", "--no-install-recommends", *_PACKAGES[architecture]
    for arguments in ["update"], download:
        subprocess.run([*get, *arguments], check=True, stdout=sys.stderr)
    for package in (apt / "archives").glob("*.deb"):
        subprocess.run(["dpkg", "-x", package, root], check=True)
    (root / "lib").symlink_to("usr/lib")
    return root


def command_on(device: str, folder: Path) -> tuple[list[str], dict[str, str]]:
    """The command that starts Python on the device's driver, and its environment."""
    driver, shim, chip = DEVICES[device]
    host, is_arm = unpacked(folder, "amd64"), driver == "panfrost"
    root = unpacked(folder, "arm64") if is_arm else host
    libraries = root / "usr/lib" / f"{'aarch64' if is_arm else 'x86_64'}-linux-gnu"
    preload = libraries / f"lib{shim}_noop_drm_shim.so"
    environment = {name: value for name, value in os.environ.items() if not name.startswith("VK_")}
    environment |= chip | {
        "VK_DRIVER_FILES": str(root / f"usr/share/vulkan/icd.d/{driver}_icd.json"),
        "VK_LOADER_LAYERS_DISABLE": "~all~",
        "VKPTE_VALIDATE": "0",
        "MESA_SHADER_CACHE_DISABLE": "true",
    }
    if not is_arm:
        loader = libraries / "ld-linux-x86-64.so.2", "--library-path", libraries
        command = *loader, "--preload", preload, "--argv0", sys.executable, sys.executable
        return list(map(str, command)), environment
    # Compiled modules come from sid, and pure Python ones from this environment.
    modules = root / "usr/lib/python3/dist-packages", Path(__file__).parents[1]
    environment["PYTHONPATH"] = os.pathsep.join(map(str, (*modules, sysconfig.get_path("purelib"))))
    environment["PYTHONPYCACHEPREFIX"] = str(folder / "bytecode")
    search = os.pathsep.join(str(libraries / each) for each in (".", "blas", "lapack"))
    qemu = host / "usr/bin/qemu-aarch64", "-cpu", "cortex-a72", "-L", root
    variables = "-E", f"LD_LIBRARY_PATH={search}", "-E", f"LD_PRELOAD={preload}"
    return list(map(str, (*qemu, *variables, root / "usr/bin/python3"))), environment
