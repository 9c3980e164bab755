"""Each liberty exposes a shader that relies on it. The faults are planted in real shaders."""

import itertools
import math

import numpy as np
import pytest
import torch

from runtime_shim.compiler.shaders import manifest, spirv
from runtime_shim.limits import SUBGROUPS
from runtime_shim.player.device import open_device
from tests.harness import Function, changed_pipelines, check, load
from tests.liberties import edits
from tests.liberties.spirv import Glsl, Module, Op

N = torch.arange(1.0, 1001)
_GROUPS = itertools.count(5000)


def run(function, inputs, folder, force=""):
    """On a device of its own, which has no pipelines yet."""
    check(Function(function), inputs, folder / "m.pte", devices=[])
    with load(folder / "m.pte", f"{force},max_groups={next(_GROUPS)}") as program:
        return program.run(*inputs)[0]


def computed(formula, a, b, folder):
    """Runs the shader for a * b, with `formula(module, a, b)` in place of its product."""

    def plant(pipeline):
        m = Module(pipeline.code)
        m.rewrite(lambda op, _, __, operands: formula(m, *operands) if op == Op.FMul else None)
        return {"code": m.tobytes()}

    with changed_pipelines(plant):
        return run(torch.mul, (a, b), folder)


def test_a_plain_quotient_falls_short(tmp_path):
    got = computed(lambda m, a, b: m.emit(Op.FDiv, m.float, a, b), N, N.clone(), tmp_path)
    assert 100 < (got < 1).sum() < 900
    assert np.abs(got - 1).max() <= 2.5 * 2**-23


@pytest.mark.parametrize(
    ("function", "exact", "least", "most"),
    [
        (Glsl.Sin, np.sin, 4e-4, 6e-4),
        (Glsl.Exp, np.exp, 7e-7, 2e-6),
        (Glsl.Log, np.log, 4e-7, 7e-7),
        (Glsl.Sqrt, np.sqrt, 2e-7, 4e-7),
    ],
)
def test_a_built_in_function_is_as_wrong_as_it_may_be(function, exact, least, most, tmp_path):
    x = 1 + N / 4000
    got = computed(lambda m, a, _: m.emit(function, m.float, a), x, N, tmp_path)
    assert least < np.abs(got - exact(x.double().numpy())).max() < most


def test_the_built_in_tanh_overflows(tmp_path):
    got = computed(lambda m, a, _: m.emit(Glsl.Tanh, m.float, a), N + 99, N, tmp_path)
    assert np.isnan(got).all()


def test_nothing_equals_infinity(tmp_path):
    def is_infinite(m, a, _):
        equal = m.emit(Op.FOrdEqual, m.bool, a, m.constant(math.inf))
        return m.emit(Op.Select, m.float, equal, m.constant(1.0), m.constant(0.0))

    assert not computed(is_infinite, N * math.inf, N, tmp_path).any()


def test_sums_are_regrouped(tmp_path):
    def there_and_back(m, a, b):
        return m.emit(Op.FSub, m.float, m.emit(Op.FAdd, m.float, a, b), b)

    np.testing.assert_array_equal(computed(there_and_back, N, N * 1e20, tmp_path), N)


def test_subgroups_that_are_not_required_to_be_full_spoil_a_softmax(tmp_path):
    limits = open_device().limits
    if SUBGROUPS not in limits.features or limits.subgroup_size >= 32:
        pytest.skip("this device has no subgroups of fewer than 32 lanes")
    x = torch.randn(3, 300)
    softmax = lambda x: x.softmax(-1)  # noqa: E731
    np.testing.assert_allclose(run(softmax, (x,), tmp_path, "gpu"), softmax(x), 1e-5)
    with changed_pipelines(lambda _: {"full_subgroups": False, "subgroup_size": 0}):
        assert not np.allclose(run(softmax, (x,), tmp_path, "gpu"), softmax(x), 0.01)


def test_local_ids_are_shuffled_in_every_shader_that_reads_them():
    readers = 0
    for name in manifest():
        m = Module(spirv(name))
        before = len(m.body)
        edits.shuffle_local_ids(m)
        reads = m.decorated(11, 27) | m.decorated(11, 29)  # The built-in local id and index.
        assert (len(m.body) > before) == bool(reads), name
        readers += bool(reads)
    assert readers
