"""The attention kernels against eager PyTorch: each argument, head size and way of splitting."""

import dataclasses
import math

import pytest
import torch
import torch.nn.functional as F

import vulkan_backend
from runtime_shim.compiler.compilation import split_all
from runtime_shim.compiler.operators.attention import cached_attention
from runtime_shim.compiler.planner import DeviceProfile, Planner, Worklist
from runtime_shim.compiler.tensor import F32, I32
from runtime_shim.debugging.footprint import TYPICAL, predict_memory
from runtime_shim.profiles import CPU
from serialization.model import Model
from tests.comparing import assert_matches
from tests.harness import DEVICES, Function, compilation_of, load, shaders_of

INF = math.inf
FLASH = {"attend", "attend_tile"}


def ran(path, model, inputs, devices, tolerance=2e-5):
    """The shaders that each device ran. All must give the model's answer."""
    vulkan_backend.export(model, inputs, path)
    found = {}
    for name in devices:
        with load(path, DEVICES[name]) as program:
            assert_matches(program.run(*inputs), model(*inputs), tolerance, f"on the {name} device")
            found[name] = shaders_of(compilation_of(program))
    return found


def heads(count, shared, length, keys, depth, columns, dtype=torch.float32):
    shapes = (count, length, depth), (shared, keys, depth), (shared, keys, columns)
    return tuple(torch.randn(1, *shape).to(dtype) for shape in shapes)


