"""The model's own checks on data raise at run time, as they do in torch."""

import pytest
import torch
import torch.nn.functional as F

import runtime_shim
from runtime_shim.host.interpreter import torch_operators
from serialization import InputError
from tests.comparing import assert_within
from tests.export.checks import Model, open_pte
from vulkan_backend import export

T = torch.tensor


def positive(m, x):
    torch._assert_async((x > 0).all(), "x must be positive")
    return x * 2


def without_message(m, x):
    torch._assert_async(x.sum())
    return x * 2


def all_of_a_tensor(m, x):
    torch._check_tensor_all(x != 3, lambda: "three is not allowed")
    return x * 2


def number_only_checked(m, x):
    torch._check(x.max().item() < x.shape[0] + 0.5, lambda: "too large")
    return x * 2


def number_used(m, n):
    k = n.item()
    torch._check(k > 0, lambda: "k must be positive")
    torch._check(k < 99)
    torch._check((k != 5) & ((k < 7) | (k > 8)), lambda: "k is in a gap")
    return torch.ones(3) * k


def size_of_a_selection(m, x):
    picked = x[x > 0]
    torch._check(picked.shape[0] > 1, lambda: "too few")
    return picked * 2


def in_a_branch(m, x):
    return torch.cond(x.sum() > 0, lambda x: positive(m, x), lambda x: x - 1, (x,))


def one_hot(m, x):
    return F.one_hot(x, 4)


# The model, inputs that pass, one that fails, the message, and whether one partition does it all.
CASES = [
    (positive, [T([1.0, 2])], T([1.0, -2]), "x must be positive", True),
    (without_message, [T([1.0, 2])], T([1.0, -1]), "the model's check at", True),
    (all_of_a_tensor, [T([1.0, 2])], T([1.0, 3]), "three is not allowed", True),
    (number_only_checked, [T([1.0, 2])], T([1.0, 3]), "too large", True),
    (one_hot, [T([0, 3])], T([0, 4]), "smaller than num_classes", True),
    (one_hot, [T([0, 3])], T([-1, 3]), "non-negative", True),
    (number_used, [T(2), T(9)], T(-2), "k must be positive", False),
    (number_used, [T(2), T(6)], T(7), "k is in a gap", False),
    (size_of_a_selection, [T([1.0, 2, -1])], T([1.0, -2, -1]), "too few", False),
    (in_a_branch, [T([1.0, 2]), T([1.0, -2])], T([3.0, -2]), "x must be positive", False),
]


@pytest.mark.parametrize(("body", "good", "bad", "message", "on_gpu"), CASES)
def test_a_check_raises_with_its_message_and_layer(body, good, bad, message, on_gpu, tmp_path):
    model = torch.nn.Sequential(Model(body))
    report = export(model, (good[0],), tmp_path / "m.pte")
    method = open_pte(report.path).methods["forward"]
    assert not on_gpu or (report.partitions, len(method.instructions)) == (1, 1)
    assert not torch_operators(method)
    with pytest.raises(RuntimeError):
        body(None, bad)
    with runtime_shim.load(report.path) as program:
        with pytest.raises(InputError, match=message) as error:
            program.run(bad)
        assert "checks.py:" in str(error.value)
        assert body is in_a_branch or "layer '0'" in str(error.value)
        for x in good:
            assert_within(program.run(x), body(None, x))


@pytest.mark.parametrize(("body", "good", "bad"), [CASES[at][:3] for at in (2, 3, 7)])
def test_the_checks_of_an_exported_program_run(body, good, bad, tmp_path):
    export(torch.export.export(Model(body), (good[0],)), None, tmp_path / "m.pte", debug_info=False)
    with runtime_shim.load(tmp_path / "m.pte") as program:
        with pytest.raises(InputError, match="the model's check: "):
            program.run(bad)
        for x in good:
            assert_within(program.run(x), body(None, x))


def test_a_failed_check_leaves_the_state_alone(tmp_path):
    model = Model(lambda m, x: positive(m, m.total.add_(x)), total=torch.zeros(2))
    export(model, (torch.ones(2),), tmp_path / "m.pte")
    with runtime_shim.load(tmp_path / "m.pte") as program:
        with pytest.raises(InputError, match="x must be positive"):
            program.run(-torch.ones(2))
        assert program.run(torch.ones(2))[0].tolist() == [2, 2]
