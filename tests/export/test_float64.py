"""float64 is computed in float64, in numpy, up to the cast back or the first product."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from executorch.exir import to_edge_transform_and_lower
from torch import nn

import runtime_shim
from runtime_shim.host.interpreter import torch_operators
from serialization import InputError
from tests.export.checks import Model, assert_runs_like, check_without_torch, open_pte
from vulkan_backend import VulkanPartitioner, export

TIMES = torch.tensor([1700000000.0, 1700000030, 1700000031.5], dtype=torch.float64)
INDEX = torch.tensor([[2, 0, 1], [1, 1, 3]])
UNARY = """abs acos asin asinh atan atanh ceil cos cosh erf erfc exp expm1 floor isinf isnan log
    log10 log1p log2 logical_not neg reciprocal relu round rsqrt sigmoid sign sin sinh sqrt tan tanh
    trunc amax argmax argmin max mean min prod sum var any"""
ACTIVATIONS = "elu gelu hardshrink hardsigmoid hardswish hardtanh leaky_relu silu softplus"
BINARY = """add sub mul div atan2 copysign fmod remainder maximum minimum pow eq ne lt le gt ge
    logical_and logical_or logical_xor floor_divide"""
OTHERS = [
    lambda x: (
        x * 0.1,
        0.1 - x,
        x > 0.1,
        2**x,
        x**3,
        1 / x,
        x.div(0.3, rounding_mode="trunc"),
        x % 0.3,
    ),
    lambda x: (x.clamp(-0.1), x.clamp(x.flip(0), x + 1), F.gelu(x, approximate="tanh")),
    lambda x: (x.where(x > 0, 0.1), x.masked_fill(x > 0, 0.1), (x * 1e12).long(), x.float()),
    lambda x: (*x.max(1), *x.min(0, True), x.amin((0, 1)), x.argmax(1), x.prod(1), x.cumsum(1)),
    lambda x: (x.mean(1, True), x.var(0, correction=0), x.std(), x.float().sum(0, dtype=x.dtype)),
    lambda x: (*x.sort(1), *x.sort(0, descending=True), *x.topk(2), *x.topk(2, largest=False)),
    lambda x: (x.softmax(1), x.log_softmax(0), F.layer_norm(x, [4], x[0], x[1]), x.norm()),
    lambda x: (F.group_norm(x[None], 1, x[:, 0]), F.batch_norm(x, x[0], x[1].abs(), x[2], x[0])),
    lambda x: (torch.cat([x, x.t().reshape(3, 4)]), F.pad(x, (1, -1, 0, 2), value=0.1), x.tril()),
    lambda x: (x.repeat(2, 1, 2), x.diagonal(1), *x.split([1, 3], 1), *x.unbind(0), x.roll(1, 1)),
    lambda x: (
        x.gather(1, INDEX),
        x[:, INDEX],
        x.index_select(1, INDEX[0]),
        F.embedding(INDEX, x.t()),
    ),
    lambda x: (x.scatter(1, INDEX[:1], x), x.scatter(1, INDEX, 0.1), x.scatter_add(1, INDEX, x)),
    lambda x: (x.index_put((INDEX[0],), x, True), x.slice_scatter(x[:, :2], 1, 0, 4, 2)),
    lambda x: (x.select_scatter(x[0], 0, 2), torch.full_like(x, 0.1), x[0, 0].sum(0), x[x > 0]),
    lambda x: (torch.arange(0, 1, 0.3, dtype=x.dtype) + x, x + torch.full([4], 0.1, dtype=x.dtype)),
]


def test_every_kernel_keeps_float64s_digits(tmp_path):
    def every(m, x):
        results = [getattr(torch, name)(x) for name in UNARY.split()]
        results += [getattr(F, name)(x) for name in ACTIVATIONS.split()]
        results += [getattr(torch, name)(x, x.flip(1)) for name in BINARY.split()]
        return results + [result for function in OTHERS for result in function(x)]

    x = torch.randn(3, 4, dtype=torch.float64)
    report = export(Model(every), (x,), tmp_path / "m.pte")
    assert not torch_operators(open_pte(report.path).methods["forward"])
    with runtime_shim.load(report.path) as program:
        for at, (got, want) in enumerate(zip(program.run(x), every(None, x), strict=True)):
            np.testing.assert_allclose(got, want.numpy(), 1e-12, 1e-14, err_msg=at, strict=True)


def test_the_gpu_takes_over_at_the_cast_back(tmp_path):
    model = Model(lambda m, t: m.f((t[1:] - t[:-1]).float()).relu(), f=nn.Linear(2, 9))
    report = check_without_torch(tmp_path, model, TIMES, cpu=None)
    assert report.partitions == 1
    assert "aten.relu.default" in report.delegated


def test_the_gpu_takes_over_at_the_first_product(tmp_path):
    layers = nn.Sequential(nn.Linear(3, 9), nn.LayerNorm(9), nn.Tanh(), nn.Linear(9, 2)).double()
    model = Model(lambda m, t: m.layers(t - 1.7e9) * 2, layers=layers)
    report = check_without_torch(tmp_path, model, TIMES, cpu=["aten.sub.Tensor"])
    assert report.partitions == 1


def test_a_result_of_the_gpu_is_added_to_a_timestamp_on_the_host(tmp_path):
    model = Model(lambda m, t, x: m.f(x) + t - t[0], f=nn.Linear(3, 3).double())
    check_without_torch(tmp_path, model, TIMES, torch.randn(3).double(), cpu=None)


def test_a_buffer_keeps_its_digits(tmp_path):
    model = Model(lambda m, x: (m.clock.add_(x) - 1.7e9).float(), clock=TIMES.clone())
    check_without_torch(tmp_path, model, torch.ones(3), later=[(torch.ones(3),)], cpu=None)


@pytest.mark.parametrize("length", [8, 4096])
def test_a_table_of_angles(length, tmp_path):
    """Export folds a small table. The host computes one that would enlarge the file."""

    def add_table(m, x):
        angles = (torch.arange(length, dtype=torch.float64)[:, None] + 1e9) * m.rates
        return x + angles.sin().float()

    model = Model(add_table, rates=torch.rand(4, dtype=torch.float64))
    report = check_without_torch(tmp_path, model, torch.randn(length, 4), cpu=None)
    assert bool(report.cpu_operators) == (length > 8)


def test_what_torch_narrows_stays_on_the_gpu(tmp_path):
    model = Model(
        lambda m, x: (x * m.scale).double() @ m.w.t(), w=TIMES[None] / 1e9, scale=TIMES[0]
    )
    assert check_without_torch(tmp_path, model, torch.rand(2, 3)).partitions == 1


def test_through_the_partitioner():
    traced = torch.export.export(Model(lambda m, t: (t - 1700000000.1).float() * 2), (TIMES,))
    edge = to_edge_transform_and_lower(traced, partitioner=[VulkanPartitioner()])
    assert_runs_like(traced.module(), edge.to_executorch().buffer, [(TIMES,)])


def test_a_dynamic_size_and_a_check_keep_their_digits(tmp_path):
    def scaled(m, t):
        torch._check(t[1].item() > 1700000029.5)
        return (t / t.shape[0] ** 0.5 - t[0] / t.shape[0] ** 0.5).float()

    dynamic, later = [{0: torch.export.Dim("n", max=9)}], [(TIMES[:2],)]
    options = {"cpu": None, "dynamic": dynamic, "later": later}
    report = check_without_torch(tmp_path, Model(scaled), TIMES, **options)
    with runtime_shim.load(report.path) as program, pytest.raises(InputError, match="check"):
        program.run(TIMES - 1)
