import pytest
import torch

from tests.harness import DEVICES, VARIANT_DEVICES, Function, check
from tests.operators.cases import CASES, PRODUCTS
from tests.operators.shaders import assert_shaders, recorded_runs

FOR_HALVES = ["half", "cooperative", "cooperative-128"]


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


@pytest.mark.parametrize("name", CASES)
def test_operator(name, tmp_path):
    """Products also take turns at the variants; those of float16 always get theirs."""
    devices = [*DEVICES]
    if name in PRODUCTS:
        others = [device for device in VARIANT_DEVICES if device not in FOR_HALVES]
        halves = CASES[name].inputs[0].dtype == torch.float16
        devices += FOR_HALVES if halves else [others[PRODUCTS.index(name) % len(others)]]
    run(name, devices, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("name", PRODUCTS)
def test_every_variant(name, tmp_path):
    run(name, VARIANT_DEVICES, tmp_path)
