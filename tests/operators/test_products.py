"""The matrix-product kernels that GPUs get: which is chosen, and that each is right."""

import dataclasses
import itertools
import random

import numpy as np
import pytest
import torch
from torch import nn

from runtime_shim.compiler.compilation import split_all
from runtime_shim.compiler.kernels.variants import BASELINE, VARIANTS, Problem
from runtime_shim.compiler.operators.matmul import linear
from runtime_shim.compiler.operators.quantised import linear_blocks
from runtime_shim.compiler.planner import DeviceProfile, Planner, Worklist
from runtime_shim.compiler.tensor import BlobInfo, Tensor, Weight
from runtime_shim.debugging import profile
from runtime_shim.debugging.footprint import TYPICAL
from runtime_shim.limits import COOPERATIVE, DOT, FLOAT16, SUBGROUPS
from runtime_shim.player.device import open_device
from runtime_shim.player.player import temporary_player
from runtime_shim.profiles import DESKTOP, PROFILES
from serialization.dtypes import ScalarType
from serialization.plan.packing import Encoding, Plain
from serialization.vk.blocks import BlockFormat
from tests.comparing import assert_matches
from tests.harness import DEVICES, Function, load, shaders_of
from vkpte.doctor import products
from vkpte.doctor.case import Case
from vulkan_backend import export

GPU = dataclasses.replace(TYPICAL, features=frozenset({SUBGROUPS}), subgroup_size=32)
FOR_GPUS = [
    name
    for name, variant in VARIANTS.items()
    if name not in ("winograd", "half") and "lanes" not in name
]


def run(build, *arguments, profile=DESKTOP, **forced):
    """Asserts that the answer is right, and returns its variant, shaders and limits."""
    case = Case(0)
    build(case, *arguments)
    with temporary_player(open_device(avoiding=False), case.blobs) as player:
        limits = dataclasses.replace(player.limits.with_profile(profile), **forced)
        compilation = case.compile(DeviceProfile(limits))
        outputs = player.run(player.load(compilation.plan), case.inputs)
    (variant,) = {matmul.variant for _, matmul in compilation.matmuls} or [BASELINE]
    assert not case.fault(outputs, variant.rounding_error), arguments
    return variant, shaders_of(compilation), limits


@pytest.mark.parametrize("name", FOR_GPUS)
def test_each_variant_at_random_sizes(name):
    draw, wanted = random.Random(name), VARIANTS[name]
    kinds = {"": products.WEIGHT_TYPES, "f16": products.WEIGHT_TYPES[1:], "i8": ("int8", "int4")}
    for weights in draw.sample(kinds[wanted.rounds_to], 2):
        is_in_groups = weights == "int4" or wanted.rounds_to == "i8"
        depth = 32 * draw.randint(1, 9) if is_in_groups else draw.randint(1, 300)
        sizes = draw.randint(1, 2 * wanted.tile + 1), draw.randint(1, 150), depth
        variant, _, limits = run(products.linear, *sizes, weights, variant=name, rounding=True)
        assert (variant.name == name) == (wanted.feature in (None, *limits.features))


@pytest.mark.parametrize("name", [name for name in VARIANTS if name not in ("winograd", "half")])
@pytest.mark.parametrize("count", [1, pytest.param(20, marks=pytest.mark.slow)])
def test_each_variant_decodes_block_formats(name, count):
    draw, wanted = random.Random(name), VARIANTS[name]
    groups = (32, 64, 96, 128) if wanted.rounds_to == "i8" else (8, 32, 48, 128)
    forms = list(itertools.product(products.BLOCK_TYPES, groups))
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
        ("dot", 6),
        *(pytest.param(name, 5, marks=pytest.mark.slow) for name in VARIANTS if name != "winograd"),
    ],
)
def test_siblings_of_three_widths_share_a_dispatch(name, rows):
    _, shaders, _ = run(products.sibling_linears, rows, 96, (4, 3, 6), variant=name, rounding=True)
    assert len([shader for shader in shaders if shader != "round_rows"]) == 1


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
        (512, "f16", True, {"features": {FLOAT16}, "profile": PROFILES["mali"]}, "half"),
        (512, "f32", False, {"profile": PROFILES["mali"]}, "registers-4"),
        (512, "f32", False, {"profile": PROFILES["adreno"]}, "registers"),
        (512, "f32", False, {"profile": PROFILES["apple"]}, "shared"),
        (1, "packed_i4", False, {"profile": PROFILES["mali"]}, "row-team"),
        (512, "f32", False, {"features": {COOPERATIVE, DOT}, "rounding": True}, "shared-128"),
    ],
)
def test_the_choice_on_a_gpu_rounds_only_where_it_may(rows, weights, halves, changes, name):
    problem = Problem(1, rows, 2048, 2048, weights, halves, False)
    assert problem.choose(dataclasses.replace(GPU, **changes)).name == name


