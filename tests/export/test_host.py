"""What stays outside the delegate: CPU operators, sizes and control flow."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._higher_order_ops.map import map as map_rows
from torch.export import Dim

from serialization.errors import ExportError
from tests.export.checks import Model, check, metadata, open_pte, weight
from vulkan_backend import export

rn = torch.randn
LGAMMA = ["aten.lgamma.default"]


def test_the_report_names_the_layer_and_the_reason(tmp_path):
    gamma = Model(lambda m, x: torch.lgamma(x))
    model = nn.Sequential(nn.Softplus(), nn.Sequential(gamma), nn.Tanh())
    report = check(tmp_path, model, rn(5), cpu=LGAMMA)
    assert report.partitions == 2
    assert "aten.lgamma.default in layer '1.0' of forward: there is no GPU kernel" in str(report)
    assert metadata(report.path).cpu_operators == list(report.cpu_operators)


def test_parallel_cpu_calls_make_no_extra_partitions(tmp_path):
    model = Model(lambda m, x: sum(torch.lgamma(x.abs() + n) * n for n in range(1, 6)))
    assert check(tmp_path, model, rn(5), cpu=LGAMMA).partitions == 2


def count_of(x):
    n = (x[0] > 0).sum().item()
    torch._check(n >= 0)
    torch._check(n <= 4)
    return n


ON_CPU = {
    "checked index": (lambda m, x: x.view(-1)[count_of(x) + 1] * 2, []),
    "checked length": (lambda m, x: x.t()[: count_of(x)], []),
    "checked number": (lambda m, x: (x + 1, count_of(x)), []),
    "cummax": (lambda m, x: torch.cummax(x * 2, 1), ["aten.cummax.default"]),
    "mode": (lambda m, x: x.round().mode(1), ["aten.mode.default"]),
    "on a weight": (lambda m, x: torch.lgamma(m.w) * m.w + x, LGAMMA),
    "on a folded weight": (lambda m, x: torch.lgamma(m.w.abs() + 1) + x, LGAMMA),
    "on a view": (lambda m, x: torch.lgamma(x.t()[1:]).t().reshape(-1), LGAMMA),
    "item": (lambda m, x: x * x.argmax().item(), ["aten.mul.Tensor"]),
    "nonzero": (lambda m, x: (x > 0).nonzero() + 1, ["aten.nonzero.default"]),
    "nonzero as floats": (lambda m, x: (x > 0).nonzero().float(), ["aten.nonzero.default"]),
    "mask": (lambda m, x: x[x > 0], ["aten.nonzero.default"]),
    "integer convolution": (
        lambda m, x: F.conv1d((n := (x * 9).long())[None], n[None, :, :2]),
        ["aten.convolution.default"],
    ),
    "integer averages": (
        lambda m, x: (F.avg_pool2d(n := (x * 9).long()[None], 2), F.avg_pool3d(n[None], (1, 2, 2))),
        ["aten.avg_pool2d.default", "aten.avg_pool3d.default"],
    ),
    "rank 9": (
        lambda m, x: (x + 1).view(3, 4, *[1] * 7).sin(),
        ["aten.view_copy.default", "aten.sin.default"],
    ),
}


@pytest.mark.parametrize("kind", ON_CPU)
def test_cpu_operators(kind, tmp_path):
    body, cpu = ON_CPU[kind]
    check(tmp_path, Model(body, w=weight(3, 4)), rn(3, 4), later=[(rn(3, 4),)], cpu=cpu)


DECOMPOSED = {
    "activations": lambda m, x: (F.mish(x), F.logsigmoid(x), F.glu(x), F.selu(x), F.softsign(x)),
    "statistics": lambda m, x: (x.std(1), *torch.var_mean(x, 0), x.logsumexp(1), x.norm(dim=1)),
    "selection": lambda m, x: (*x.aminmax(dim=1), (x > 0).all(1), x.tril(), x.roll(1, 1)),
    "products": lambda m, x: (torch.einsum("ij,kj->ik", x, x), x @ x[0], torch.outer(x[0], x[1])),
    "rounding": lambda m, x: (x.frac(), x // 0.3, x.exp2(), x.square(), x.nan_to_num(), 1 - x),
    "sorting": lambda m, x: (*x.sort(dim=1, stable=True), x.argsort(0, descending=True)),
    "signs": lambda m, x: ((y := x.log()).isposinf(), (x / 0).isneginf(), y.fmax(x), x.fmin(y)),
    "shifts": lambda m, x: ((n := (x * 99).long()) << 3, n >> 2, x.round(decimals=1)),
    "addbmm": lambda m, x: x[:, :3].addbmm(y := x.view(2, 3, 2), y.transpose(1, 2), beta=2),
    "masked scatter": lambda m, x: x.masked_scatter(x[0] > 0, x.t() * 2),
    "bucketize": lambda m, x: [torch.bucketize(x, x[0].sort()[0], right=r) for r in (True, False)],
    "median": lambda m, x: (x.median(), *x.round().median(0, True), *x.log().median(-1)),
    "bicubic": lambda m, x: F.interpolate(x[None, None], scale_factor=1.7, mode="bicubic"),
    "linear 1d": lambda m, x: F.interpolate(x[None], size=7, mode="linear"),
    "nearest 3d": lambda m, x: F.interpolate(x[None, None, None], scale_factor=2),
    "circular": lambda m, x: F.pad(x[None], (1, 2), mode="circular"),
    "instance norm": lambda m, x: F.instance_norm(x[None]),
    "im2col": lambda m, x: F.unfold(x[None, None], 2),
}


@pytest.mark.parametrize("kind", DECOMPOSED)
def test_operators_outside_the_table_are_decomposed(kind, tmp_path):
    assert check(tmp_path, Model(DECOMPOSED[kind]), rn(3, 4)).partitions == 1


def test_dropout_in_training_says_what_to_do(tmp_path):
    report = export(nn.Sequential(nn.Dropout()), (rn(3),), tmp_path / "model.pte")
    assert "model.eval()" in str(report)


SIZES = {
    "as a scalar": lambda m, x: (x * x.shape[0] + torch.arange(x.shape[0])[:, None]) / x.numel(),
    "arithmetic": lambda m, x: x.flatten()[1 : x.shape[0] // 2 + x.shape[0] % 3 + 2],
    "squared": lambda m, x: (x @ x.T).reshape(x.shape[0] ** 2),
    "cubed": lambda m, x: x + x.shape[0] ** 3,
    "bits": lambda m, x: x * (x.shape[0] >> 1) + (x.shape[0] << 2) - (x.shape[0] & 3),
    "distance and floor": lambda m, x: x * abs(x.shape[0] - 6) + math.floor((x.shape[0] - 6) / 4),
    "returned": lambda m, x: (x + 1, x.shape[0] * 2),
    "slice of a weight": lambda m, x: x + m.w[: x.shape[0]],
    "as a float": lambda m, x: x * (1 / x.shape[0]) + x.shape[0] ** -0.5,
    "square root": lambda m, x: x / torch.sym_sqrt(x.shape[0]) * math.pi,
}


@pytest.mark.parametrize("kind", SIZES)
def test_dynamic_sizes(kind, tmp_path):
    later, dynamic = [(rn(n, 4),) for n in (9, 2, 5)], [{0: Dim.DYNAMIC(max=9)}]
    model = Model(SIZES[kind], w=weight(10, 4))
    assert check(tmp_path, model, rn(4, 4), later=later, dynamic=dynamic).partitions == 1


def test_a_transposed_output_may_become_square(tmp_path):
    dynamic = [{0: Dim("a", max=9), 1: Dim("b", max=9)}]
    check(tmp_path, Model(lambda m, x: (x + 1).T), rn(2, 3), later=[(rn(4, 4),)], dynamic=dynamic)


def test_sizes_cross_partitions(tmp_path):
    def body(m, x):
        n = x.shape[0]
        return torch.lgamma(x.abs().view(n * 2, 2) + 1).view(2, n, 2) * n

    later, dynamic = [(rn(n, 4),) for n in (9, 2)], [{0: Dim("n", max=9)}]
    report = check(tmp_path, Model(body), rn(4, 4), later=later, dynamic=dynamic, cpu=LGAMMA)
    assert report.partitions == 2


def test_a_dynamic_size_needs_a_bound(tmp_path):
    with pytest.raises(ExportError, match="axis 1 of input 'input' is dynamic with no upper bound"):
        export(nn.ReLU(), (rn(2, 3),), tmp_path / "model.pte", dynamic_shapes=({1: Dim("n")},))


def test_for_cpp_a_branch_on_divisibility_must_be_declared(tmp_path):
    model = Model(lambda m, x: x + 1 if x.shape[0] % 2 == 0 else x - 1)
    with pytest.raises(ExportError, match="traced only for size % 2 == 0"):
        check(tmp_path, model, rn(4), dynamic=[{0: Dim.DYNAMIC(max=8)}], target="stock")
    even = [{0: 2 * Dim("n", max=4)}]
    check(tmp_path, model, rn(4), later=[(rn(8),)], dynamic=even, target="stock")


def test_branches_are_delegated_with_their_weights(tmp_path):
    def body(m, x):
        return (
            torch.cond(x.sum() > 0, lambda y: m.yes(y).sin(), lambda y: m.no(y) + 1, (x * 2,)) - 1
        )

    model, x = Model(body, yes=nn.Linear(4, 3), no=nn.Linear(4, 3)), torch.rand(2, 4)
    report = check(tmp_path, model, x, later=[(-x,), (x,)])
    assert report.partitions == 4
    assert len(metadata(report.path).weights) == 4
    values = open_pte(report.path).methods["forward"].values
    assert not any(getattr(value, "data", None) for value in values)


def test_a_loop_body_is_delegated(tmp_path):
    model = Model(lambda m, x: map_rows(lambda row, w: (row * w).tanh(), x, m.w), w=rn(4))
    assert "aten.tanh.default" in check(tmp_path, model, rn(3, 4)).delegated


@pytest.mark.filterwarnings("ignore:ComplexHalf")
@pytest.mark.parametrize(
    ("function", "shape", "message"),
    [
        (lambda m, x: x.chalf(), [3], "of layer '0'.*: the format has no complex32"),
        (lambda m, x: (x.view([1] * 16 + [3]) + 1).view(3), [3], "of layer '0'.*: it has rank 17"),
        (lambda m, x: x + 1, [1] * 17, r"'input\w*': it has rank 17, and the limit is 16"),
        (lambda m, x: (x.expand(2**20, 2**20) + 1).sum(), [1], f"it may take {2**42} bytes"),
        (lambda m, x: x.masked_select(x > 0), [], "its size depends on data"),
    ],
)
def test_a_tensor_that_no_file_holds_is_refused_by_name(tmp_path, function, shape, message):
    with pytest.raises(ExportError, match=message):
        export(nn.Sequential(Model(function)), (rn(shape),), tmp_path / "model.pte")
    assert not list(tmp_path.iterdir())
