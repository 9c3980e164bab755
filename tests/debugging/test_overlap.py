"""Pairing runtime outputs with ahead-of-time ones by their debug handles."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from serialization import InputError
from vkpte.debugging import Pair, group_overlapping, map_outputs


@pytest.mark.parametrize(
    ("aot", "runtime", "expected"),
    [
        pytest.param({(1,): 10, (2,): 20}, {(3,): 30}, [], id="none"),
        pytest.param(
            {(1,): 10, (2, 3): 20},
            {(1,): 11, (3, 2): 21},
            [((1,), 10, (1,), 11), ((2, 3), 20, (2, 3), 21)],
            id="one to one",
        ),
        pytest.param(
            {(1, 2, 3): 10},
            {(1,): 11, (2,): 12, (3,): 13},
            [((1, 2, 3), 10, (1, 2, 3), 13)],
            id="one to many",
        ),
        pytest.param(
            {(1,): 10, (2,): 20, (9,): 90},
            {(1, 2, 3): 11},
            [((1, 2), 20, (1, 2, 3), 11)],
            id="many to one",
        ),
        pytest.param(
            {(1, 2): 10, (3, 4): 20, (5,): 30, (7,): 40},
            {(2, 3): 11, (7,): 41, (4, 5, 6): 21},
            [((1, 2, 3, 4, 5), 30, (2, 3, 4, 5, 6), 21), ((7,), 40, (7,), 41)],
            id="many to many",
        ),
    ],
)
def test_the_shapes_of_overlap(aot, runtime, expected):
    assert map_outputs(aot, runtime) == [Pair(*pair) for pair in expected]


def test_last_means_last_to_run():
    assert map_outputs({(2,): 20, (1,): 10}, {(1, 2): 11})[0].aot_output == 10


def test_unlike_tensors_are_never_paired():
    aot, right = {(1,): torch.zeros(2, 3)}, np.ones((2, 3), np.float32)
    for unlike in right.T, right.ravel(), right.astype(np.int32), right.astype(np.float16), 1.0:
        assert map_outputs(aot, {(1,): unlike}) == []
        (pair,) = map_outputs(aot, {(1,): [unlike, right]})
        assert pair.runtime_output is right


def test_a_key_must_be_a_tuple():
    with pytest.raises(InputError, match="not a tuple"):
        map_outputs({1: 10}, {})


def brute_force(aot, runtime):
    """Merge any two groups that share a handle, until none do."""
    groups = [{(side, key)} for side, keys in enumerate((aot, runtime)) for key in keys]
    while touching := next(
        (
            (a, b)
            for a in groups
            for b in groups
            if a is not b and any(set(x) & set(y) for _, x in a for _, y in b)
        ),
        None,
    ):
        groups = [g for g in groups if g not in touching] + [touching[0] | touching[1]]
    return [
        tuple([key for key in keys if (side, key) in g] for side, keys in enumerate((aot, runtime)))
        for g in groups
    ]


KEYS = st.lists(st.lists(st.integers(0, 24), max_size=3).map(tuple), max_size=10, unique=True)


@settings(derandomize=True, database=None, deadline=None, max_examples=200)
@given(KEYS, KEYS)
def test_grouping_agrees_with_brute_force(aot, runtime):
    expected = brute_force(aot, runtime)
    assert sorted(group_overlapping(aot, runtime)) == sorted(expected)
    pairs = map_outputs(*({key: repr(key) for key in keys} for keys in (aot, runtime)))
    assert sorted(pairs) == sorted(
        (tuple(sorted(set(sum(a, ())))), repr(a[-1]), tuple(sorted(set(sum(b, ())))), repr(b[-1]))
        for a, b in expected
        if a and b
    )
