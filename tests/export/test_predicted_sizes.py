"""A length that the model predicts has a stated bound."""

import pytest
import torch
import torch.nn.functional as F
from executorch import exir
from torch import nn

import runtime_shim
from serialization import InputError
from tests.comparing import assert_within
from tests.export.checks import Model, check_without_torch
from vulkan_backend import VulkanPartitioner, export

rn = torch.randn


def stretched(m, x, durations):
    """As FastSpeech's length regulator."""
    return m.out(x.repeat_interleave(durations, 0)).tanh()


def sampled(m, x, durations):
    times = torch.arange(durations.sum())
    return F.embedding(times % 3, m.out(x)).cumsum(0)


def through_export(model, inputs, folder, **options):
    report = export(model, inputs, folder / "m.pte", **options)
    return report.path, report


def through_partitioner(model, inputs, folder, **options):
    partitioner = VulkanPartitioner(**options)
    edge = exir.to_edge_transform_and_lower(
        torch.export.export(model, inputs),
        partitioner=[partitioner],
        compile_config=exir.EdgeCompileConfig(_check_ir_validity=False),
    )
    return edge.to_executorch().buffer, partitioner.report


@pytest.mark.parametrize("route", [through_export, through_partitioner])
@pytest.mark.parametrize("body", [stretched, sampled])
def test_the_bound_is_stated_and_checked(body, route, tmp_path):
    model, x = Model(body, out=nn.Linear(4, 2)), rn(3, 4)
    file, report = route(model, (x, torch.tensor([2, 1, 2])), tmp_path, max_predicted_size=20)
    (note,) = report.notes
    assert "(checks.py:" in note and "up to 20" in note
    assert "aten.linear.default" in report.delegated
    with runtime_shim.load(file) as program:
        for durations in torch.tensor([[1, 0, 0], [9, 1, 10]]):
            assert_within(program.run(x, durations), model(x, durations))
        # ExecuTorch 1.5 puts the check after the delegate, which then refuses the size by itself.
        words = r"above 20.*max_predicted_size" + r"|at most \[20\]" * (route is not through_export)
        with pytest.raises(InputError, match=words):
            program.run(x, torch.tensor([9, 2, 10]))


def test_the_models_own_bound_comes_first(tmp_path):
    def body(m, n):
        torch._check((count := n.item()) >= 0)
        torch._check(count <= 9000)
        return torch.arange(count) * 2

    later = [(torch.tensor(9000),)]
    assert not check_without_torch(tmp_path, Model(body), torch.tensor(4), later=later).notes


@pytest.mark.parametrize("bound", [1, 2.5, None])
def test_a_bad_bound(bound, tmp_path):
    with pytest.raises(InputError, match="max_predicted_size"):
        export(nn.ReLU(), (rn(2),), tmp_path / "m.pte", max_predicted_size=bound)
