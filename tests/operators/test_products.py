"""The matrix-product kernels that GPUs get: which is chosen, and that each is right."""

import dataclasses
import itertools
import random

import numpy as np
import pytest
import torch
from torch import nn

from runtime_shim.compiler.kernels.variants import BASELINE, VARIANTS, Gemv, Problem, Staged
from runtime_shim.compiler.planner import DeviceProfile
from runtime_shim.debugging import profile
from runtime_shim.debugging.footprint import TYPICAL
from runtime_shim.limits import COOPERATIVE, DOT, SUBGROUPS
from runtime_shim.player.device import open_device
from runtime_shim.player.player import temporary_player
from tests.comparing import assert_matches
from tests.harness import DEVICES, Function, load, shaders_of
from vkpte.doctor import products
from vkpte.doctor.exercise import Exercise
from vulkan_backend import export

GPU = dataclasses.replace(TYPICAL, gpu=True, features=frozenset({SUBGROUPS}), subgroup_size=32)
FOR_GPUS = [name for name, variant in VARIANTS.items() if isinstance(variant, Gemv | Staged)]


def run(build, *arguments, **forced):
    """Asserts that the answer is right, and returns its variant, shaders and limits."""
    exercise = Exercise(0)
    build(exercise, *arguments)
    with temporary_player(open_device(avoiding=False), exercise.blobs) as player:
        limits = dataclasses.replace(player.limits, gpu=True, **forced)
        compilation = exercise.compile(DeviceProfile(limits))
        outputs = player.run(player.load(compilation.plan), exercise.inputs)
    (variant,) = {matmul.variant for _, matmul in compilation.matmuls} or [BASELINE]
    assert not exercise.fault(outputs, variant.rounding_error), arguments
    return variant, shaders_of(compilation), limits


@pytest.mark.parametrize("name", FOR_GPUS)
def test_each_variant_at_random_sizes(name):
    draw, wanted = random.Random(name), VARIANTS[name]
    kinds = {"": products.WEIGHT_TYPES, "f16": products.WEIGHT_TYPES[1:], "i8": ("int8", "int4")}
    for weights in draw.sample(kinds[wanted.rounds_to], 2):
        depth = 32 * draw.randint(1, 9) if weights == "int4" else draw.randint(1, 300)
        sizes = draw.randint(1, 2 * wanted.tile + 1), draw.randint(1, 150), depth
        variant, _, limits = run(products.linear, *sizes, weights, variant=name, rounding=True)
        assert (variant.name == name) == (wanted.feature in (None, *limits.features))


@pytest.mark.parametrize("name", [name for name in VARIANTS if name != "winograd"])
@pytest.mark.parametrize("count", [1, pytest.param(20, marks=pytest.mark.slow)])
def test_each_variant_decodes_block_formats(name, count):
    draw, wanted = random.Random(name), VARIANTS[name]
    forms = list(itertools.product(products.BLOCK_TYPES, (8, 32, 48, 128)))
    for weights, group in draw.sample(forms, count):
        sizes = draw.randint(1, wanted.tile + 1), draw.randint(1, 70), group * draw.randint(1, 7)
        arguments = *sizes, weights, np.float32, group
        variant, _, limits = run(products.linear, *arguments, variant=name, rounding=True)
        assert (variant.name == name) == (wanted.feature in (None, *limits.features))


@pytest.mark.parametrize(
    ("name", "rows"),
    [
        ("lanes-row", 1),
        ("row-subgroups", 1),
        ("shared", 33),
        *(pytest.param(name, 5, marks=pytest.mark.slow) for name in VARIANTS if name != "winograd"),
    ],
)
def test_siblings_of_three_widths_share_a_dispatch(name, rows):
    _, shaders, _ = run(products.sibling_linears, rows, 96, (4, 3, 6), variant=name, rounding=True)
    assert len(shaders) == 1


@pytest.mark.parametrize("weights", ["int8", "int4", *products.BLOCK_TYPES])
def test_a_quantised_table_that_is_too_large_to_bind(weights):
    _, shaders, _ = run(products.table, 300, 72, weights, 24, max_binding_bytes=8192)
    assert shaders.count("gemm_lookup") > 1


@pytest.mark.parametrize(
    ("rows", "depth", "weights"),
    [(5, 8224, "3-bit blocks"), (1, 8231, "float32"), (5, 8224, "int4"), (37, 1031, "bfloat16")],
)
def test_workgroups_share_the_long_sums_of_a_narrow_result(rows, depth, weights):
    variant, shaders, _ = run(products.linear, rows, 21, depth, weights)
    assert variant.split_k == 2
    assert shaders[-2:] == [variant.shader, "gemm_join"]


