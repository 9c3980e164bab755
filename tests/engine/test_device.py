import shutil
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from runtime_shim.compiler.shaders import build
from runtime_shim.player.device import list_devices, open_device
from runtime_shim.player.device.commands import CommandBuffer
from runtime_shim.player.device.instance import validation_messages
from runtime_shim.player.device.memory import FreeList, Memory, Pool
from runtime_shim.player.device.native import vk
from runtime_shim.player.device.physical import MemoryType
from runtime_shim.player.device.pipelines import Pipelines
from serialization import DeviceError, InputError


def test_synchronisation_validation_is_really_on():
    device = open_device()
    pool, recording = Pool(device.memory), CommandBuffer(device.queue)
    first, second = pool.allocate(64), pool.allocate(64)
    region = [(first.offset, second.offset, 64)]
    with device.exclusive(), recording._recording():
        for _ in range(2):  # Two writes with no barrier between them.
            copy = vk.ffi.new("VkBufferCopy[]", region)
            vk.lib.vkCmdCopyBuffer(
                recording.handle, first.block.buffer, second.block.buffer, 1, copy
            )
    recording.close()
    pool.close()
    assert "WRITE-AFTER-WRITE" in "".join(validation_messages).replace("_", "-")
    validation_messages.clear()


def test_devices_are_chosen_by_index_or_name():
    best = list_devices()[0]
    assert open_device(best.index) is open_device(best.name[:5].upper()) is open_device()
    with pytest.raises(DeviceError, match="no Vulkan device matches 'abacus'"):
        open_device("abacus")


def test_a_wrong_setting_is_named(monkeypatch):
    monkeypatch.setenv("VKPTE_FORCE", "staging,max_groups=many")
    with pytest.raises(InputError, match="max_groups=many"):
        open_device()


def test_a_discrete_gpu_gets_its_large_heap_and_cached_readback():
    small_mappable, large_local, uncached, cached = (
        MemoryType(index, flags, index, size << 20)
        for index, (flags, size) in enumerate([(7, 256), (1, 8000), (6, 16000), (14, 16000)])
    )
    types = small_mappable, large_local, uncached, cached
    physical = SimpleNamespace(memory_types=types, max_allocations=4096)
    memory = Memory(None, physical, open_device().limits)
    assert memory.ranked_types(0b1111, host=False)[0] is large_local
    assert memory.ranked_types(0b1111, host=True)[0] is cached
    assert memory.ranked_types(0b0111, host=True)[0] is uncached


def test_the_pipeline_cache_is_saved_and_damage_is_ignored(tmp_path, monkeypatch):
    monkeypatch.setenv("VKPTE_CACHE", str(tmp_path))
    handle = open_device().handle

    def reopened():
        pipelines = Pipelines(handle, "test")
        loaded = pipelines._read_cache()
        pipelines._saved_count = -1
        pipelines.save()
        pipelines.close()
        return loaded

    assert not reopened()
    assert reopened()
    (file,) = tmp_path.iterdir()
    file.write_bytes(file.read_bytes()[:-1] + b"?")
    assert not reopened()
    assert reopened()


def test_an_edited_header_makes_its_shaders_stale(tmp_path):
    folder = shutil.copytree(build.FOLDER, tmp_path / "shaders")
    assert build.update(folder, write=False) == []
    (folder / "combine.glsl").write_text("// changed\n")
    assert build.update(folder, write=False) == ["reduce", "reduce_subgroups", "scatter"]


@settings(derandomize=True, max_examples=100, database=None, deadline=None)
@given(st.lists(st.integers(-20, 30)))
def test_free_ranges_never_overlap_and_all_come_back(actions):
    free, taken = FreeList(100), []
    for action in actions:
        if action > 0 and (start := free.take(action)) is not None:
            taken.append((start, action))
        elif taken:
            free.give(*taken.pop(action % len(taken)))
        cells = [cell for start, size in taken for cell in range(start, start + size)]
        assert len(cells) == len(set(cells) & set(range(100)))
    for item in taken:
        free.give(*item)
    assert free.unused
