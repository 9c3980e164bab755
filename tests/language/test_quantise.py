"""Quantised layers against eager ones that hold the same dequantised weights."""

import copy

import numpy as np
import pytest
import torch
from torch import nn
from torchao import quantization as ao

from runtime_shim.compiler.planner import DeviceProfile
from runtime_shim.debugging.footprint import TYPICAL
from serialization import ExportError, InputError
from serialization.vk.blocks import PLANES, BlockFormat
from tests import harness
from tests.comparing import assert_within
from tests.export.checks import Model, weight_blobs
from tests.language import tiny
from vkpte.causal import export_causal
from vkpte.causal.widening import in_float32
from vkpte.debugging.stored_weights import dequantised
from vkpte.doctor.case import Case
from vulkan_backend import export
from vulkan_backend.quantise.schemes import BlockScheme, ScaledScheme

Q4, Q8 = "et_vk.linear_q4gsw.default", "aten._weight_int8pack_mm.default"
OWN, TABLE = "vkpte.linear_quantized.default", "vkpte.embedding_quantized.default"
BLOCKS = {"vkpte.linear_blocks.default", "vkpte.embedding_blocks.default"}
IDS = torch.tensor([[0, 19, 7], [3, 3, 11]])


def layers(width=64, outputs=12):
    torch.manual_seed(0)
    return nn.Sequential(nn.Embedding(20, width), nn.Linear(width, outputs)).eval()


def assert_agrees(path, expected, tolerance=1e-5):
    for force in harness.DEVICES.values():
        with harness.load(path, force, exact=True) as program:
            assert_within(program.run(IDS), expected, tolerance)


@pytest.mark.parametrize(
    ("kind", "group", "width", "outputs", "operators"),
    [
        ("int8", None, 61, 13, {Q8, TABLE}),
        ("int4", None, 64, 12, BLOCKS),
        ("int4", 8, 64, 40, BLOCKS),
        ("int4", 128, 72, 12, BLOCKS),
        ("int4", None, 72, 12, BLOCKS),
        ("int4", None, 61, 12, {Q8, TABLE}),
    ],
)
def test_layers(kind, group, width, outputs, operators, tmp_path):
    model = layers(width, outputs)
    model[1].weight.data[2] = 0
    report = export(model, (IDS,), tmp_path / "m.pte", quantize=kind, group_size=group)
    assert report.delegated.keys() - {"aten.add.Tensor"} == operators
    assert_agrees(report.path, dequantised(model, kind, group or 32)(IDS))


@pytest.mark.parametrize("kind", ["int8", "int4"])
def test_every_variant_takes_quantised_weights(kind, tmp_path):
    model = layers(72, 20)
    report = export(model, (IDS,), tmp_path / "m.pte", quantize=kind)
    for name, variant in harness.VARIANTS.items():
        with harness.load(report.path, f"rounding,variant={name}") as program:
            allowed = variant.rounding_error or 1e-5
            assert_within(program.run(IDS), dequantised(model, kind)(IDS), allowed)


@pytest.mark.parametrize(
    "scheme",
    [ScaledScheme(8, 2048), ScaledScheme(4, 32), *(BlockScheme(bits, 32) for bits in PLANES)],
    ids=str,
)
def test_the_search_beats_the_plain_range_at_any_magnitude(scheme):
    rows = torch.randn(60, 2048, generator=torch.Generator().manual_seed(0))
    rows *= torch.logspace(-8, 5, 60).unsqueeze(1)
    rows[7] = 0
    groups = rows.unflatten(1, (-1, scheme.group))
    stored = scheme.store(rounded := scheme.round(rows))
    assert stored.shape == (60, scheme.row_bytes(2048))
    assert torch.equal(scheme.values(stored, 2048), rounded.values())
    assert not rounded.values()[7].any()
    low, high = groups.aminmax(dim=2)
    span = high - low if isinstance(scheme, BlockScheme) else 2 * torch.maximum(high, -low)
    plain = (span / scheme.top).square().mean(1) / 12
    ratios = ((rounded.values() - rows).square().mean(1) / plain).nan_to_num(0)
    assert ratios.max() < 1.15
    assert ratios.mean() < (0.92 if scheme.bits < 6 else 1.02)


