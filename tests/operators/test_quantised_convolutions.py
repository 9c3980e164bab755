"""Convolutions with int8 weights, against eager ones that hold the same rounded weights."""

import copy

import pytest
import torch
from torch import nn

from tests import harness
from tests.comparing import assert_within
from tests.export.checks import Model
from vulkan_backend import export

OWN = "vkpte.convolution_quantized.default"
CONVOLUTIONS = nn.modules.conv._ConvNd

LAYERS = {
    "few channels": (lambda: nn.Conv2d(3, 20, 7, 2, 3), (2, 3, 13, 11)),
    "pointwise": (lambda: nn.Conv2d(70, 48, 1, bias=False), (1, 70, 9, 9)),
    "window": (lambda: nn.Conv2d(14, 40, 3, padding=1), (1, 14, 10, 9)),
    "dilated": (lambda: nn.Conv2d(5, 32, 3, dilation=2), (1, 5, 8, 9)),
    "depthwise": (lambda: nn.Conv2d(20, 20, 5, padding=2, groups=20), (2, 20, 6, 7)),
    "multiplied": (lambda: nn.Conv1d(16, 32, 3, groups=16), (1, 16, 9)),
    "grouped": (lambda: nn.Conv2d(12, 18, 3, groups=3), (1, 12, 6, 6)),
    "transposed": (lambda: nn.ConvTranspose2d(6, 10, 3, 2, 1, 1, groups=2), (1, 6, 5, 4)),
    "volume": (lambda: nn.Conv3d(2, 5, 2), (1, 2, 4, 5, 3)),
    "one pixel": (lambda: nn.Conv2d(64, 17, 3), (1, 64, 3, 3)),
}


def rounded(model):
    """A copy whose convolutions have each output's weights on 255 levels."""
    twin = copy.deepcopy(model)
    for layer in (each for each in twin.modules() if isinstance(each, CONVOLUTIONS)):
        grouped = layer.weight.data.unflatten(0, (layer.groups, -1))
        others = [1 if layer.transposed else 2, *range(3, grouped.dim())]
        scales = grouped.abs().amax(others, keepdim=True) / 127
        grouped.copy_((grouped / scales).round() * scales)
    return twin


def built(name):
    torch.manual_seed(0)
    make, shape = LAYERS[name]
    layer = make()
    norm = [nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d][len(shape) - 3](layer.out_channels)
    for values in (norm.weight, norm.bias, norm.running_mean):
        values.data.normal_()
    norm.weight.data[1] = 0
    return nn.Sequential(layer, norm, nn.ReLU()).eval(), torch.randn(shape)


def assert_agrees(path, x, expected, force, tolerance=2e-5):
    with harness.load(path, force) as program:
        assert_within(program.run(x), expected, tolerance)
        return program.stats.weight_bytes


@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_with_its_batch_norm(name, tmp_path):
    model, x = built(name)
    report = export(model, (x,), tmp_path / "m.pte", quantize="int8")
    assert report.delegated == {OWN: 1, "aten.relu.default": 1}
    assert report.weight_bytes == model[0].weight.numel() + 8 * model[0].out_channels
    device = ["native", "least Vulkan"][list(LAYERS).index(name) % 2]  # They take turns.
    assert_agrees(report.path, x, rounded(model)(x), harness.DEVICES[device])


@pytest.mark.parametrize(
    ("name", "variants"),
    [
        ("window", ["winograd", "dot"]),
        *(pytest.param(name, harness.VARIANTS, marks=pytest.mark.slow) for name in LAYERS),
    ],
)
def test_variants(name, variants, tmp_path):
    model, x = built(name)
    report = export(model, (x,), tmp_path / "m.pte", quantize="int8")
    for variant in map(harness.VARIANTS.get, variants):
        force = f"rounding,variant={variant.name}"
        assert_agrees(report.path, x, rounded(model)(x), force, variant.rounding_error or 2e-5)


@pytest.mark.parametrize(
    ("options", "tolerance"), [({"quantize": "int4"}, 2e-5), ({"precision": "fp16"}, 3e-3)]
)
def test_weights_stay_one_byte_on_the_device(options, tolerance, tmp_path):
    model, x = nn.Sequential(nn.Conv2d(64, 288, 3), nn.Conv2d(288, 64, 1)), torch.randn(1, 64, 5, 5)
    report = export(model.eval(), (x,), tmp_path / "m.pte", **{"quantize": "int8"} | options)
    resident = assert_agrees(report.path, x, rounded(model)(x), "", tolerance)
    assert resident < 0.27 * sum(p.nbytes for p in model.parameters())
    assert report.notes == ()


def test_a_shared_weight_is_stored_once_under_two_norms(tmp_path):
    first, second = nn.BatchNorm2d(64), nn.BatchNorm2d(64)
    second.running_var.uniform_(0.5, 2)
    model = Model(
        lambda m, x: m.second(m.layer(m.first(m.layer(x)))),
        layer=nn.Conv2d(64, 64, 3),
        first=first,
        second=second,
    )
    x = torch.randn(1, 64, 6, 6)
    report = export(model, (x,), tmp_path / "m.pte", quantize="int8")
    assert report.delegated == {OWN: 2}
    assert report.weight_bytes == 64 * 64 * 9 + 4 * 4 * 64
    assert_agrees(report.path, x, rounded(model)(x), "")


def test_the_smallest_kernels_stay_float(tmp_path):
    model = nn.Sequential(nn.Conv2d(1, 16, 3), nn.Conv2d(16, 160, 3)).eval()
    x = torch.randn(1, 1, 6, 6)
    report = export(model, (x,), tmp_path / "m.pte", quantize="int8")
    assert report.delegated == {"aten.convolution.default": 1, OWN: 1}
    assert_agrees(report.path, x, rounded(model[1])(model[0](x)), "")


def test_the_stock_target_keeps_floats_and_says_so(tmp_path):
    model, x = built("window")
    report = export(model, (x,), tmp_path / "m.pte", quantize="int8", target="stock")
    assert report.stock.runs
    assert any("convolutions keep float weights" in note for note in report.notes)
    assert_agrees(report.path, x, model(x), "")
