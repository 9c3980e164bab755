"""Inputs that kernels must report instead of answering."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import vulkan_backend
from serialization import InputError, UnsupportedError
from tests.comparing import assert_matches
from tests.harness import Function, load

X = torch.arange(12.0).view(4, 3)
INDEXERS = {
    "embedding": lambda i, x: F.embedding(i, x),
    "index": lambda i, x: x[i],
    "select": lambda i, x: x[i[1]],
    "index_select": lambda i, x: x.index_select(0, i),
    "gather": lambda i, x: x.gather(0, i[:, None]),
    "scatter": lambda i, x: x.scatter(0, i[:, None], 5.0),
    "index_put": lambda i, x: x.index_put((i,), x[0]),
}
OVERFLOWS = {
    "add": lambda x: x + x,
    "sub": lambda x: -x - x,
    "mul": lambda x: x * 3,
    "pow": lambda x: x**3,
    "sum": lambda x: x.sum(),
    "prod": lambda x: x.prod(),
    "cumsum": lambda x: x.cumsum(0),
    "cast": lambda x: (x.float() * 4).long(),
    "matmul": lambda x: x[None] @ x[:, None],
    "scatter_add": lambda x: x.scatter_add(0, x * 0, x),
}


def exported(tmp_path, function, *inputs, weights=()):
    report = vulkan_backend.export(Function(function, weights), inputs, tmp_path / "m.pte")
    assert not report.cpu_operators
    return load(tmp_path / "m.pte")


@pytest.mark.parametrize("name", INDEXERS)
def test_an_index_out_of_range_is_named_and_the_program_goes_on(name, tmp_path):
    good = torch.tensor([3, 0])
    with exported(tmp_path, INDEXERS[name], good, weights=[X]) as program:
        for bad in (4, -5, 2**31 - 1, -(2**31)):
            with pytest.raises(InputError, match=f"index {bad} is out of range .* size 4"):
                program.run(np.array([0, bad]))
        assert_matches(program.run(good), INDEXERS[name](good, X))


@pytest.mark.parametrize("name", OVERFLOWS)
def test_an_int64_result_past_32_bits_is_an_error(name, tmp_path):
    small = torch.tensor([5, 7])
    with exported(tmp_path, OVERFLOWS[name], small) as program:
        with pytest.raises(InputError, match="does not fit"):
            program.run(np.array([2**30 + 1, 2**30]))
        assert_matches(program.run(small), OVERFLOWS[name](small))


def test_an_int64_input_past_32_bits_is_an_error(tmp_path):
    with exported(tmp_path, torch.neg, torch.tensor([1])) as program:
        assert program.run(np.array([2**31 - 1]))[0] == 1 - 2**31
        with pytest.raises(InputError, match="2147483648 does not fit"):
            program.run(np.array([2**31]))


@pytest.mark.parametrize("foreseen", [True, False])
def test_an_int64_range_past_32_bits_is_right_or_an_error(foreseen, tmp_path):
    def body(x):
        n = x.shape[0]
        return x + (torch.arange(n) * n * 2**28 if foreseen else torch.arange(n) * n**9 * 2)

    model, shapes = Function(body), (({0: torch.export.Dim("n", max=9)},),)
    vulkan_backend.export(model, (torch.ones(2),), tmp_path / "m.pte", dynamic_shapes=shapes)
    with load(tmp_path / "m.pte") as program:
        assert_matches(program.run(torch.ones(3)), model(torch.ones(3)))
        if foreseen:
            assert_matches(program.run(torch.ones(9)), model(torch.ones(9)))
        else:
            with pytest.raises((InputError, UnsupportedError), match="does not fit"):
                program.run(torch.ones(9))


def test_integer_division_by_zero_is_an_error(tmp_path):
    x = torch.tensor([4, 2])
    program = exported(tmp_path, torch.floor_divide, x, x + 1)
    with program, pytest.raises(InputError, match="division by zero"):
        program.run(x, x * 0)
