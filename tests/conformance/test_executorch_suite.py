import random

import pytest

from tests.conformance.executorch_suite import cases_of, run_case, suite_tests

TESTS = suite_tests()
# The suite switches some tests off, such as those of NaN and infinity; the operator table has ours.
SAMPLE = [
    name for name in random.Random(0).sample(sorted(TESTS), 36) if cases_of(name, TESTS[name])
]


@pytest.mark.parametrize("name", SAMPLE)
def test_sample(name, tmp_path):
    case = random.Random(name).choice(cases_of(name, TESTS[name]))
    on_cpu = run_case(*case, tmp_path / "m.pte")
    assert on_cpu is not None
    assert not on_cpu or "median" in name
