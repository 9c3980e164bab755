"""A file for our own runtime is never computed wrongly by ExecuTorch's."""

import pytest

from tests.comparing import assert_matches
from tests.harness import Function
from tests.operators.cases import CASES
from tests.oracle.runtime import Refused
from vulkan_backend import export


@pytest.mark.parametrize("name", CASES)
def test_a_table_case_is_right_or_refused_at_load(name, oracle, tmp_path):
    case, path = CASES[name], tmp_path / "m.pte"
    model = Function(case.function, case.weights)
    if export(model, case.inputs, path).stock.runs:
        assert_matches(oracle.run(path, [case.inputs])[0], model(*case.inputs), case.tolerance)
    else:
        with pytest.raises(Refused):
            oracle.run(path, [case.inputs])
