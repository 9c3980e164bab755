"""Kernels whose threads share a long row or one address: their answers and their plans."""

import dataclasses
import math

import pytest
import torch
import torch.nn.functional as F

from runtime_shim.compiler.compilation import split_all
from runtime_shim.compiler.operators import OPERATORS
from runtime_shim.compiler.planner import DeviceProfile, Planner, Worklist
from runtime_shim.compiler.tensor import F32
from runtime_shim.debugging.footprint import TYPICAL
from tests.harness import Function, check

INF, NAN = math.inf, math.nan
BOTH = ["native", "discrete"]


def planned(name, shape, *arguments, limits=TYPICAL):
    """The dispatches of one call, by default on a desktop GPU, which has long loops."""
    planner = Planner(DeviceProfile(limits), Worklist())
    OPERATORS[name].function(planner, planner.empty(shape, F32), *arguments)
    return split_all(planner, planner.worklist.launches)


@pytest.mark.parametrize(
    ("name", "shape", "arguments"),
    [
        ("aten._softmax.default", (2_000_000, 2), (0,)),
        ("aten._log_softmax.default", (1, 4_000_000), (1,)),
        ("aten.native_layer_norm.default", (2, 2_000_000), ([2_000_000], None, None, 1e-5)),
        ("aten.amax.default", (2_000_000, 2), (0,)),
    ],
)
def test_a_long_row_is_shared_by_many_threads(name, shape, arguments):
    launches = planned(name, shape, *arguments)
    for launch in launches:
        assert launch.operands["source"].count <= 256 * launch.threads
    # So the tests on a CPU driver, whose loops are short, run what a GPU runs.
    capped = planned(name, shape, *arguments, limits=dataclasses.replace(TYPICAL, max_loop=60_000))
    assert [launch.threads for launch in capped] == [launch.threads for launch in launches]


def test_a_softmax_down_two_million_rows(tmp_path):
    x = torch.randn(2_000_000, 2)
    x[:1_000_000, 1] = -INF

    def softmax(x):
        exact = x if torch.compiler.is_exporting() else x.double()  # Eager adds them up one by one.
        return exact.softmax(0).float() * len(x)

    check(Function(softmax), (x,), tmp_path / "m.pte", devices=["discrete"])


@pytest.mark.parametrize("length", [200, 20_004, 20_005])
def test_softmax_of_values_that_are_not_finite(length, tmp_path):
    x = torch.randn(6, length)
    x[0], x[1], x[2, :-3], x[3, -1], x[4, 7] = -INF, torch.finfo(x.dtype).min, -INF, NAN, INF
    model = Function(lambda x: (x.softmax(1) * length, x.log_softmax(1)))
    check(model, (x,), tmp_path / "m.pte", devices=BOTH)


@pytest.mark.parametrize(("length", "dtype"), [(20_004, torch.float16), (20_005, torch.float32)])
def test_norms_of_rows_whose_parts_differ(length, dtype, tmp_path):
    def norms(x, weight, bias):
        return F.layer_norm(x, [length], weight, bias), F.rms_norm(x, [length], weight).relu() * x

    x = (torch.randn(3, length) + torch.linspace(-2, 9, length)).to(dtype)
    model = Function(norms, torch.randn(2, length).to(dtype))
    check(model, (x,), tmp_path / "m.pte", devices=[*BOTH, "least Vulkan"])


def test_topk_does_not_sort_a_vocabulary():
    passes = planned("aten.topk.default", (1, 150_000), 40, 1, True, True)
    assert len(passes) <= 10
    assert max(launch.arguments["run"] for launch in passes) == 40
    assert sum(launch.threads for launch in passes) < 4 * 150_000


@pytest.mark.parametrize("largest", [True, False])
def test_topk_gives_the_start_of_a_stable_sort(largest, tmp_path):
    x = torch.randint(-300, 300, (2, 2051)).float()
    x[0, [5, 2050, 700]], x[0, [9, 1999]], x[0, 64], x[1] = NAN, -INF, INF, x[1] % 2
    counts = 0, 1, 9, 40, 2050

    def top(x):
        if torch.compiler.is_exporting():
            return [x.topk(k, largest=largest) for k in counts]
        values, indices = x.sort(
            descending=largest, stable=True
        )  # Eager's topk breaks ties freely.
        return [(values[:, :k], indices[:, :k]) for k in counts]

    check(Function(top), (x,), tmp_path / "m.pte", tolerance=0, devices=["native"])


def test_many_values_meet_at_a_few_indices(tmp_path):
    def scatter(x, index, values, signs):
        sums = x.scatter_add(0, index, values), x.long().scatter_add(0, index, values.long())
        extremes = [x.scatter_reduce(0, index, values, how) for how in ("amax", "amin")]
        return sums, extremes, x.scatter_reduce(0, index, signs, "prod")

    count = 50_001  # The values are whole, so that every order of adding them is exact.
    index = torch.where(torch.rand(count) < 0.9, 0, torch.randint(1, 6, (count,)))
    values, signs = torch.randint(-99, 99, (count,)).float(), torch.randn(count).sign()
    values[777], signs[::5000] = 1000, 2
    inputs = torch.arange(1.0, 8), index, values, signs
    check(Function(scatter), inputs, tmp_path / "m.pte", tolerance=0, devices=BOTH)