@pytest.mark.parametrize(
    ("profile", "rows", "name"),
    [
        ("adreno", 1, "row-subgroups"),
        ("adreno", 2, "dot"),
        ("mali", 512, "dot"),
        ("apple", 512, "shared"),
        ("nvidia", 48, "cooperative-int8"),
        ("nvidia", 512, "cooperative-int8-128"),
        ("baseline", 512, "registers-4"),
    ],
)
def test_a_roundable_input_reaches_the_profiles_fast_products(profile, rows, name):
    limits = dataclasses.replace(GPU, features=frozenset({SUBGROUPS, DOT, COOPERATIVE}))
    problem = Problem(1, rows, 2048, 2048, "packed_4_bits", False, False, roundable=True)
    assert problem.choose(limits.with_profile(PROFILES[profile])).name == name


def int8_rounded(x):
    groups = x.reshape(len(x), -1, 32).astype(np.float32)
    scales = np.abs(groups).max(-1, keepdims=True) * np.float32(1 / 127)
    return (np.rint(groups / scales) * scales).reshape(x.shape)


@pytest.mark.parametrize("profile", ["adreno", "mali", "nvidia"])
@pytest.mark.parametrize("weights", ["int8", "int4", *products.BLOCK_TYPES])
def test_products_of_rounded_inputs_are_exact_at_any_scale(profile, weights):
    """An input that int8 holds exactly leaves no error to allow for. Rows span 24 decades."""
    e, rows, depth = Case(0), 19, 1056
    x = int8_rounded(e.floats(rows, depth)) * 10.0 ** np.linspace(-12, 12, rows, dtype="f")[:, None]
    arguments, exact = products.quantised_matrix(e, 37, depth, weights, 32)
    name = "linear_blocks" if weights in products.BLOCK_TYPES else "linear_quantized"
    e.expect(e.call(f"{name}.default", e.input(x), *arguments, None, shape=(rows, 37)), None)
    with temporary_player(open_device(avoiding=False), e.blobs) as player:
        limits = player.limits.with_profile(PROFILES[profile])
        compilation = e.compile(DeviceProfile(limits, int8_activations=True))
        (got,) = player.run(player.load(compilation.plan), e.inputs)
    assert ("round_rows" in shaders_of(compilation)) == (DOT in limits.features)
    want = x.astype(np.float64) @ exact().T
    assert (np.abs(got - want).max(1) < 2e-5 * np.abs(want).max(1)).all()


def test_float16_products_that_overflow_are_made_again_in_float32(tmp_path):
    weight = torch.tensor([[4.0, 0, -4, 0, 1, 0, 0, 0]]).half().repeat(5, 2)
    x = torch.tensor([[30_000.0, 1, 30_000, 1, 3, 1, 1, 1]]).half().repeat(4, 2)
    path = export(Function(nn.functional.linear, [weight]), (x,), tmp_path / "m.pte").path
    with load(path, "variant=half") as program:
        assert program.run(x)[0].tolist() == [[6] * 5] * 4


@pytest.mark.parametrize(
    ("columns", "depth"), [(4096, 4096), (1024, 4096), (14336, 4096), (4096, 14336)]
)
def test_an_8b_models_prompt_fills_a_large_card_with_whole_tiles(columns, depth):
    features = frozenset({SUBGROUPS, DOT, COOPERATIVE})
    limits = dataclasses.replace(GPU, features=features, profile=PROFILES["nvidia"], matrix_side=16)
    planner = Planner(DeviceProfile(limits, int8_activations=True), Worklist())
    size = BlockFormat(4, 32).row_bytes(depth)
    packing = Plain(ScalarType.uint8, Encoding.PACKED_U8, columns * size)
    stored = Weight(BlobInfo(("key",), columns * size, "a weight"), packing)
    weight = Tensor(stored, Encoding.U8, (columns, size), (size, 1))
    linear_blocks(planner, planner.empty((1, 512, depth), Encoding.F32), weight, 4, 32, None)
    launches = split_all(planner, planner.worklist.launches)
    (launch,) = (each for each in launches if each.shader not in ("round_rows", "gemm_join"))
    assert (launch.shader, launch.arguments["rows"]) == ("gemm_cooperative", 512)
    assert launch.threads // launch.workgroup >= 256


def test_a_product_is_cut_along_its_columns_before_its_rows_go_below_a_tile():
    planner = Planner(DeviceProfile(dataclasses.replace(GPU, max_work=1 << 26)), Worklist())
    linear(
        planner,
        planner.empty((256, 1024), Encoding.F32),
        planner.empty((1024, 1024), Encoding.F32),
        None,
    )
    pieces = [e for e in split_all(planner, planner.worklist.launches) if "shared" in e.shader]
    assert len(pieces) == 8
    assert {each.arguments["rows"] for each in pieces} == {128}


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


@pytest.mark.parametrize("options", [{}, {"quantize": "int8"}, {"precision": "fp16"}], ids=str)
def test_winograd_keeps_a_nan_and_an_infinity_to_their_neighbours(options, tmp_path):
    model, x = nn.Conv2d(64, 72, 3, padding=1).requires_grad_(False), torch.randn(2, 64, 9, 10)
    path = export(model, (x,), tmp_path / "m.pte", **options).path
    x[0, 3, 4, 5], x[1, 0, 8, 0] = torch.nan, torch.inf
    with load(path, "variant=winograd") as winograd, load(path, "variant=registers") as plain:
        (got,), (want,) = winograd.run(x), plain.run(x)
    assert np.isnan(got[0]).sum() == 9 * 72
    np.testing.assert_allclose(got, want, atol=1e-2 if "precision" in options else 1e-4)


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
