import pytest

import runtime_shim.operators
import vulkan_backend.operators
from tests.harness import Function, check
from tests.operators.cases import CASES


@pytest.mark.parametrize("name", CASES)
def test_operator(name, tmp_path):
    case = CASES[name]
    model = Function(case.function, case.weights)
    report = check(model, case.inputs, tmp_path / "m.pte", tolerance=case.tolerance)
    assert case.operator in {call.split(".")[-2] for call in report.delegated if "." in call}


def test_the_runtime_has_every_operator_that_export_writes():
    assert vulkan_backend.operators.OPERATORS.keys() <= runtime_shim.operators.OPERATORS.keys()
