"""Results that a model rounds to whole numbers must not be a little too small."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from transformers.models.t5.modeling_t5 import T5Attention

import vulkan_backend
from tests.harness import Function, load

N = torch.arange(1.0, 1001)
BUCKETS = T5Attention._relative_position_bucket
SPREAD = torch.randn(2, 20_000) * 10 ** (torch.rand(2, 20_000) * 16 - 8)

EXACT = {
    "x / x": (lambda x: torch.trunc(x / x), N),
    "floor": (lambda a, b: torch.floor(a / b), N * N.flip(0), N),
    "long": (lambda a, b: (a / b).long(), N * -7, N),
    "by a number": (lambda a: (a / 49).long(), N * 49),
    "trunc mode": (lambda a, b: a.div(b, rounding_mode="trunc"), N * N.flip(0), N),
    "floor mode": (lambda a, b: a // b, (N + 2**23) * 2, torch.tensor([2.0])),
    "remainder": (lambda a, b: (a % b, a.fmod(b)), N * N.flip(0), N),
    "quotients": (torch.div, *SPREAD),
    "huge divisors": (torch.div, torch.tensor([3e38, -(2.0**127)]), torch.tensor([3e38, 2.0**127])),
    "reciprocal": (torch.reciprocal, N),
    "after a product": (lambda x, w: (x @ w / 7).floor(), N[:, None] * 7, torch.ones(1, 3)),
    "tiny operands": (torch.div, N * 7 * 2.0**-125, N * 2.0**-125),
    "mean": (lambda x: x.mean(1), N[:, None].expand(-1, 41).clone()),
    "average": (lambda x: F.avg_pool1d(x, 7, 3), N[:, None].expand(-1, 13).clone()),
    "saturation": (lambda x: (x.sigmoid(), x.tanh(), F.hardsigmoid(x)), N + 17),
    "sqrt": (torch.sqrt, N * N),
    "log2": (torch.log2, 2 ** torch.arange(-40.0, 40)),
    "log10": (torch.log10, torch.tensor([10.0**n for n in range(11)])),
    "pow": (lambda x: 2**x, torch.arange(-31.0, 32)),
    "T5": (lambda x: (BUCKETS(x), BUCKETS(x, False), BUCKETS(x, True, 64, 256)), N.long() - 500),
}


def run(function, inputs, folder):
    report = vulkan_backend.export(Function(function), tuple(inputs), folder / "m.pte")
    assert not report.cpu_operators
    with load(report.path) as program:
        return program.run(*inputs)


@pytest.mark.parametrize("name", EXACT)
def test_the_answer_is_exactly_pytorchs(name, tmp_path):
    function, *inputs = EXACT[name]
    expected = function(*inputs)
    expected = expected if isinstance(expected, tuple) else [expected]
    for got, want in zip(run(function, inputs, tmp_path), expected, strict=True):
        np.testing.assert_array_equal(got, want.numpy(), strict=True)


def test_the_angles_of_a_long_context_keep_their_digits(tmp_path):
    angles = torch.cat([torch.rand(5000) * 2**20, N + 32768, N * math.pi / 2])
    angles = torch.cat([angles, -angles, 1.2 ** torch.arange(-400.0, 486)])
    got = run(lambda x: (x.sin(), x.cos()), [angles], tmp_path)
    np.testing.assert_allclose(got, [angles.double().sin(), angles.double().cos()], 3e-7)


def test_logarithms_are_good_to_the_last_digits(tmp_path):
    x = torch.cat([SPREAD[0].abs(), 1 + torch.randn(999) / 1e3])
    functions = torch.log, torch.log2, torch.log10
    got = run(lambda x: [f(x) for f in functions], [x], tmp_path)
    np.testing.assert_allclose(got, [f(x.double()) for f in functions], 3e-7)
