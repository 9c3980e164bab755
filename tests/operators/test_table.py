import zlib

import pytest
import torch

from tests.harness import DEVICES, PROFILE_DEVICES, VARIANT_DEVICES, Function, check
from tests.operators.cases import CASES, PRODUCTS
from tests.operators.shaders import assert_shaders, recorded_runs
from tests.operators.sweeps import FEW, plans_by_axis

FOR_HALVES = ["half", "cooperative", "cooperative-128"]
# These have a size that is compiled into their kernels; test_dynamic_sizes.py sweeps the others.
PINNED = "fft", "scaled_dot_product_attention", "convolution-27", "solve", "cholesky"


def run(name, devices, folder):
    case = CASES[name]
    model = Function(case.function, case.weights)
    options = {"tolerance": case.tolerance, "devices": devices}
    with recorded_runs() as runs:
        report = check(model, case.inputs, folder / "m.pte", **options)
    assert case.operator in {call.split(".")[-2] for call in report.delegated if "." in call}
    assert len(runs) == len(devices)
    for each in runs:
        assert_shaders(case, each)
    return runs


@pytest.mark.parametrize("name", CASES)
def test_operator(name, tmp_path):
    """Cases take turns at the profiles, and products at the variants. Float16 always gets its own.

    One of the case's sizes is then made symbolic, and swept.
    """
    turn = zlib.crc32(name.encode())
    devices = [*DEVICES, [*PROFILE_DEVICES][turn // 2 % len(PROFILE_DEVICES)]]
    if name in PRODUCTS:
        others = [device for device in VARIANT_DEVICES if device not in FOR_HALVES]
        halves = CASES[name].inputs[0].dtype == torch.float16
        devices += FOR_HALVES if halves else [others[PRODUCTS.index(name) % len(others)]]
    runs = run(name, devices, tmp_path)
    if not name.startswith(PINNED):
        native_or_discrete = runs[turn % 2]
        assert max(plans_by_axis(native_or_discrete, most_axes=1).values(), default=0) <= FEW


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in CASES if not name.startswith(PINNED)])
def test_every_size_may_be_symbolic(name, tmp_path):
    for each in run(name, ["native", "discrete"], tmp_path):
        assert max(plans_by_axis(each).values(), default=0) <= FEW


@pytest.mark.slow
@pytest.mark.parametrize("name", PRODUCTS)
def test_every_variant(name, tmp_path):
    run(name, VARIANT_DEVICES, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_every_profile(name, tmp_path):
    run(name, PROFILE_DEVICES, tmp_path)
