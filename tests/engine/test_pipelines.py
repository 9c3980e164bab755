"""What pipelines ask of a driver, which lavapipe would forgive."""

import dataclasses
from array import array
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from runtime_shim.compiler.kernels.variants import VARIANTS, Problem
from runtime_shim.player.device import open_device, pipelines
from runtime_shim.player.device.features import size_to_require
from runtime_shim.player.device.native import vk
from serialization import DeviceError
from tests.harness import Function, check, load

FULL_SUBGROUPS, CAPABILITY, STORAGE_16, ATOMICS = 2, 17, 4433, range(227, 243)
EXTENDED, PACK, UNPACK = 12, 58, 62


@pytest.mark.parametrize(
    ("least", "most", "subgroups", "stages", "expected"),
    [
        pytest.param(8, 32, 64, 0x20, 16, id="Intel"),
        pytest.param(32, 64, 32, 0x20, 32, id="AMD"),
        pytest.param(64, 128, 16, 0x20, 64, id="Adreno"),
        pytest.param(4, 4, 64, 0x20, 4, id="SwiftShader"),
        pytest.param(4, 32, 64, 0, 0, id="cannot be required"),
        pytest.param(8, 8, 8, 0x20, 0, id="too few to a workgroup"),
    ],
)
def test_the_subgroup_size_to_require(least, most, subgroups, stages, expected):
    sizes = SimpleNamespace(
        minSubgroupSize=least,
        maxSubgroupSize=most,
        maxComputeWorkgroupSubgroups=subgroups,
        requiredSubgroupSizeStages=stages,
    )
    assert size_to_require(sizes) == expected


def spy(monkeypatch, name):
    """Records the keyword arguments of a Vulkan struct."""
    seen, real = [], getattr(vk, name)
    monkeypatch.setattr(vk, name, lambda **fields: seen.append(fields) or real(**fields))
    return seen


def test_a_shader_with_subgroups_requires_full_ones_of_one_size(tmp_path, monkeypatch):
    stages = spy(monkeypatch, "VkPipelineShaderStageCreateInfo")
    x = torch.randn(3, 300)
    check(Function(lambda x: x.softmax(-1)), (x,), tmp_path / "m.pte", devices=[])
    with load(tmp_path / "m.pte", "gpu,max_groups=4001") as program:  # A device of its own.
        program.run(x)
    (stage,) = stages
    assert stage["flags"] == FULL_SUBGROUPS
    assert stage["pNext"].requiredSubgroupSize == open_device().limits.subgroup_size


def instructions(code):
    words, at = array("I", code), 5
    while at < len(words):
        yield words[at] & 0xFFFF, words[at + 1 : at + (words[at] >> 16)].tolist()
        at += words[at] >> 16


@pytest.mark.parametrize("features", ["storage16", ""])
def test_halves_are_stored_without_atomics_where_they_can_be(features, tmp_path, monkeypatch):
    modules = spy(monkeypatch, "VkShaderModuleCreateInfo")
    x = torch.randn(5, 7).half()
    check(Function(torch.neg), (x,), tmp_path / "m.pte", devices=[])
    with load(tmp_path / "m.pte", f"features={features},max_groups=4002") as program:
        assert (program.run(x)[0] == -x.numpy()).all()
    (module,) = modules
    code = list(instructions(module["pCode"]))
    assert ((CAPABILITY, [STORAGE_16]) in code) == bool(features)
    assert any(opcode in ATOMICS for opcode, _ in code) != bool(features)


def test_a_refused_cache_is_replaced_by_an_empty_one_with_no_pointer(monkeypatch):
    device, real = open_device(), vk.vkCreatePipelineCache

    def choosy(handle, info, allocator):
        if info.pInitialData != vk.ffi.NULL:
            raise vk.VkErrorInitializationFailed
        return real(handle, info, allocator)

    monkeypatch.setattr(vk, "vkCreatePipelineCache", choosy)
    monkeypatch.setattr(pipelines.Pipelines, "_read_cache", lambda _: b"of another driver")
    opened = pipelines.Pipelines(device.handle, "test")
    opened.close()
    assert opened._saved_bytes == 0


def test_an_avoided_variant_is_not_chosen_even_if_it_was_tuned():
    limits, problem = open_device().limits, Problem(1, 64, 64, 64, "f32", False, False)
    usual = problem.choose(limits).name
    avoiding = dataclasses.replace(limits, avoided=frozenset({usual}))
    assert problem.choose(avoiding, tuned=usual).name != usual
    with pytest.raises(DeviceError, match="every matrix-product kernel"):
        problem.choose(dataclasses.replace(limits, avoided=frozenset(VARIANTS)))


@pytest.mark.parametrize("features", ["float16", ""])
def test_every_half_is_converted_both_ways(features, tmp_path, monkeypatch):
    """A CPU driver without float16 gets no built-in conversion: Mesa 22's fails on aarch64."""
    modules = spy(monkeypatch, "VkShaderModuleCreateInfo")
    halves = torch.arange(-(2**15), 2**15).short().view(torch.float16)
    halves = torch.cat([halves, halves[:1], halves])  # Each is in both halves of a word.
    inputs = halves, halves.float()
    check(Function(lambda x, y: (x.float(), y.half())), inputs, tmp_path / "m.pte", devices=[])
    with load(tmp_path / "m.pte", f"features={features},max_groups=4003") as program:
        for got, want in zip(program.run(*inputs), inputs[::-1], strict=True):
            np.testing.assert_array_equal(got, want.numpy(), strict=True)
            assert (np.signbit(got) == want.signbit().numpy())[~np.isnan(got)].all()
    device = open_device()
    if device.info.kind == "software":
        code = (item for module in modules for item in instructions(module["pCode"]))
        used = {operands[3] for opcode, operands in code if opcode == EXTENDED}
        assert used & {PACK, UNPACK} == ({UNPACK} if features in device.limits.features else set())
