"""Random numbers that the model draws, on the GPU and from a seed."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.nn import functional as F

import runtime_shim
from serialization import InputError
from tests.export.checks import Model
from tests.harness import DEVICES, load
from vulkan_backend import export

COUNT = 20_000


def exported(folder, body, *inputs, partitions=1, **options):
    report = export(
        body if isinstance(body, nn.Module) else Model(body), inputs, folder / "m.pte", **options
    )
    assert report.partitions == partitions
    assert partitions > 1 or not report.cpu_operators, str(report)
    return report.path


def distance(first, second):
    """Kolmogorov and Smirnov's. Two samples of COUNT pass 0.027 once in a million times."""
    every = np.concatenate([first, second])
    below = [np.searchsorted(np.sort(x), every, "right") / len(x) for x in (first, second)]
    return np.abs(below[0] - below[1]).max()


def test_each_distribution_is_torchs(tmp_path):
    def draws(_, x):
        return (
            *(torch.rand(COUNT), torch.randn_like(x), torch.rand_like(x, dtype=torch.float16)),
            *(x.clone().uniform_(-2, 5), x.clone().normal_(3, 0.5), torch.normal(x, 2.0)),
            *(torch.normal(x, x + 1), torch.normal(1.0, 4.0, (COUNT,)), torch.bernoulli(x)),
            *(x.clone().exponential_(2.0), torch.randint(-3, 4, (COUNT,))),
            F.gumbel_softmax(torch.stack([x, -x], 1), hard=True)[:, 0].round(),
        )

    x = torch.full((COUNT,), 0.3)
    with runtime_shim.load(exported(tmp_path, draws, x), seed=1) as program:
        found = program.run(x)
    for number, (ours, theirs) in enumerate(zip(found, draws(None, x), strict=True)):
        assert ours.dtype == theirs.numpy().dtype
        assert distance(ours, theirs.numpy()) < 0.027, number
    assert 0 <= found[2].min() < found[2].max() < 1
    correlations = np.corrcoef([*found, np.roll(found[0], 1)]) - np.eye(len(found) + 1)
    assert np.abs(correlations).max() < 0.04


class Sampler(nn.Module):
    """The latent of a variational autoencoder, drawn twice."""

    def __init__(self):
        super().__init__()
        self.encode = nn.Linear(3, 64)

    def forward(self, x):
        mean, log_variance = self.encode(x).chunk(2, -1)
        return [mean + (log_variance / 2).exp() * torch.randn_like(mean) for _ in range(2)]


def test_draws_differ_between_calls_runs_and_loads_and_repeat_for_a_seed(tmp_path):
    x, shapes = torch.randn(300, 3), ({0: Dim("n", max=512)},)
    path = exported(tmp_path, Sampler().eval(), x[:4].clone(), dynamic_shapes=shapes)

    def two_runs(program):
        return np.array([*program.run(x), *program.run(x)])

    with runtime_shim.load(path, seed=2**63 + 5) as program:
        first = two_runs(program)
        program.reset()
        assert np.array_equal(two_runs(program), first)
    for force in DEVICES.values():
        with load(path, force, seed=2**63 + 5) as program:
            np.testing.assert_allclose(two_runs(program), first, atol=1e-5)
    draws = [*first]
    for seed in 5, None, None:
        with runtime_shim.load(path, seed=seed) as program:
            draws += [*two_runs(program)]
            if seed is None:
                program.reset()
                draws += [*two_runs(program)]
    for at, draw in enumerate(draws):
        assert all((draw == other).mean() < 0.01 for other in draws[:at])


def test_the_generator_is_philox(tmp_path):
    """Its authors' known answer for a key and a counter of zeros starts with this word."""
    path = exported(tmp_path, lambda _, x: x + torch.rand(1), torch.zeros(1))
    with runtime_shim.load(path, seed=0) as program:
        assert program.run(np.zeros(1, np.float32))[0] == (0x6627E8D5 >> 8) / 2**24


def test_one_draw_is_the_same_in_two_partitions_and_two_draws_are_not(tmp_path):
    def body(_, x):
        noise = torch.rand(50)
        between = torch.lgamma(x + noise) * 0
        return x + noise, between + noise, between + torch.rand_like(between)

    path = exported(tmp_path, body, x := torch.ones(50), partitions=2)
    with runtime_shim.load(path) as program:
        first, same, other = program.run(x)
    np.testing.assert_allclose(first - 1, same, atol=1e-6)
    assert not (same == other).any()


def test_each_turn_of_a_loop_draws_anew(tmp_path):
    def body(_, x):
        return torch._higher_order_ops.map(lambda row: row + torch.rand_like(row), x)

    x = torch.zeros(3, 20)
    with runtime_shim.load(export(Model(body), (x,), tmp_path / "m.pte").path, seed=0) as program:
        assert len(np.unique(program.run(x)[0])) == 60


def test_halves_stay_below_one(tmp_path):
    x = torch.zeros(COUNT)
    path = exported(tmp_path, lambda _, x: torch.rand_like(x) - x, x, precision="fp16")
    with runtime_shim.load(path, seed=0) as program:
        assert 0.999 < program.run(x)[0].max() < 1


@pytest.mark.parametrize("seed", [-1, 2**64, 1.5, "1"])
def test_a_bad_seed_is_refused(seed):
    with pytest.raises(InputError, match="seed must be an integer"):
        runtime_shim.load("m.pte", seed=seed)
