"""The profiler's accounting. No test here depends on how fast anything is."""

import dataclasses

import numpy as np
import pytest
import torch
from torch import nn

import runtime_shim
from runtime_shim.debugging import profile
from serialization import InputError
from tests.export.checks import Model
from tests.harness import DEVICES, engine_of, load
from vulkan_backend import export

ROWS, DEPTH, WIDTH = 24, 64, 32
X = torch.randn(ROWS, DEPTH)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    path = tmp_path_factory.mktemp("profile") / "m.pte"
    layers = nn.Linear(DEPTH, WIDTH), nn.ReLU(), nn.Softmax(-1)
    export(nn.Sequential(*layers).eval(), (X,), path)
    return path


@pytest.mark.parametrize("force", ["", DEVICES["discrete"]])
def test_each_call_has_its_time_arithmetic_and_bytes(path, force):
    with load(path, force) as program:
        expected = program.run(X)
        held = program.stats.device_bytes
        result = profile(program, [X], runs=2)
        assert program.stats.device_bytes == held
        np.testing.assert_array_equal(program.run(X), expected)
    linear, softmax = result.calls
    assert (linear.module, linear.operator) == ("0", "aten.linear.default")
    assert (linear.fused, softmax.module) == (["aten.relu.default"], "2")
    assert linear.dispatches[0].shader.startswith("gemm")
    assert linear.flops == 2 * ROWS * DEPTH * WIDTH
    assert linear.bytes == 4 * (ROWS * DEPTH + DEPTH * WIDTH + WIDTH + ROWS * WIDTH)
    assert softmax.bytes == 4 * 2 * ROWS * WIDTH
    assert linear.gflops == pytest.approx(linear.flops / linear.seconds / 1e9)
    assert result.clock == "gpu"
    assert 0 < linear.seconds < result.gpu_seconds < result.run_seconds
    assert result.prepack_seconds > 0 < result.compile_seconds


def test_a_queue_without_timestamps_is_timed_by_the_host(path, monkeypatch):
    with runtime_shim.load(path, memory_budget=1 << 20) as program:
        device = engine_of(program).device
        monkeypatch.setattr(
            device, "physical", dataclasses.replace(device.physical, timestamp_ns=0)
        )
        result = profile(program, {"input": X}, runs=1)
        with pytest.raises(InputError, match="runs is 0"):
            profile(program, [X], runs=0)
    assert result.clock == "host"
    assert [call.seconds > 0 for call in result.calls] == [True, True]


def test_cpu_operators_and_equal_partitions_keep_their_places(tmp_path):
    model = Model(lambda m, x: m.b(m.a(x).lgamma()).lgamma(), a=nn.Tanh(), b=nn.Tanh())
    export(model, (X,), tmp_path / "m.pte")
    with runtime_shim.load(tmp_path / "m.pte") as program:
        calls = profile(program, [X], runs=1).calls
    assert [call.module for call in calls] == ["a", None, "b", None]
    assert calls[1].operator == "aten::lgamma.out"


def test_only_the_rows_and_cache_slots_that_are_read_count(tmp_path):
    def attend(m, ids, positions):
        query = m.table(ids).view(1, 1, 1, 8)
        visible = torch.arange(64) <= positions.unsqueeze(1)
        return nn.functional.scaled_dot_product_attention(query, m.key, m.value, visible)

    cache = {name: torch.randn(1, 1, 64, 8) for name in ("key", "value")}
    inputs = torch.tensor([3]), torch.tensor([15])
    export(Model(attend, table=nn.Embedding(1000, 8), **cache), inputs, tmp_path / "m.pte")
    with runtime_shim.load(tmp_path / "m.pte") as program:
        lookup, attention = profile(program, inputs, runs=1).calls
    assert lookup.bytes < 200
    assert attention.dispatches[0].flops == 4 * 16 * 8
