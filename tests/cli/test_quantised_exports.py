"""The export check and `compare`, on int8 convolutions and on a model that PT2E has quantised."""

import numpy as np
import pytest
import torch
from torch import nn

from tests.cli.test_export_check import assert_refused, scale_kernel, traced
from tests.export.test_pt2e import converted, xnnpack

pytestmark = pytest.mark.usefixtures("folder")


def network():
    torch.manual_seed(0)
    layers = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.ConvTranspose2d(8, 6, 2, groups=2)
    layers[1].weight.data.normal_()
    np.savez("x.npz", input=(x := torch.randn(2, 3, 5, 5)))
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(96, 8)).eval(), x


def test_convolutions_are_judged_with_their_rounded_weights(vkpte, monkeypatch):
    options = traced(*network()), "--quantize", "int4"
    verdict = vkpte("export", *options, "-o", "m.pte", "--json").json["check"]
    assert verdict["gap_after_rounding"] < 1e-5 < verdict["gap"]
    compared = vkpte("compare", options[0], "m.pte", "--inputs", "x.npz", "--json").json
    assert len(compared["quantisation_losses"]) == 3
    scale_kernel(monkeypatch, "vkpte.convolution_quantized.default", 1.01)
    assert_refused(vkpte, "the gap in", *options)


def test_a_converted_model(vkpte):
    model, x = network()
    source = traced(converted(model, (x,), xnnpack(is_per_channel=True)), x)
    found = vkpte("export", source, "-o", "m.pte", "--json").json
    assert found["check"]["checked"] and not found["cpu_operators"]
    compared = vkpte("compare", source, "m.pte", "--inputs", "x.npz")
    assert compared.status == 0, compared.out + compared.err