def test_the_packed_layout_for_the_stock_runtime(tmp_path):
    model = nn.Linear(16, 4, bias=False)
    scales = torch.arange(1.0, 9).view(4, 2)
    codes = torch.tensor([-8, 7, 0, 1, 2, -3, 4, -5]).repeat(4, 2)
    model.weight.data = codes * scales.repeat_interleave(8, 1)
    options = {"quantize": "int4", "group_size": 8, "target": "stock"}
    export(model, (torch.ones(1, 16),), tmp_path / "m.pte", **options)
    assert {blob.read() for blob in weight_blobs(tmp_path / "m.pte").values()} == {
        bytes([0xF0, 0x98, 0x5A, 0x3C] * 8),
        np.array([1, 3, 5, 7, 2, 4, 6, 8], np.float32).tobytes(),
    }


def test_the_layout_of_a_block_format():
    codes = np.array([[0, 31, 16, 1, 2, 19, 4, 5, 16, 0, 0, 0, 0, 0, 0, 17]], np.uint8)
    scales, zeros = np.float32([[1, 1.5 / 1024]]), np.float32([[0.5, 31.5]])
    row = BlockFormat(5, 8).pack(codes, scales, zeros)
    low, high = [0xF0, 0x10, 0x32, 0x54, 0, 0, 0, 0x10], [0b0110, 0b0001, 0b0010, 0b1000]
    headers = np.array([40 << 10 | 1, 30 << 10 | 8 << 6 | 63], "<u2")
    assert row.tobytes() == headers.tobytes() + bytes(high + low)
    expected = (codes - zeros.repeat(8, 1)) * scales.repeat(8, 1)
    np.testing.assert_array_equal(BlockFormat(5, 8).unpack(row, 16), expected)


def test_int4_gives_a_fifth_bit_to_vocabularies_and_to_layers_that_narrow(tmp_path):
    model = nn.Sequential(nn.Embedding(768, 64), nn.Linear(64, 128), nn.Linear(128, 64)).eval()
    report = export(model, (IDS,), tmp_path / "m.pte", quantize="int4")
    assert report.quantised.weights == {"int4": 128 * 64, "int5": (768 + 128) * 64}
    assert report.quantised.bits_per_weight == 5.375
    assert report.weight_bytes == 5.375 * 1024 * 64 / 8 + 4 * (128 + 64)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((7, 32), "codes of 7 bits"),
        ((4, 12), "multiple of 8"),
        ((4, 24), "divide"),
        ((5, 32), "44"),
    ],
)
def test_the_runtime_checks_a_block_format(arguments, message):
    e = Case(0)
    x, weight = e.input(e.floats(1, 64)), e.constant(np.zeros((4, 36), np.uint8))
    e.expect(e.call("linear_blocks.default", x, weight, *arguments, None, shape=(1, 4)), None)
    with pytest.raises(InputError, match=message):
        e.compile(DeviceProfile(TYPICAL))


@pytest.mark.parametrize(
    ("family", "kind", "share"),
    [("llama", "int4", 0.2), pytest.param("gpt2", "int8", 0.3, marks=pytest.mark.slow)],
)
def test_a_language_model_stores_its_tied_pair_once(family, kind, share, tmp_path):
    model = tiny.model(family, vocab_size=4099)
    size = sum(p.nbytes for p in model.parameters())
    report = export_causal(
        model,
        None,
        tmp_path / "m.pte",
        max_context=160,
        forward=False,
        quantize=kind,
        cache_precision="fp32",
    )
    eager = dequantised(in_float32(model), kind)
    for force in harness.DEVICES.values():
        with harness.load(report.path, force, exact=True) as program:
            tiny.assert_decodes_like(eager, program)
            assert program.stats.weight_bytes < share * size
    assert report.weight_bytes < share * size


@pytest.mark.parametrize(
    ("config", "operator"),
    [
        (ao.IntxWeightOnlyConfig(torch.int4, ao.PerGroup(32)), Q4),
        (ao.IntxWeightOnlyConfig(torch.int8, ao.PerAxis(0)), Q8),
        (ao.IntxWeightOnlyConfig(torch.int8, ao.PerGroup(16)), OWN),
        (ao.IntxWeightOnlyConfig(torch.int4, ao.PerGroup(32), ao.MappingType.ASYMMETRIC), OWN),
        (ao.IntxWeightOnlyConfig(torch.int4, ao.PerGroup(4)), "aten.linear.default"),
        (ao.Int8WeightOnlyConfig(), Q8),
    ],
)
def test_torchao_weights(config, operator, tmp_path):
    model = layers()
    kinds = nn.Linear if isinstance(config, ao.Int8WeightOnlyConfig) else nn.Linear | nn.Embedding
    ao.quantize_(model, config, lambda module, _: isinstance(module, kinds))
    report = export(model, (IDS,), tmp_path / "m.pte")
    assert (report.delegated.get(operator), report.cpu_operators) == (1, ())
    assert_agrees(report.path, model(IDS))


