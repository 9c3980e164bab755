"""precision="fp16": half the bytes, a float32 interface, and no overflow on the way."""

import pytest
import torch
from torch import nn

from serialization.vk_graph import VkDataType, VkTensor
from tests.export.checks import Model, check, graphs

rn = torch.randn
HALF = {"precision": "fp16", "tolerance": 4e-3}


def test_weights_and_activations_are_half(tmp_path):
    model = nn.Sequential(nn.Linear(64, 48, bias=False), nn.GELU(), nn.Linear(48, 32, bias=False))
    report = check(tmp_path, model, rn(5, 64), **HALF)
    assert report.weight_bytes * 2 == sum(parameter.nbytes for parameter in model.parameters())
    (graph,) = graphs(report.path)
    tensors = [v for i, v in enumerate(graph.values) if i not in graph.input_ids]
    assert {v.datatype for v in tensors if isinstance(v, VkTensor)} == {VkDataType.FLOAT16}
    assert graph.values[graph.output_ids[0]].staging_datatype == VkDataType.FLOAT32


LOWEST = torch.finfo(torch.float32).min
OUT_OF_RANGE = {
    "squares": lambda m, x: (y := x * 900) / (y * y).mean(0).sqrt(),
    "sums": lambda m, x: (x.abs() * 9000).sum() / 1000,
    "huge constant": lambda m, x: (x + (x > 0) * m.huge).softmax(-1),
    "masked rows": lambda m, x: x.masked_fill(x[:, :1] > 0, LOWEST).softmax(-1),
    "positions": lambda m, x: (((x > 0).long().cumsum(1) + 5001).float() * 0.5).sin(),
}


@pytest.mark.parametrize("kind", OUT_OF_RANGE)
def test_values_that_half_cannot_hold(kind, tmp_path):
    check(tmp_path, Model(OUT_OF_RANGE[kind], huge=torch.full((20, 20), -3e5)), rn(20, 20), **HALF)


def test_half_state(tmp_path):
    model = Model(lambda m, i, x: m.cache.index_copy_(0, i, x * 2).mean(0), cache=rn(20, 30))
    calls = [(torch.tensor([row]), rn(1, 30)) for row in (3, 0, 19)]
    report = check(tmp_path, model, *calls[0], later=calls[1:], **HALF)
    assert report.weight_bytes == model.cache.nbytes // 2
