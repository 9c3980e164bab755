"""Files made with target="stock" are right on our runtime and, where there is one, on C++."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F
from executorch.exir import to_edge_transform_and_lower
from torch import nn
from torch.export import Dim

import runtime_shim
from serialization import ExportError
from serialization.operator_table import OPERATORS, Trait, base_name
from serialization.stock.operators import CPU_KERNELS
from serialization.stock.verdict import stock_verdict
from tests.comparing import assert_matches
from tests.export.checks import Model, open_pte
from tests.harness import Function
from tests.language import tiny
from tests.models.apart import padded_tokens
from tests.operators.cases import CASES, PRODUCTS
from vkpte.causal import export_causal
from vkpte.debugging.stored_weights import dequantised
from vulkan_backend import VulkanPartitioner, export
from vulkan_backend.stock.rules import RULES

rn = torch.randn
# The C++ runtime has no GPU kernel for empty, bfloat16 or integer products.
PRODUCTS_ON_CPU = "linear-9", "linear-12", "mm-1", "mm-2", "mm-3"

# It has no kernel at all for these, on its GPU or its CPU, and export does not decompose them.
ABSENT = sorted(
    {case.operator for case in CASES.values()}.intersection(
        base_name(name)
        for name, entry in OPERATORS.items()
        if Trait.WHOLE not in entry.traits and not name.startswith("vkpte.")
    ).difference(base_name(name.replace("::", ".")) for name in (*RULES, *CPU_KERNELS))
)
# Its CPU kernels refuse these forms.
REFUSED = {"fft-0": "only one side of a spectrum", "fft-1": "only to and from floats"}
# Some cases call an operator of ours, which export never writes for this target.
TABLE = [
    name
    for name, case in CASES.items()
    if case.operator not in (*ABSENT, "recurrent", "solve", "cholesky") and name not in REFUSED
]


def on_shim(path, calls, data=None, method="forward"):
    with runtime_shim.load(path) as program:
        return [program.run(*inputs, method=method) for inputs in calls]


@pytest.fixture(params=["shim", "cpp"])
def run(request):
    return on_shim if request.param == "shim" else request.getfixturevalue("oracle").run


def check(run, folder, model, *calls, dynamic=None, cpu=(), like=None, tolerance=2e-5, **options):
    shapes = dynamic and ((tuple(dynamic),) if isinstance(model, Model) else dynamic)
    options |= {"dynamic_shapes": shapes, "target": "stock"}
    report = export(model.eval(), calls[0], folder / "m.pte", **options)
    assert report.stock.runs, str(report)
    assert cpu is None or {call.operator for call in report.cpu_operators} == set(cpu), str(report)
    results = run(report.path, calls, next(iter(report.data_files), None))
    with torch.no_grad():
        for outputs, inputs in zip(results, calls, strict=True):
            assert_matches(outputs, (like or model)(*copy.deepcopy(inputs)), tolerance)
    return report


def check_case(run, folder, name):
    case = CASES[name]
    cpu = () if name in PRODUCTS and name not in PRODUCTS_ON_CPU else None
    model = Function(case.function, case.weights)
    report = check(run, folder, model, case.inputs, cpu=cpu, tolerance=case.tolerance)
    assert not report.stock.differences


@pytest.mark.parametrize("name", TABLE)
def test_the_table_on_cpp(name, oracle, tmp_path):
    check_case(oracle.run, tmp_path, name)


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=[pytest.mark.slow] * (at % 6 > 0)) for at, name in enumerate(TABLE)],
)
def test_the_table_on_the_shim(name, tmp_path):
    check_case(on_shim, tmp_path, name)


@pytest.mark.parametrize("operator", ABSENT)
def test_an_operator_that_cpp_lacks_is_named(operator, tmp_path):
    case = CASES[f"{operator}-0"]
    arguments = Function(case.function), case.inputs, tmp_path / "m.pte"
    if operator == "roi_align":  # No file can even call it on the CPU.
        with pytest.raises(ExportError, match=r"roi_align.* no GPU kernel"):
            export(*arguments, target="stock")
    else:
        assert f"stops: aten::{operator}." in str(export(*arguments, target="stock"))


@pytest.mark.parametrize("name", REFUSED)
def test_a_form_that_cpp_refuses_is_named(name, tmp_path):
    case = CASES[name]
    report = export(Function(case.function), case.inputs, tmp_path / "m.pte", target="stock")
    assert not report.stock.runs and REFUSED[name] in str(report)


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_a_recurrent_layer_is_unrolled(run, kind, tmp_path):
    check(run, tmp_path, Model(lambda m, x: m.layer(x)[0], layer=kind(5, 7)), (rn(3, 2, 5),))


def test_reductions_past_the_range_of_half(run, tmp_path):
    def body(_, x, n):
        return x.sum(1), x.mean(1), x.amax(1), x.amin(1), x.softmax(1), n.sum(1), n.amax(1)

    check(run, tmp_path, Model(body), (rn(3, 9) * 1e6, torch.randint(10**6, 10**7, (2, 5))))


def test_integer_division_is_exact(run, tmp_path):
    def body(_, x, y):
        return x // y, x % y, x.fmod(y), torch.div(x, y, rounding_mode="trunc")

    def spread(count):
        return (2 ** (torch.rand(count, dtype=torch.float64) * 30.9) * rn(count).sign()).int()

    x = torch.cat([spread(200), torch.tensor([0, 2**31 - 1, 1 - 2**31]).int()])
    y = torch.cat([spread(60), torch.tensor([1, -1, 2**31 - 1]).int()])
    check(run, tmp_path, Model(body), (x[:, None], y))


def test_nan_and_infinity_pass_through_a_pool_and_its_activations(run, tmp_path):
    x = rn(1, 4, 6, 6)
    x[0, 0, 0, 0], x[0, 1, :2, :2], x[0, 2, 3, 3] = math.nan, -math.inf, math.inf

    def body(_, x):
        y = F.max_pool2d(x, 2)
        return y, y.relu(), y.tanh(), F.relu6(y), F.hardsigmoid(y), y.log_softmax(-1)

    check(run, tmp_path, Model(body), (x,))


def convolutions():
    def body(m, x):
        y = F.relu(m.stem(x))
        y = y * m.gate(y.mean((2, 3), keepdim=True)).sigmoid() + F.hardswish(m.wide(y))
        y = F.interpolate(F.max_pool2d(F.relu6(m.grouped(y)), 3, 2, 1), scale_factor=2)
        y = F.interpolate(F.avg_pool2d(m.up(y), 2), scale_factor=2, mode="bilinear")
        return m.last(1 / (1 + m.odd(y).abs()).sqrt() / m.odd(y).exp())

    return Model(
        body,
        stem=nn.Conv2d(3, 8, 3, 2, 1),
        gate=nn.Conv2d(8, 8, 1),
        wide=nn.Conv2d(8, 8, 7, padding=3, groups=8),
        grouped=nn.Conv2d(8, 16, 3, groups=2),
        up=nn.ConvTranspose2d(16, 8, 3, 2, 1, output_padding=1),
        odd=nn.Conv2d(8, 5, 3, padding=1),
        last=nn.Conv2d(5, 130, 3),
    )


@pytest.mark.parametrize("options", [{}, {"fast_math": True}], ids=["exact", "fast"])
def test_images_grow_and_shrink(options, run, tmp_path):
    calls = [(rn(1, 3, *size),) for size in ((20, 24), (32, 32), (17, 29), (20, 24))]
    dynamic = [{axis: Dim.DYNAMIC(min=16, max=32) for axis in (2, 3)}]
    report = check(run, tmp_path, convolutions(), *calls, dynamic=dynamic, **options)
    assert ("et_vk.conv_with_clamp.default" in report.delegated) == bool(options)
    assert bool(report.stock.differences) == bool(options)


def test_a_dynamic_batch_of_images(run, tmp_path):
    calls = [(rn(batch, 3, 16, 16),) for batch in (2, 3, 1)]
    check(run, tmp_path, convolutions(), *calls, dynamic=[{0: Dim.DYNAMIC(max=3)}])


def test_half_precision(run, tmp_path):
    model = nn.Sequential(convolutions(), nn.Linear(10, 32), nn.LayerNorm(32), nn.GELU())
    check(run, tmp_path, model, (rn(1, 3, 16, 16),), precision="fp16", tolerance=0.1)


def test_sizes_as_numbers_bounds_and_shapes(run, tmp_path):
    def body(m, x):
        n = x.shape[1]
        steps = torch.arange(3, 2 * n + 3, 2)
        joined = torch.cat([x, x[:, -1:], x[:, 1:]], 1) + m.table[: 2 * n, None]
        return joined, x.flatten() / n, steps + n, x.var(1), torch.ones(n, n).tril(), x.cumsum(1)

    calls = [(rn(2, n, 3),) for n in (5, 9, 3, 5)]
    check(run, tmp_path, Model(body, table=rn(18)), *calls, dynamic=[{1: Dim.DYNAMIC(max=9)}])


def test_more_sizes_as_numbers(run, tmp_path):
    def body(_, x, counts):
        n = x.shape[1]
        scaled = F.scaled_dot_product_attention(*[x.transpose(1, 2)] * 3)
        return x.add(x, alpha=n), x.view(-1, 2), counts.sum(), torch.arange(n) * 0.5, scaled

    calls = [(rn(2, n, 3), torch.randint(10**6, (n,))) for n in (5, 9, 3)]
    n = Dim("n", min=2, max=9)
    check(run, tmp_path, Model(body), *calls, dynamic=[{1: n}, {0: n}])


def test_a_large_constant_that_has_no_kernel_is_computed_at_export(run, tmp_path):
    model = Model(lambda m, x: x * m.table.erf() + m.table, table=rn(200, 100))
    check(run, tmp_path, model, (rn(200, 100),))


def test_sizes_and_weights_reach_partitions_beyond_a_cpu_call(run, tmp_path):
    def body(m, x):
        hidden = m.first(x).erf().sum(0) * m.gain.atan()
        return m.second(hidden.expand(x.shape[0], -1) + m.gain.cosh()).erf() * m.gain

    model = Model(body, first=nn.Linear(5, 6), second=nn.Linear(6, 6), gain=rn(6))
    calls = [(rn(n, 5),) for n in (3, 7, 1, 7)]
    options = {"dynamic": [{0: Dim.DYNAMIC(max=7)}], "weights": tmp_path / "w.ptd"}
    report = check(run, tmp_path, model, *calls, cpu=["aten.erf.default"], **options)
    assert report.partitions == 3
    assert "for the stock runtime" in report.cpu_operators[0].reason


def test_indices_of_nonzero_elements_stay_in_rows(run, tmp_path):
    def body(_, x):
        found = x.relu().nonzero()
        return found, found + 1, found.float(), found.clone(), *found.unbind(1)

    check(run, tmp_path, Model(body), (rn(4, 5),), (rn(4, 5),), cpu=None)


def test_a_transform_along_a_leading_axis(run, tmp_path):
    model = Model(lambda _, x: torch.fft.irfft(torch.fft.rfft(x + 1, dim=0), dim=1).double() * 2)
    check(run, tmp_path, model, (rn(4, 5, 3),), cpu=None)


def test_outputs_that_no_call_computes(run, tmp_path):
    def body(m, x, n, _unused):
        return x, (y := x + 1), y, m.weight, n.int(), x[None].squeeze(0)

    check(run, tmp_path, Model(body, weight=rn(2, 1, 2, 1, 3)), (rn(3), torch.arange(4), rn(2)))


def count(m, x):
    m.total.add_(x)
    return m.total * 2


def exchange(m, x):
    old = m.total.clone()
    m.total.copy_(m.other + x)
    m.other.copy_(old)
    return old + 1


def across_partitions(m, x):
    m.total.add_((x * m.total).erf())
    return m.total + m.other


@pytest.mark.parametrize("body", [count, exchange, across_partitions])
def test_state(body, run, tmp_path):
    model = Model(body, total=rn(5), other=rn(5))
    cpu = ["aten.erf.default"] * (body is across_partitions)
    check(run, tmp_path, model, *[(rn(5),) for _ in range(3)], cpu=cpu)


@pytest.mark.parametrize("kind", ["int8", "int4"])
@pytest.mark.parametrize("lengths", [(1,), (6,), (5, 12, 1, 8, 4)], ids=["row", "fixed", "dynamic"])
def test_quantised_layers(kind, lengths, run, tmp_path):
    def body(m, ids):
        return m.odd(m.even(torch.cat([m.wide(ids), m.narrow(ids)], -1))), m.head(m.tied(ids))

    embeddings = {"wide": nn.Embedding(11, 32), "narrow": nn.Embedding(11, 24)}
    linears = {"even": nn.Linear(56, 16), "odd": nn.Linear(16, 7), "head": nn.Linear(64, 12)}
    model = Model(body, **embeddings, **linears, tied=nn.Embedding(12, 64))
    model.head.weight = model.tied.weight
    calls = [(torch.randint(11, (1, n)),) for n in lengths]
    dynamic = [{1: Dim.DYNAMIC(max=12)}] if len(calls) > 1 else None
    like = dequantised(model, kind, target="stock")
    check(run, tmp_path, model, *calls, dynamic=dynamic, like=like, quantize=kind, tolerance=1e-4)


@pytest.mark.slow
def test_an_int8_layer_too_wide_for_a_texture(run, tmp_path):
    model = nn.Linear(8, 70000)
    like = dequantised(model, "int8")
    check(run, tmp_path, model, (rn(2, 3, 8),), like=like, quantize="int8", tolerance=1e-4)


def test_a_language_model_with_integer_masks_and_a_cache(run, tmp_path):
    model, padded = tiny.model(num_hidden_layers=1), padded_tokens(1, 12, 99)
    like, ids = dequantised(model, "int4", target="stock"), torch.randint(99, (1, 9))
    options = {"max_context": 16, "quantize": "int4", "target": "stock"}
    report = export_causal(model, None, tmp_path / "m.pte", **options)
    assert report.stock.runs and not report.cpu_operators
    assert_matches(run(report.path, [tuple(padded.values())])[0], like(**padded).logits, 1e-4)
    # The generator pads a step by repeating its last position.
    steps = [torch.tensor(step) for step in ([0, 1, 2, 3], [4], [5, 6, 6, 6], [7, 8])]
    results = run(report.path, [(ids[:, step], step) for step in steps], method="decode")
    for outputs, step in zip(results, steps, strict=True):
        assert_matches(outputs, like(ids).logits[:, step[-1]], 1e-4)


def test_the_partitioner(run, tmp_path):
    def body(m, x, mask):
        heads = m.project(m.conv(x).flatten(2) * m.gain.erf()).unflatten(-1, (2, 6)).transpose(1, 2)
        m.calls.add_(1)
        attended = F.scaled_dot_product_attention(heads, heads, heads, mask[:, None, None] > 0)
        return F.gelu(attended + 1).atan() * m.gain[:6].exp().erf() + m.calls

    parts = {"conv": nn.Conv2d(3, 5, 3), "project": nn.Linear(9, 12), "gain": rn(9)}
    model = Model(body, **parts, calls=torch.ones(1)).requires_grad_(False)
    calls = [(rn(1, 3, 5, 5), torch.tensor([[1, 1, 0, 1, at]])) for at in (0, 1)]
    partitioner, path = VulkanPartitioner(target="stock"), tmp_path / "m.pte"
    program = torch.export.export(copy.deepcopy(model), calls[0])
    lowered = to_edge_transform_and_lower(program, partitioner=[partitioner])
    path.write_bytes(lowered.to_executorch().buffer)
    methods = open_pte(path).methods
    assert stock_verdict(methods.values()).runs
    assert methods["forward"].operators == ["aten::atan.out", "aten::copy_.default"]
    for outputs, inputs in zip(run(path, calls), calls, strict=True):
        assert_matches(outputs, model(*inputs))