def test_a_torchao_language_model(tmp_path):
    model = tiny.model("qwen2")
    ao.quantize_(model, ao.IntxWeightOnlyConfig(torch.int4, ao.PerGroup(32)))
    eager = copy.deepcopy(model)
    report = export_causal(model, None, tmp_path / "m.pte", max_context=160, forward=False)
    assert report.delegated[Q4] == 14
    with harness.load(report.path) as program:
        tiny.assert_decodes_like(eager, program)


def test_a_weight_that_something_else_reads_stays_exact(tmp_path):
    model = Model(lambda m, x: m.layer(x) + (m.layer.weight * x).sum(), layer=nn.Linear(256, 128))
    harness.check(model, (torch.randn(1, 256),), tmp_path / "m.pte", quantize="int4")


@pytest.mark.parametrize("options", [{"quantize": "int4"}, {"bits": 4.5}])
@pytest.mark.parametrize("rows", [slice(None), slice(3, 4)])
def test_weights_too_small_for_blocks_get_int8(options, rows, tmp_path):
    model, x = nn.Linear(64, 16, bias=False).eval().requires_grad_(False), torch.randn(2, 64)
    model.weight[rows] *= 1e-13
    report = export(model, (x,), tmp_path / "m.pte", **options)
    assert "'weight' fell back to int8" in report.notes[0]
    with harness.load(report.path) as program:
        got, want = program.run(x)[0][:, rows] * 1e13, model(x)[:, rows].numpy() * 1e13
    np.testing.assert_allclose(got, want, atol=0.02)


def test_bits_with_a_group_size(tmp_path):
    model, x = nn.Linear(128, 64).eval(), torch.ones(1, 128)
    report = export(model, (x,), tmp_path / "m.pte", bits=4.5, group_size=64)
    assert report.quantised.bits_per_weight == 4.25


def test_a_weight_that_is_not_finite(tmp_path):
    model = layers()
    model[1].weight.data[3, 5] = torch.nan
    with pytest.raises(ExportError, match=r"'1\.weight' holds an infinity or a NaN"):
        export(model, (IDS,), tmp_path / "m.pte", quantize="int8")
    model[1].weight.data[3, 5] = 1e12
    with pytest.raises(ExportError, match=r"'1\.weight' holds 1e\+12.*use quantize='int8'"):
        export(model, (IDS,), tmp_path / "m.pte", quantize="int4")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"quantize": "int2"}, "use 'int8' or 'int4'"),
        ({"quantize": "int8", "group_size": 32}, "needs int4"),
        ({"quantize": "int4", "group_size": 12}, "multiple of 8"),
        ({"bits": 3}, "from 3.5 to 8.5"),
        ({"bits": float("nan")}, "from 3.5 to 8.5"),
        ({"bits": 5, "quantize": "int8"}, "give only one"),
        ({"bits": 5, "target": "stock"}, "C.. runtime lacks"),
        ({"calibration": [(IDS,)]}, "give quantize or bits"),
        ({"bits": 5, "calibration": []}, "calibration is empty"),
        ({"bits": 5, "calibration": IDS}, "calibration is a Tensor"),
        ({"bits": 5, "calibration": {"decode": [(IDS,)]}}, "keyed by some of"),
        ({"bits": 5, "calibration": [(IDS, IDS)]}, "sample 0 is not in the form"),
        ({"bits": 5, "calibration": [IDS, IDS[:1]]}, r"int64\[1, 3\] in calibration sample 1"),
        ({"bits": 5, "calibration": [IDS + 9]}, "fails in layer '0'"),
    ],
)
def test_wrong_options(options, message, tmp_path):
    with pytest.raises(InputError, match=message):
        export(layers(), (IDS,), tmp_path / "m.pte", **options)
