"""Operators that take a dynamic size as an argument, or whose kernels change with one."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

import vulkan_backend
from runtime_shim.compiler.planner import DeviceProfile
from tests.comparing import assert_matches
from tests.harness import DEVICES, Function, engine_of, load
from tests.operators.sweeps import LENGTHS, plans_of_sweep

FEW = 16
rn = torch.randn


def attention(x, **options):
    heads = x.unflatten(1, (2, 4)).transpose(0, 1)[None]
    return F.scaled_dot_product_attention(heads, heads.cos(), heads.sin(), **options)


def image(x):
    return x.T.reshape(1, 2, 4, -1)


# Each takes `x`, which is [n, 8].
FUNCTIONS = {
    "divided by its length": lambda x: x / x.shape[0],
    "scaled by its length": lambda x: x * (2 * x.shape[0] + 1) - x.shape[0] // 3,
    "mean and variance": lambda x: x.mean(0) + x.var(0),
    "arange": lambda x: torch.arange(x.shape[0])[:, None] * x,
    "float arange": lambda x: torch.arange(0, x.shape[0], dtype=torch.float32) * x[:, 0],
    "full": lambda x: torch.full((x.shape[0], 2), x.shape[0]) + x[:, :2],
    "view and expand": lambda x: x.T.reshape(2, -1, 1).expand(2, 4 * x.shape[0], 3) + 1,
    "slices": lambda x: x[1:] * x[:-1] + x[-1:],
    "cat and repeat": lambda x: torch.cat([x, x.flip(0)]) + x.repeat(2, 1),
    "pad": lambda x: F.pad(x, (0, 0, 1, x.shape[0])),
    "triangle": lambda x: (x @ x.T).tril(),
    "table": lambda x: x + torch.linspace(0, 1, 300)[: x.shape[0], None],
    "cumsum and sort": lambda x: x.cumsum(0).sort(0).values,
    "resize to a fixed size": lambda x: F.interpolate(image(x), (5, 9), mode="bilinear"),
    "resize by a factor": lambda x: F.interpolate(image(x), scale_factor=(1.0, 2.0)),
    "pools": lambda x: F.adaptive_avg_pool2d(F.max_pool2d(image(x), 3, 1, 1), (2, 1)),
    "transposed convolution": lambda x: F.conv_transpose1d(x.T[None], WEIGHT, stride=2),
    "attention": attention,
    "causal attention": lambda x: attention(x, is_causal=True),
    "Fourier transform of each row": lambda x: torch.fft.rfft(x).abs(),
}
WEIGHT = rn(8, 3, 4)
MODELS = {name: lambda f=function: Function(f) for name, function in FUNCTIONS.items()}


class Recurrent(nn.Module):
    def __init__(self, kind, **options):
        super().__init__()
        self.layer = kind(8, 6, **options)

    def forward(self, x):
        return self.layer(x[:, None])[0]


MODELS |= {
    "LSTM": lambda: Recurrent(nn.LSTM, bidirectional=True),
    "projected LSTM": lambda: Recurrent(nn.LSTM, proj_size=3),
    "GRU": lambda: Recurrent(nn.GRU),
    "RNN": lambda: Recurrent(nn.RNN, nonlinearity="relu"),
}


def exported(model, folder, most=LENGTHS[-1]):
    shapes = {0: Dim.DYNAMIC(max=most)}
    shapes = ((shapes,),) if isinstance(model, Function) else (shapes,)
    report = vulkan_backend.export(model, (rn(9, 8),), folder / "m.pte", dynamic_shapes=shapes)
    assert not report.cpu_operators
    return report.path


def swept(program):
    """How many plans the sweep needs, from the sizes of the runs at two lengths."""
    engine = engine_of(program)
    (delegate,) = engine.delegates
    ten, eleven = (each.plan.sizes for each in delegate.compilations()[-2:])

    def sizes_at(length):
        return tuple(a + (b - a) * (length - 10) for a, b in zip(ten, eleven, strict=True))

    return plans_of_sweep(delegate.graph, DeviceProfile(engine.player.limits), sizes_at)


@pytest.mark.parametrize("name", MODELS)
def test_a_few_plans_serve_every_length(name, tmp_path):
    model = MODELS[name]().eval().requires_grad_(False)
    path = exported(model, tmp_path)
    for device in "native", "discrete":
        with load(path, DEVICES[device]) as program:
            for length in *random.Random(name).sample(LENGTHS[12:], 4), 10, 11:
                x = rn(length, 8)
                assert_matches(program.run(x), model(x), 2e-4, f"at {length} on {device}")
            assert 0 < swept(program) <= (2 * FEW if name == "mean and variance" else FEW)


def test_a_size_that_escapes_makes_a_right_plan_for_each_value(tmp_path):
    """The passes of a Fourier transform follow the factors of its length."""
    model = Function(lambda x: torch.fft.fft(x, dim=0).abs())
    with load(exported(model, tmp_path)) as program:
        for length in 12, 13, 14, 10, 11:
            x = rn(length, 8)
            assert_matches(program.run(x), model(x), 2e-4)
        assert len(engine_of(program).delegates[0].plans) == 5


def test_a_recurrent_layer_is_a_loop_whatever_its_length(tmp_path):
    model = Recurrent(nn.LSTM).eval().requires_grad_(False)
    with load(exported(model, tmp_path, 4000)) as program:
        for length in 20, 21, 2000:
            x = rn(length, 8)
            assert_matches(program.run(x), model(x), 2e-4)
        (delegate,) = engine_of(program).delegates
        short, *_, long = (each.plan for each in delegate.compilations())
    assert len(short.dispatches) == len(long.dispatches) < 10
    assert [(loop.stop - loop.start, loop.count) for loop in long.loops] == [(2, 2000)]
