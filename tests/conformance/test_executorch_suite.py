import random

import pytest

from tests.conformance.executorch_suite import cases_of, eager_answer, run_case, suite_tests

TESTS = suite_tests()


def sample():
    """The suite switches some tests off, and eager PyTorch rejects a few cases."""
    for name in random.Random(0).sample(sorted(TESTS), 36):
        cases = cases_of(name, TESTS[name])
        if cases and eager_answer(*(case := random.Random(name).choice(cases))[:2]) is not None:
            yield pytest.param(case, id=name)


@pytest.mark.parametrize("case", list(sample()))
def test_sample(case, tmp_path):
    assert run_case(*case, tmp_path / "m.pte") == ()
