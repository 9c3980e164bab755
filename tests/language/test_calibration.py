"""Calibration and bit budgets, judged on the device against the original model."""

import weakref

import numpy as np
import pytest
import torch
from torch import nn

from serialization import InputError
from tests import harness
from tests.comparing import assert_within
from tests.language import tiny
from vkpte.causal import export_causal
from vkpte.debugging import compare
from vulkan_backend import Calibration, export
from vulkan_backend.quantise import calibration
from vulkan_backend.quantise.cost import divergences


def randn(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed + sum(shape)))


def correlated(count, rows=32):
    """Most of their variance lies in eight directions."""
    mixing = randn(8, 64)
    return [
        randn(rows, 8, seed=at) @ mixing + 0.1 * randn(rows, 64, seed=at) for at in range(count)
    ]


def mlp():
    torch.manual_seed(0)
    return (
        nn.Sequential(nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 64)).requires_grad_(False).eval()
    )


def snr(report, model, *inputs):
    with harness.load(report.path) as program:
        (got,), exact = program.run(*inputs), model(*inputs).numpy()
    return 10 * np.log10(np.square(exact).sum() / np.square(got - exact).sum())


@pytest.mark.parametrize(
    "options", [{"quantize": "int4"}, {"quantize": "int8"}, {"quantize": "int4", "target": "stock"}]
)
def test_calibration_helps_on_unseen_inputs_and_reports_its_cost(options, tmp_path):
    options = options | {"exact": True}  # The device that measures it may not round activations.
    model, samples, steps = mlp(), correlated(16), []
    watched = Calibration(samples, progress=lambda *step: steps.append(step))
    plain = export(model, samples[0], tmp_path / "plain.pte", **options)
    report = export(model, samples[0], tmp_path / "m.pte", calibration=watched, **options)
    measured = snr(report, model, samples[-1])
    assert measured > snr(plain, model, samples[-1]) + 3
    assert (report.weight_bytes, report.delegated) == (plain.weight_bytes, plain.delegated)
    assert report.cost.snr_db == pytest.approx(measured, abs=0.01)
    assert report.cost.worst_layers.keys() == {"0.weight", "2.weight"}
    assert "left out" in str(report) and not report.notes
    assert steps[0] == (1, 2) and steps[-1] == (2, 2)


def test_compare_reads_calibrated_weights_from_the_file(tmp_path):
    model, samples = mlp(), correlated(4)
    path = export(model, samples[0], tmp_path / "m.pte", quantize="int4", calibration=samples).path
    assert compare(model, path, [samples[0]]).first_divergence is None
    model[2].weight.neg_()
    assert compare(model, path, [samples[0]]).first_divergence.module == "2"


def test_only_one_layers_statistics_are_held(tmp_path, monkeypatch):
    made, alive, right = [], [], calibration.second_moments

    def watched(*arguments):
        alive.append(sum(each() is not None for each in made))
        moments, count = right(*arguments)
        made.append(weakref.ref(moments))
        return moments, count

    monkeypatch.setattr(calibration, "second_moments", watched)
    model, samples = nn.Sequential(*(nn.Linear(64, 64) for _ in range(4))), correlated(2)
    export(model, samples[0], tmp_path / "m.pte", quantize="int4", calibration=samples)
    assert alive == [0] * 4


class Branches(nn.Module):
    """The layers have one shape, and one of them matters a hundred times as much."""

    def __init__(self, loud):
        super().__init__()
        torch.manual_seed(0)
        self.layers, self.loud = nn.ModuleList(nn.Linear(64, 64) for _ in range(4)), loud

    def forward(self, x):
        return sum(f(x) * (1 if at == self.loud else 0.01) for at, f in enumerate(self.layers))


@pytest.mark.parametrize("loud", [0, 3])
def test_bits_go_where_they_help(loud, tmp_path):
    model, samples = Branches(loud).requires_grad_(False).eval(), [randn(32, 64)]
    report = export(model, samples[0], tmp_path / "m.pte", bits=4.75, calibration=samples)
    assert report.quantised.weights == {"int3": 3 * 4096, "int8": 4096}
    assert snr(report, model, randn(32, 64, seed=1)) > 40


def test_a_budget_is_kept_without_data(tmp_path):
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Linear(64, 64) for _ in range(8))).requires_grad_(False).eval()
    x, found = randn(4, 64), []
    for bits in 3.5, 4.9, 6.2, 8:
        report = export(model, x, tmp_path / "m.pte", bits=bits)
        assert bits - 0.25 < report.quantised.bits_per_weight <= bits
        found.append(snr(report, model, x))
    assert found == sorted(found)
    odd = export(nn.Linear(61, 8).eval(), randn(1, 61), tmp_path / "m.pte", bits=4)
    assert any("bits=4 is not met" in note for note in odd.notes)


def test_each_expert_is_calibrated_on_its_own_tokens(tmp_path):
    def routed(x, routes, w):
        return torch.bmm(x[:, None], w[routes].mT)

    # No token takes the last expert.
    model, routes = harness.Function(routed, [randn(3, 48, 64)]), torch.arange(32) % 2
    *samples, unseen = [
        (torch.where(routes[:, None] > 0, x, x.flip(1)), routes) for x in correlated(9)
    ]
    plain = export(model, unseen, tmp_path / "plain.pte", bits=4.5)
    report = export(model, unseen, tmp_path / "m.pte", bits=4.5, calibration=samples)
    assert snr(report, model, *unseen) > snr(plain, model, *unseen) + 6
    idle = unseen[0], routes * 0 + 2
    assert snr(report, model, *idle) > snr(plain, model, *idle) - 1


def test_a_method_without_samples_is_named_unless_it_shares_its_weights(tmp_path):
    model, samples = mlp(), correlated(2)
    methods = {"a": model, "tail": model[2], "other": nn.Linear(64, 8).eval()}
    inputs = dict.fromkeys(methods, samples[0])
    report = export(
        methods, inputs, tmp_path / "m.pte", quantize="int4", calibration={"a": samples}
    )
    assert report.notes == ("no calibration sample reaches 'weight'",)
    assert report.weight_bytes == 2 * (64 * 36 + 256) + 8 * 44 + 32


def test_samples_that_overflow(tmp_path):
    x = torch.full((2, 64), 1e30)
    with pytest.raises(InputError, match=r"'0\.weight' inputs that are not finite"):
        export(mlp(), x, tmp_path / "m.pte", quantize="int4", calibration=[x])


def test_a_language_model_writes_its_own_text(tmp_path):
    model, state = tiny.model("llama", num_hidden_layers=1).bfloat16(), torch.get_rng_state()
    options = {"max_context": 32, "forward": False, "quantize": "int4", "calibration": True}
    report = export_causal(model, None, tmp_path / "m.pte", **options)
    assert torch.equal(state, torch.get_rng_state())
    assert report.cost.tokens == 32 and 0 < report.cost.kl < 1 and "top-1" in str(report)
    assert not any("calibration" in note for note in report.notes)
    ids = torch.arange(9)[None]
    with harness.load(report.path) as program, torch.no_grad():
        (got,) = program.run(ids, torch.arange(9), method="decode")
        exact = model.float()(ids).logits[:, -1]
    assert_within([got], exact, 0.5)
    assert divergences(torch.from_numpy(got), exact) < 5 * report.cost.kl
