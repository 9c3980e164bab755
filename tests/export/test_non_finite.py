"""A rewrite keeps NaNs and infinities where torch has them, and adds none."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.export import Dim

from tests.comparing import assert_matches
from tests.harness import Function, check, load
from vulkan_backend import export

LOWEST = torch.finfo(torch.float32).min


@pytest.mark.parametrize("queries", [2, 20])
def test_a_masked_key_hides_its_nan(queries, tmp_path):
    def attend(q, k, v, pad):
        scores, pad = q @ k.mT, pad[:, None, None]
        return scores.masked_fill(pad, LOWEST).softmax(-1) @ v

    q, k, v = torch.randn(2, 2, queries, 8), torch.randn(2, 2, 5, 8), torch.randn(2, 2, 5, 8)
    k[:, :, 3], k[:, :, 4] = math.nan, math.inf
    # The second row of the batch is all padding, which torch gives equal weights.
    pad = torch.tensor([[False] * 3 + [True] * 2, [True] * 5])
    report = check(Function(attend), (q, k, v, pad), tmp_path / "m.pte")
    assert "vkpte.attention.default" in report.delegated


def spoiled_image(height, width):
    x = torch.rand(1, 3, height, width)
    x[0, 0, 0, 0], x[0, 1, height // 2, width // 2] = math.nan, math.inf
    x[0, 2, -1, 3], x[0, 2, -1, 5] = math.inf, -math.inf
    return x


@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
def test_an_antialiased_resize_spoils_only_neighbours(mode, tmp_path):
    def resize(x):
        height, width = x.shape[2:]
        options = [{"size": (8, 21)}, {"size": (height // 3, width + 4)}, {"scale_factor": 0.4}]
        return [F.interpolate(x, mode=mode, antialias=True, **each) for each in options]

    shapes = (({2: Dim.DYNAMIC(min=8, max=64), 3: Dim.DYNAMIC(min=8, max=64)},),)
    path = tmp_path / "m.pte"
    report = export(Function(resize), (spoiled_image(30, 26),), path, dynamic_shapes=shapes)
    assert not report.cpu_operators
    with load(path) as program:
        for x in spoiled_image(32, 21), spoiled_image(13, 50):
            assert_matches(program.run(x), resize(x))


@pytest.mark.parametrize("corners", [False, True])
def test_a_bilinear_resize_spoils_what_torch_does(corners, tmp_path):
    """Some sizes give a neighbour the weight zero, and some leave an axis as it is."""
    sizes = (16, 14), (17, 17), (18, 36), (9, 14), (5, 9), (9, 9), (3, 3), (27, 27), (80, 72)

    def resize(x):
        return [F.interpolate(x, size, mode="bilinear", align_corners=corners) for size in sizes]

    check(Function(resize), (spoiled_image(9, 9),), tmp_path / "m.pte", devices=["native"])


def test_the_logarithm_of_a_tiny_probability_is_finite_where_torchs_is(tmp_path):
    def logarithms(x, index):
        chances = x.softmax(1)
        picked = chances.gather(1, index).t()
        others = x.sigmoid(), (x * 1).exp(), F.softplus(x)
        return chances.log(), picked.log2(), chances[:, 1].log10(), *map(torch.log, others)

    x = torch.tensor([[0.0, -88], [0, -92], [0, -200], [1, 2], [0, 100], [0, -math.inf]])
    x[4, 0] = 8
    check(Function(logarithms), (x, torch.ones(6, 1).long()), tmp_path / "m.pte", tolerance=1e-4)
