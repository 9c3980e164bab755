"""Other drivers' memory, results and devices, and other operating systems, by mocks."""

import dataclasses
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import psutil
import pytest

from runtime_shim.player.device import list_devices, native, open_device, physical
from runtime_shim.player.device.instance import Instance
from runtime_shim.player.device.memory import Memory, Pool
from runtime_shim.player.device.native import check_result, checked, vk
from runtime_shim.player.device.physical import MemoryType
from runtime_shim.player.device_array import DeviceArray
from serialization import DeviceError, DeviceMemoryError

MIB = 1 << 20
FLOAT = np.dtype(np.float32)


def test_a_full_gpu_falls_back_on_host_memory_and_spares_its_mappable_heap():
    window, local, host = (
        MemoryType(index, flags, index, size * MIB)
        for index, (flags, size) in enumerate([(7, 256), (1, 8000), (6, 4000)])
    )
    physical = SimpleNamespace(memory_types=(window, local, host), max_allocations=4096)
    memory = Memory(None, physical, open_device().limits)
    assert memory.ranked_types(0b111, False, MIB) == [local, host, window]
    assert memory.ranked_types(0b111, False, 200 * MIB) == [local, host]
    assert memory.ranked_types(0b111, False, 5000 * MIB) == [local]


def test_the_count_of_allocations_is_never_passed(monkeypatch):
    memory = open_device().memory
    monkeypatch.setattr(memory, "max_blocks", len(memory.blocks) + 1)
    first, second = Pool(memory), Pool(memory)
    first.allocate(64)
    with pytest.raises(DeviceMemoryError, match="allocations, and all are in use"):
        second.allocate(64)
    first.close()
    second.allocate(64)
    second.close()


def test_large_device_arrays_can_outnumber_the_allocations(monkeypatch):
    device = open_device()
    monkeypatch.setattr(device, "array_pool", pool := Pool(device.memory, block_bytes=1024))
    monkeypatch.setattr(device.memory, "max_blocks", len(device.memory.blocks) + 256)
    with device.exclusive():
        arrays = [DeviceArray(device, (1024,), FLOAT, FLOAT) for _ in range(1000)]
    blocks = {array.memory.block for array in arrays}
    assert sum(block.free.size for block in blocks) < 1.04 * pool.used_bytes
    arrays.clear()
    with device.exclusive():
        assert not blocks & device.memory.blocks


@pytest.mark.parametrize(
    ("code", "error", "text"),
    [
        (-1000069000, DeviceMemoryError, "ran out of memory while testing"),
        (-1000161000, DeviceMemoryError, "ran out of memory while testing"),
        (-13, DeviceError, "VkErrorUnknown while testing"),
        (-1999999999, DeviceError, "result -1999999999 while testing"),
    ],
)
def test_every_result_code_is_a_device_error(monkeypatch, code, error, text):
    monkeypatch.setattr(vk._vulkan, "_callApi", lambda *_: code)
    with pytest.raises(error, match=text), checked("testing"):
        vk.vkCreateFence(None, None, None)
    with pytest.raises(error, match=text):
        check_result(code, "testing")


def test_a_key_error_of_our_own_is_not_blamed_on_the_driver():
    with pytest.raises(KeyError), checked("testing"):
        {}[-1]


def test_a_device_without_local_memory_is_listed_and_one_without_any_is_not(monkeypatch):
    def offer(*flags):
        kinds = [SimpleNamespace(propertyFlags=each, heapIndex=0) for each in flags]
        heaps = [SimpleNamespace(size=77 * MIB)]
        memory = SimpleNamespace(memoryTypes=kinds, memoryTypeCount=len(kinds), memoryHeaps=heaps)
        monkeypatch.setattr(vk, "vkGetPhysicalDeviceMemoryProperties", lambda _: memory)

    offer(6)
    assert list_devices()[0].memory_bytes == 77 * MIB
    offer()
    with pytest.raises(DeviceError, match=r"no Vulkan 1\.1 device"):
        list_devices()