def test_a_float16_input_is_not_widened_first():
    variant, shaders, _ = run(products.linear, 70, 48, 64, "int4", np.float16)
    assert shaders == [variant.shader]


@pytest.mark.parametrize(
    ("rows", "weights", "halves", "changes", "name"),
    [
        (1, "packed_i4", False, {}, "row-subgroups"),
        (1, "packed_i4", False, {"features": frozenset()}, "row-team"),
        (3, "f32", False, {}, "subgroups-4"),
        (15, "f32", False, {}, "subgroups-8"),
        (512, "f32", False, {}, "shared-128"),
        (512, "packed_i4", False, {"features": {COOPERATIVE, DOT}}, "shared-128"),
        (512, "packed_i4", True, {"features": {COOPERATIVE, DOT}}, "cooperative-128"),
        (512, "bf16", False, {"features": {COOPERATIVE}, "rounding": True}, "cooperative-128"),
        (512, "packed_i8", False, {"features": {DOT}, "rounding": True}, "dot"),
        (512, "f32", False, {"features": {COOPERATIVE, DOT}, "rounding": True}, "shared-128"),
    ],
)
def test_the_choice_on_a_gpu_rounds_only_where_it_may(rows, weights, halves, changes, name):
    problem = Problem(1, rows, 2048, 2048, weights, halves, False)
    assert problem.choose(dataclasses.replace(GPU, **changes)).name == name


@pytest.mark.parametrize(
    ("side", "channels", "chosen"),
    [(56, 64, True), (28, 128, True), (14, 256, False), (224, 3, False), (256, 1024, False)],
)
def test_winograd_is_chosen_where_it_saves_time_in_little_memory(side, channels, chosen):
    problem = Problem(1, side * side, max(channels, 64), 9 * channels, "f32", False, False, True)
    assert (problem.choose(GPU).name == "winograd") == chosen


class Residual(nn.Module):
    def __init__(self, channels, columns, padding, after):
        super().__init__()
        self.convolution = nn.Conv2d(channels, columns, 3, padding=padding)
        self.after = after

    def forward(self, x, residual):
        return self.after(self.convolution(x) + residual.permute(0, 3, 1, 2))


@pytest.mark.parametrize(
    ("shape", "columns", "padding", "after", "options", "device"),
    [
        ((1, 8, 8, 8), 16, 1, torch.relu, {}, ""),
        ((3, 5, 9, 14), 19, 0, nn.functional.silu, {}, DEVICES["least Vulkan"]),
        ((2, 3, 23, 17), 7, 2, torch.relu, {}, DEVICES["minimal"]),
        ((1, 7, 13, 6), 33, 1, torch.tanh, {"precision": "fp16"}, "gpu"),
    ],
)
def test_winograd(shape, columns, padding, after, options, device, tmp_path):
    torch.manual_seed(0)
    model = Residual(shape[1], columns, padding, after).requires_grad_(False)
    sizes = [size + 2 * padding - 2 for size in shape[2:]]
    inputs = torch.randn(shape), torch.randn(shape[0], *sizes, columns)
    report = export(model, inputs, tmp_path / "m.pte", **options)
    with load(report.path, f"{device},variant=winograd") as program:
        assert_matches(program.run(*inputs), model(*inputs), 4e-3 if options else 2e-5)
        shaders = [dispatch.shader for dispatch in profile(program, inputs, runs=1).dispatches]
    assert shaders.count("winograd_weights") == 1
    assert (shaders.count("winograd_sums") > 1) == (device == DEVICES["minimal"])


def test_winograd_takes_computed_weights_and_leaves_other_convolutions(tmp_path):
    def convolutions(x, w):
        others = {"stride": 2}, {"dilation": (2, 1)}
        return [nn.functional.conv2d(x, w, **options) for options in ({}, *others)]

    inputs = torch.randn(1, 4, 12, 12), torch.randn(5, 4, 3, 3)
    report = export(Function(convolutions), inputs, tmp_path / "m.pte")
    with load(report.path, "variant=winograd") as program:
        assert_matches(program.run(*inputs), convolutions(*inputs), 2e-5)
        shaders = [dispatch.shader for dispatch in profile(program, inputs, runs=1).dispatches]
    assert shaders.count("winograd_sums") == 1
