"""A run changes its buffers wholly or not at all, and Ctrl-C leaves a program usable."""

import copy
import random
import sys

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.functional import embedding

import runtime_shim
from serialization import InputError
from tests.comparing import assert_within
from tests.export.checks import Model
from tests.harness import load
from vulkan_backend import export

rn = torch.randn
ROWS = torch.tensor([2, 0, 2])


def written_in_part(m, x):
    m.total[1:] = x[1:]


WRITES = {
    "whole": lambda m, x: m.total.add_(x),
    "a slice": written_in_part,
    "by index": lambda m, x: m.total.index_copy_(0, ROWS[:2], x[:2]),
    "summed by index": lambda m, x: m.total.index_put_((ROWS,), x, accumulate=True),
    "on the host": lambda m, x: m.small.add_(1),
}
FAILURES = {
    "in the same delegate": lambda m, i: embedding(i, m.total),
    "on the CPU": lambda m, i: embedding(i, m.total.short()),
    "in a later delegate": lambda m, i: embedding(i, m.total.abs().lgamma()),
}


@pytest.mark.parametrize(
    ("failure", "force"), [*zip(FAILURES, ["", "", "staging,noncoherent"], strict=True)]
)
@pytest.mark.parametrize("write", WRITES)
def test_a_run_that_raises_changes_no_buffer(write, failure, force, tmp_path):
    def body(m, x, i):
        WRITES[write](m, x)
        return FAILURES[failure](m, i), m.total * 1, m.small * 1

    model = Model(body, total=rn(3, 3), small=torch.zeros(1, dtype=torch.int16))
    good, bad = torch.tensor([1]), torch.tensor([7])
    export(model, (rn(3, 3), good), tmp_path / "m.pte")
    with load(tmp_path / "m.pte", force) as program:
        for _ in range(2):
            for _ in range(2):
                with pytest.raises(InputError):
                    program.run(rn(3, 3), bad)
            x = rn(3, 3)
            assert_within(program.run(x, good)[1:], model(x, good)[1:])


def test_an_overwritten_row_comes_back_for_every_method(tmp_path):
    cache, at, x = rn(4, 3), torch.tensor([1]), rn(1, 3)
    methods = {
        "put": Model(lambda m, at, x, i: embedding(i, m.cache.index_copy_(0, at, x)), cache=cache),
        "peek": Model(lambda m: m.cache * 1, cache=cache),
    }
    export(methods, {"put": (at, x, at), "peek": ()}, tmp_path / "m.pte")
    with runtime_shim.load(tmp_path / "m.pte") as program:
        for place, token in ([2], [9]), ([9], [0]):
            with pytest.raises(InputError, match="index 9"):
                program.run(place, x, token, method="put")
            program.prepack()
            np.testing.assert_array_equal(program.run(method="peek")[0], cache)


def test_an_integer_buffer_survives_an_overflow(tmp_path):
    model = Model(lambda m, x: m.n.add_(x) * 1, n=torch.tensor([2_000_000_000]))
    export(model, (torch.tensor([1]),), tmp_path / "m.pte")
    with runtime_shim.load(tmp_path / "m.pte") as program:
        with pytest.raises(InputError, match="32-bit"):
            program.run([2_000_000_000])
        assert program.run([1])[0] == 2_000_000_001
        with pytest.raises(InputError):
            program.run([2_000_000_000])
        program.reset()
        assert program.run([2])[0] == 2_000_000_002


def interrupt(action, nth):
    """Python delivers Ctrl-C as a function starts, or as a C function returns. Counts those."""
    count = 0

    def watch(frame, event, arg):
        nonlocal count
        if event in ("call", "c_return") and frame.f_code is not interrupt.__code__:
            count += 1
            if count == nth:
                raise KeyboardInterrupt

    sys.setprofile(watch)
    try:
        action()
    except KeyboardInterrupt:
        pass
    finally:
        sys.setprofile(None)
    return count


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_ctrl_c_anywhere_under_a_budget(tmp_path):
    def body(m, x, at):
        m.log.index_put_((at,), x, accumulate=True)
        return m.layers(x + m.log.sum(0)), m.log * 1, m.runs.add_(1) * 1

    layers = nn.Sequential(*(nn.Linear(64, 64, bias=False) for _ in range(16)))
    for layer in layers:
        nn.init.orthogonal_(layer.weight)
    model = Model(body, layers=layers, log=torch.zeros(2, 64), runs=torch.zeros(1))
    inputs = rn(1, 64), torch.tensor([1])
    export(model, inputs, tmp_path / "m.pte")
    eager = copy.deepcopy(model).requires_grad_(False)
    expected = [eager(*inputs) for _ in range(3)]
    inputs = [tensor.numpy() for tensor in inputs]
    with runtime_shim.load(tmp_path / "m.pte", memory_budget=140_000) as program:
        program.run(*inputs)
        points, undone = interrupt(lambda: program.run(*inputs), 0), 0
        for nth in random.Random(0).sample(range(1, points), 80):
            program.reset()
            program.run(*inputs)
            interrupt(lambda: program.run(*inputs), nth)
            outputs = program.run(*inputs)
            undone += outputs[2].item() == 2
            assert_within(outputs, expected[int(outputs[2].item()) - 1])
    assert undone > 70


def test_the_advised_budget_is_enough_for_every_layer_and_method(tmp_path):
    methods = {
        "small": nn.Sequential(nn.Linear(64, 256), nn.Linear(256, 8)),
        "large": nn.Linear(512, 8),
    }
    inputs = {"small": (rn(1, 64),), "large": (rn(1, 512),)}
    export(methods, inputs, tmp_path / "m.pte")
    with load(tmp_path / "m.pte", memory_budget=1) as program, pytest.raises(InputError) as error:
        program.run(*inputs["small"], method="small")
    advised = int(str(error.value).split("at least ")[1].split()[0].replace(",", ""))
    with load(tmp_path / "m.pte", memory_budget=advised) as program:
        for name, model in methods.items():
            assert_within(program.run(*inputs[name], method=name), model(*inputs[name]))
    with load(tmp_path / "m.pte", memory_budget=advised - 8) as program, pytest.raises(InputError):
        program.run(*inputs["large"], method="large")