@pytest.mark.parametrize(("kind", "total", "free"), [(1, 15_756, 15_500), (2, 256, 100)])
def test_only_an_integrated_gpu_counts_all_its_heaps(kind, total, free, monkeypatch):
    """As an AMD APU on Windows: a small local heap, and a large shared one with two types."""
    kinds = [SimpleNamespace(propertyFlags=f, heapIndex=h) for f, h in ((1, 0), (6, 1), (14, 1))]
    heaps = [SimpleNamespace(size=size * MIB) for size in (256, 15_500)]
    memory = SimpleNamespace(memoryTypes=kinds, memoryTypeCount=3, memoryHeaps=heaps)
    monkeypatch.setattr(vk, "vkGetPhysicalDeviceMemoryProperties", lambda _: memory)
    monkeypatch.setattr(physical, "_KINDS", physical._KINDS | {4: physical._KINDS[kind]})
    monkeypatch.setattr(physical, "_rank", id)
    chosen = physical.choose(None)
    silent = dataclasses.replace(chosen, extensions=frozenset())
    assert physical.free_memory(silent, used=MIB) == (total - 1) * MIB

    def report(_, chain):
        budget = vk.ffi.cast("VkPhysicalDeviceMemoryBudgetPropertiesEXT*", chain.pNext)
        budget.heapBudget[0:2] = [200 * MIB, 15_500 * MIB]
        budget.heapUsage[0:2] = [100 * MIB, 100 * MIB]

    monkeypatch.setattr(vk, "lib", SimpleNamespace(vkGetPhysicalDeviceMemoryProperties2=report))
    telling = dataclasses.replace(chosen, extensions=frozenset({"VK_EXT_memory_budget"}))
    assert physical.free_memory(telling, used=0) == free * MIB


def test_dozen_comes_after_native_drivers_and_before_software(monkeypatch):
    real = open_device().physical
    best_first = [
        ("GeForce", "discrete", 8000),
        ("Iris", "integrated", 16000),
        ("Microsoft Direct3D12 (GeForce)", "discrete", 8192),
        ("llvmpipe", "software", 32000),
    ]
    infos = [
        dataclasses.replace(real.info, name=name, kind=kind, memory_bytes=size)
        for name, kind, size in best_first
    ]
    monkeypatch.setattr(vk, "vkEnumeratePhysicalDevices", lambda _: infos[::-1])
    monkeypatch.setattr(physical, "_describe", lambda _, i: dataclasses.replace(real, info=i))
    assert list_devices() == infos


def test_a_32_bit_python_is_refused(monkeypatch):
    monkeypatch.setattr(sys, "maxsize", 2**31 - 1)
    with pytest.raises(DeviceError, match="needs a 64-bit Python"):
        Instance()


@pytest.mark.parametrize(
    ("system", "hint", "path"),
    [
        ("linux", "apt install", "libvulkan.so.1"),
        ("darwin", "brew install", "/opt/homebrew/lib/libvulkan.1.dylib"),
        ("win32", "graphics driver", "vulkan-1.dll"),
        ("termux", "pkg install", "/system/lib64/libvulkan.so"),
    ],
)
def test_each_system_has_its_hint_and_its_places(monkeypatch, system, hint, path):
    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", system.replace("termux", "linux"))
        if system == "termux":
            patch.setattr(sys, "getandroidapilevel", lambda: 24, raising=False)
        patch.setattr("runtime_shim.player.device.instance.vk", None)
        with pytest.raises(DeviceError, match=f"no Vulkan loader.*{hint}"):
            Instance()
        assert any(place.as_posix().endswith(path) for place in native.loader_paths())


_LIKE_MACOS = """
import sys, _cffi_backend, cffi, runtime_shim

class FFI(_cffi_backend.FFI):
    def dlopen(self, name):
        return super().dlopen(name if "/" in name else "no library has this name")

_cffi_backend.FFI, sys.platform = FFI, "darwin"
from runtime_shim.player.device import open_device
print(open_device().info.name)
"""


def test_a_loader_that_bare_names_miss_is_found_in_the_sdk(tmp_path):
    name = open_device().info.name
    mapped = (Path(item.path) for item in psutil.Process().memory_maps())
    loader = next(path for path in mapped if path.name.startswith("libvulkan.so"))

    def run():
        environment = os.environ | {"VULKAN_SDK": str(tmp_path), "VKPTE_VALIDATE": "0"}
        command = [sys.executable, "-c", _LIKE_MACOS]
        return subprocess.run(command, env=environment, capture_output=True, text=True)

    assert "brew install" in run().stderr
    (tmp_path / "lib").mkdir()
    (tmp_path / "lib" / "libvulkan.1.dylib").symlink_to(loader)
    assert run().stdout.strip() == name
