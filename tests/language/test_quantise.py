"""Quantised layers against eager ones that hold the same dequantised weights."""

import copy

import numpy as np
import pytest
import torch
from torch import nn
from torchao import quantization as ao

from serialization import ExportError, InputError
from tests import harness
from tests.comparing import assert_within
from tests.export.checks import Model, weight_blobs
from tests.language import tiny
from vkpte.bench.dequantised import dequantised
from vkpte.causal import export_causal
from vkpte.causal.widening import in_float32
from vulkan_backend import export

Q4, Q8 = "et_vk.linear_q4gsw.default", "aten._weight_int8pack_mm.default"
OWN, TABLE = "vkpte.linear_quantized.default", "vkpte.embedding_quantized.default"
STOCK_TABLE = "et_vk.embedding_q4gsw.default"
IDS = torch.tensor([[0, 19, 7], [3, 3, 11]])


def layers(width=64, outputs=12):
    torch.manual_seed(0)
    return nn.Sequential(nn.Embedding(20, width), nn.Linear(width, outputs)).eval()


def assert_agrees(path, expected, tolerance=1e-5):
    for force in harness.DEVICES.values():
        with harness.load(path, force) as program:
            assert_within(program.run(IDS), expected, tolerance)


@pytest.mark.parametrize(
    ("kind", "group", "width", "outputs", "operators"),
    [
        ("int8", None, 61, 13, {Q8, TABLE}),
        ("int4", None, 64, 12, {Q4, STOCK_TABLE}),
        ("int4", 8, 64, 10, {OWN, STOCK_TABLE}),
        ("int4", 128, 72, 12, {Q4, TABLE}),
        ("int4", None, 72, 12, {Q4, TABLE}),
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


@pytest.mark.parametrize(("kind", "group", "levels"), [("int8", 2048, 254), ("int4", 32, 8)])
def test_rounding_error_is_bounded(kind, group, levels):
    """Half a step, but for int4's short side, which is a whole one. Spans several chunks."""
    model = nn.Linear(2048, 300, dtype=torch.bfloat16).requires_grad_(False)
    model.weight *= torch.logspace(-3, 3, 300).unsqueeze(1)
    exact = model.weight.float().unflatten(1, (-1, group))
    error = (dequantised(model, kind).weight.view_as(exact) - exact).abs()
    assert (error <= 1.001 * exact.abs().amax(-1, keepdim=True) / levels).all()


def test_the_packed_layout(tmp_path):
    model = nn.Linear(16, 4, bias=False)
    scales = torch.arange(1.0, 9).view(4, 2)
    codes = torch.tensor([-8, 7, 0, 1, 2, -3, 4, -5]).repeat(4, 2)
    model.weight.data = codes * scales.repeat_interleave(8, 1)
    export(model, (torch.ones(1, 16),), tmp_path / "m.pte", quantize="int4", group_size=8)
    assert {blob.read() for blob in weight_blobs(tmp_path / "m.pte").values()} == {
        bytes([0xF0, 0x98, 0x5A, 0x3C] * 8),
        np.array([1, 3, 5, 7, 2, 4, 6, 8], np.float32).tobytes(),
    }


@pytest.mark.parametrize(
    ("family", "kind", "share"), [("llama", "int4", 0.2), ("gpt2", "int8", 0.3)]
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
        with harness.load(report.path, force) as program:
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


def test_a_weight_that_is_not_finite(tmp_path):
    model = layers()
    model[1].weight.data[3, 5] = torch.nan
    with pytest.raises(ExportError, match=r"'1\.weight' holds an infinity or a NaN"):
        export(model, (IDS,), tmp_path / "m.pte", quantize="int8")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"quantize": "int2"}, "use 'int8' or 'int4'"),
        ({"quantize": "int8", "group_size": 32}, "needs int4"),
        ({"quantize": "int4", "group_size": 12}, "multiple of 8"),
    ],
)
def test_wrong_options(options, message, tmp_path):
    with pytest.raises(InputError, match=message):
        export(layers(), (IDS,), tmp_path / "m.pte", **options)
