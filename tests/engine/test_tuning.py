import json

import numpy as np
import pytest
import torch
from torch import nn

import vulkan_backend
from runtime_shim import tuning
from runtime_shim.compiler.kernels import variants
from runtime_shim.player.device.saved_choices import add_choices, choices_path
from tests.comparing import assert_matches
from tests.harness import compilation_of, engine_of, load

MODEL, X = nn.Sequential(nn.Linear(24, 20)).requires_grad_(False), torch.randn(9, 24)
PROBLEM = "1x9x20x24 f32"


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.setenv("VKPTE_CACHE", str(tmp_path / "cache"))
    vulkan_backend.export(MODEL, (X,), tmp_path / "m.pte")
    return tmp_path / "m.pte"


def shaders_of(program):
    assert_matches(program.run(X), MODEL(X))
    return {pipeline.shader for pipeline in compilation_of(program).plan.pipelines}


def test_the_command_times_the_variants_and_later_loads_use_the_winner(path, vkpte):
    (result,) = vkpte("tune", path, "--json").json
    assert (result["problem"], result["wrong"]) == (PROBLEM, [])
    assert {"registers", "shared"} <= result["seconds"].keys()
    with load(path) as program:
        device = engine_of(program).device
        assert json.loads(choices_path(device.physical).read_text()) == {PROBLEM: result["winner"]}
    add_choices(device.physical, {PROBLEM: "shared"})
    with load(path) as program:
        assert shaders_of(program) <= {"gemm_shared", "gemm_shared_subgroups"}
    choices_path(device.physical).write_text("[damaged")
    with load(path) as program:
        assert shaders_of(program) < {"gemm", "gemm_lanes"}


def test_a_fast_but_wrong_variant_cannot_win(path, monkeypatch):
    # It claims twice the columns that its shader makes, so it leaves half of the result undone.
    broken = variants.Variant("broken", "gemm", 8, 8, 4, panels=2)
    monkeypatch.setitem(variants.VARIANTS, "broken", broken)
    with load(path) as program:
        program.prepare()
        (result,) = tuning.tune(program)
    assert result.wrong == ["broken"] != [result.winner]


def test_the_command_takes_an_input_of_any_name(path, tmp_path, vkpte):
    class Named(nn.Linear):
        def forward(self, method):
            return super().forward(method)

    vulkan_backend.export(Named(24, 20), (X,), path)
    np.savez(tmp_path / "in.npz", method=X)
    result = vkpte("tune", path, "-i", tmp_path / "in.npz")
    assert (result.status, PROBLEM in result.out) == (0, True)
