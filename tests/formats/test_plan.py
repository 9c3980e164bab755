"""A plan's bytes, and the guards of its expressions."""

import operator

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from runtime_shim.compiler.planner import DeviceProfile
from runtime_shim.compiler.symbolic import Symbols, sym_max, sym_min
from runtime_shim.debugging.footprint import TYPICAL
from serialization import FormatError, UnsupportedError
from serialization.plan import Plan
from serialization.plan.expressions import Ref, evaluate
from vkpte.doctor.checks import CHECKS


@pytest.fixture(scope="module")
def content():
    (task,) = (task for task in CHECKS if task.name == "cache write")
    return task.case(0).compile(DeviceProfile(TYPICAL)).plan.to_bytes()


def test_bytes_keep_state_backups_and_errors(content):
    plan = Plan.from_bytes(content)
    assert plan.to_bytes() == content
    assert plan.backups
    assert "out of range" in plan.errors[1]
    assert any("index_put" in name for name in plan.calls.values())


def test_other_bytes_are_refused(content):
    with pytest.raises(UnsupportedError, match="version 2, and this vkpte reads 1"):
        Plan.from_bytes(content[:4] + b"\2" + content[5:])
    with pytest.raises(FormatError, match="not a plan"):
        Plan.from_bytes(content[1:])
    with pytest.raises(FormatError, match="damaged"):
        Plan.from_bytes(content[:-9])


STEPS = [
    *(operator.add, operator.sub, operator.mul, sym_min, sym_max, min, max),
    *(operator.lt, operator.le, operator.gt, operator.ge, operator.eq, operator.ne),
    lambda x, y: x // (y or 3),
    lambda x, y: x % (abs(y) + 1),
    lambda x, y: (x >> 1) - (1 << y.bit_length()),
    lambda x, y: len(range(x % 3)) - y,
    lambda x, y: int(x / 4) if y else -x,
]
SIZES = st.tuples(st.integers(0, 6), st.integers(0, 6))


@settings(derandomize=True, max_examples=500, deadline=None)
@given(st.lists(st.tuples(st.sampled_from(STEPS), st.integers(), st.integers()), max_size=6), SIZES)
def test_whatever_passes_the_guards_gets_pythons_answer(steps, first):
    def computed(sizes):
        values = [*sizes, 0, 1, 2]
        for step, x, y in steps:
            values.append(step(values[x % len(values)], values[y % len(values)]))
        return values

    symbols = Symbols(first, [0, 1])
    results = [symbols.number(value) for value in computed(symbols.sizes)]
    assert evaluate(symbols.expressions, first) is not None
    for sizes in ((x, y) for x in range(7) for y in range(7)):
        if (values := evaluate(symbols.expressions, sizes)) is not None:
            assert [values[r.index] if isinstance(r, Ref) else r for r in results] == computed(
                sizes
            )