def repeated(x, count):
    batch, shared, keys, depth = x.shape
    wide = x[:, :, None].expand(batch, shared, count // shared, keys, depth)
    return wide.reshape(batch, count, keys, depth)


def with_every_argument(query, key, value, first, last, bias, sinks):
    count, slots = query.shape[1], torch.arange(key.shape[2])
    scores = query @ repeated(key, count).mT * 0.4
    scores = 1.5 * torch.tanh(scores / 1.5) + bias
    scores = scores.masked_fill((slots < first) | (slots > last), -INF)
    scores = torch.cat([scores, sinks.view(1, -1, 1, 1).expand(1, -1, query.shape[2], 1)], -1)
    weights = (scores - scores.max(-1, keepdim=True).values).softmax(-1)
    return weights[..., :-1] @ repeated(value, count)


@pytest.mark.parametrize(
    ("length", "keys", "shaders"),
    [
        (2, 70, {"attend"}),
        (1, 700, {"attend", "attend_merge"}),
        (25, 70, {"attend_tile"}),
        (7, 1100, {"attend_tile", "attend_merge"}),
    ],
)
def test_every_argument(length, keys, shaders, tmp_path):
    first = torch.randint(-5, keys // 2, (6, length, 1))
    last = torch.randint(keys // 3, keys + 5, (length, 1))
    first[0, 0], first[1, 0] = 2**31 - 1, -(2**31)
    weights = torch.randn(6, 1, keys), torch.tensor([0, 1, -1, 9, -INF, 3])
    first[4] = 0  # With neither a key nor a sink, a row would be NaN.
    inputs = *heads(6, 2, length, keys, 12, 20), first, last
    found = ran(tmp_path / "m.pte", Function(with_every_argument, weights), inputs, DEVICES)
    assert set(found["discrete"]) - {"map", "chain"} == shaders


@pytest.mark.parametrize("length", [1, 19])
@pytest.mark.parametrize(
    ("count", "shared", "depth", "columns", "dtype"),
    [
        (3, 1, 64, 64, torch.float16),
        (7, 1, 33, 130, torch.float32),
        (10, 1, 256, 256, torch.float32),
        (2, 2, 260, 261, torch.float32),
    ],
)
def test_head_sizes(length, count, shared, depth, columns, dtype, tmp_path):
    def attend(query, key, value, last):
        visible = torch.arange(45) <= last
        return F.scaled_dot_product_attention(query, key, value, visible, enable_gqa=True)

    inputs = (
        *heads(count, shared, length, 45, depth, columns, dtype),
        torch.randint(45, (length, 1)),
    )
    found = ran(tmp_path / "m.pte", Function(attend), inputs, ["discrete"])
    assert found["discrete"][0] in FLASH, "an operand was copied"


@pytest.mark.parametrize("length", [1, 19])
def test_bfloat16_keys_and_values_are_read_as_they_are(length, tmp_path):
    query, *stored = heads(2, 2, length, 40, 16, 6)
    model = Function(
        lambda q, k, v: F.scaled_dot_product_attention(q, k.float(), v.float()),
        [x.bfloat16() for x in stored],
    )
    assert ran(tmp_path / "m.pte", model, (query,), ["discrete"])["discrete"][0] in FLASH


@pytest.mark.parametrize(("length", "keys"), [(5, 600), (17, 40)])
def test_rows_that_see_nothing_and_values_that_are_not_finite(length, keys, tmp_path):
    def attend(query, key, value, mask):
        spelled = (query @ key.mT + mask).softmax(-1) @ value
        return F.scaled_dot_product_attention(query, key, value, mask), spelled

    query, key, value = heads(2, 2, length, keys, 8, 8)
    mask = torch.randn(length, keys)
    mask[0], mask[1], mask[2, : keys - 3] = -INF, torch.finfo(torch.float32).min, -INF
    query[0, 0, 3, 0], value[0, 1, -1, 0] = math.nan, 1e30
    ran(tmp_path / "m.pte", Function(attend), (query, key, value, mask), ["native", "discrete"])


def test_slots_past_the_positions_are_not_read(tmp_path):
    def attend(query, key, value, positions):
        visible = torch.arange(600) <= positions[:, None]
        return F.scaled_dot_product_attention(query, key, value, visible, enable_gqa=True)

    query, key, value = heads(8, 1, 3, 600, 8, 8)
    positions, path = torch.tensor([-1, 290, 300]), tmp_path / "m.pte"
    vulkan_backend.export(Function(attend), (query, key, value, positions), path)
    expected = attend(query, key, value, positions)
    key[:, :, 301:] = value[:, :, 301:] = math.nan
    for name in ("native", "discrete"):
        with load(path, DEVICES[name]) as program:
            assert_matches(program.run(query, key, value, positions), expected)


def test_a_long_context_is_shared_by_many_workgroups():
    planner = Planner(DeviceProfile(TYPICAL), Worklist())
    query, cache = planner.empty((1, 32, 1, 128), F32), planner.empty((1, 8, 32768, 128), F32)
    cached_attention(planner, query, cache, cache, planner.empty([1], I32), None)
    attend, merge = split_all(planner, planner.worklist.launches)
    assert (attend.constants["ROWS"], merge.shader) == (4, "attend_merge")
    assert attend.threads // attend.workgroup >= 256


@pytest.mark.parametrize("spelling", ["is_causal", "mask"])
def test_causal_attention_at_8192_tokens_takes_80_mib(spelling, tmp_path):
    def attend(*inputs):
        if spelling == "mask":
            return F.scaled_dot_product_attention(*inputs, torch.ones(8192, 8192).tril() > 0)
        return F.scaled_dot_product_attention(*inputs, is_causal=True)

    inputs = tuple(torch.empty(1, 8, 8192, 64) for _ in "qkv")
    vulkan_backend.export(Function(attend), inputs, tmp_path / "m.pte")
    software = dataclasses.replace(TYPICAL, max_loop=60_000, max_binding_bytes=1 << 27)
    with Model(tmp_path / "m.pte") as model:
        for limits in (TYPICAL, software, dataclasses.replace(software, profile=CPU)):
            footprint = predict_memory(model, limits=limits)
            assert not footprint.unplanned
            assert 64 << 20 <= footprint.activations <= 80 << 20
            assert footprint.weights < 1 << 20
