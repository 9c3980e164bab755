"""Kernels whose threads share a long row or one address: their answers and their plans."""

import math

import pytest
import torch

from runtime_shim.debugging.footprint import TYPICAL
from runtime_shim.lowering.encoding import split_all
from runtime_shim.operators import OPERATORS
from runtime_shim.planning.planner import Planner, Worklist
from runtime_shim.tensor import F32
from tests.harness import Function, check

INF, NAN = math.inf, math.nan
BOTH = ["native", "discrete"]


def planned(name, shape, *arguments):
    """The dispatches of one call on a desktop GPU, whose loops have no cap that matters."""
    planner = Planner(TYPICAL, 1 << 30, {}, Worklist())
    OPERATORS[name].function(planner, planner.empty(shape, F32), *arguments)
    return split_all(planner, planner.worklist.launches)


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
