"""Products whose matrix an index picks, as in a mixture of experts."""

import pytest
import torch
from torch.nn import functional

from runtime_shim.debugging import profile
from serialization import InputError
from tests.comparing import assert_matches, assert_within
from tests.harness import Function, check, load
from tests.language import decoders
from vulkan_backend import export
from vulkan_backend.quantise.quantiser import Quantiser

ROUTED = "vkpte.routed_linear.default"
ROUTES = torch.tensor([4, 0, -1, 2, 2, 1, 3])
FORMS = {
    "column": lambda x, routes, w: torch.bmm(w[routes], x[..., None]),
    "row": lambda x, routes, w: torch.bmm(x[:, None], w[routes].mT),
    "transposed first": lambda x, routes, w: torch.bmm(x[:, None], w.mT[routes]),
}


def randn(*shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(sum(shape)))


@pytest.mark.parametrize(
    ("form", "columns", "depth"), list(zip(FORMS, (70, 1, 32), (67, 9, 1), strict=True))
)
def test_each_form_on_each_device(form, columns, depth, tmp_path):
    model = Function(FORMS[form], [randn(5, columns, depth)])
    report = check(model, (randn(7, depth), ROUTES), tmp_path / "m.pte")
    assert set(report.delegated) & {ROUTED, "aten.index.Tensor"} == {ROUTED}


@pytest.mark.parametrize(("kind", "columns"), [("int4", 48), ("int8", 21), (None, 48)])
def test_narrow_experts_are_not_copied_and_stream_under_a_budget(kind, columns, tmp_path):
    weight, x = randn(5, columns, 512).bfloat16(), randn(7, 512)
    model = Function(lambda x, routes, w: FORMS["column"](x, routes, w.float()), [weight])
    report = export(model, (x, ROUTES), tmp_path / "m.pte", quantize=kind)
    assert report.weight_bytes < {"int4": 0.4, "int8": 0.6, None: 1.1}[kind] * weight.nbytes
    held = Quantiser(kind).dequantised(weight) if kind else weight.float()
    expected = FORMS["column"](x, ROUTES, held.view(weight.shape))
    with load(report.path) as program:
        assert_matches(program.run(x, ROUTES), expected, 2e-5)
        shaders = {dispatch.shader for dispatch in profile(program, [x, ROUTES], runs=1).dispatches}
        assert "gather" not in shaders
        with pytest.raises(InputError, match="5"):
            program.run(x, ROUTES + 1)
    with load(report.path, memory_budget=1 << 18) as program:
        assert_matches(program.run(x, ROUTES), expected, 2e-5)


def test_grouped_products_and_histograms(tmp_path):
    def grouped(x, routes, w):
        counts = torch.histc(routes.float(), 5, 0, 4)
        ends = counts.cumsum(0, dtype=torch.int32)
        return functional.grouped_mm(x.bfloat16(), w, offs=ends).float(), counts

    inputs = randn(7, 16), torch.tensor([0, 0, 2, 2, 2, 4, 4])
    model = Function(grouped, [randn(5, 16, 8).bfloat16()])
    report = check(model, inputs, tmp_path / "m.pte", tolerance=2e-2, devices=["native"])
    assert ROUTED in report.delegated


def test_transformers_own_experts_export_and_keep_their_router_exact(tmp_path):
    inner = decoders.model_of("mixtral", num_hidden_layers=1)
    model, ids = Function(lambda ids, *_: inner(ids, use_cache=False).logits), torch.arange(6)[None]
    model.inner = inner
    report = export(model, (ids,), tmp_path / "m.pte")
    assert (report.delegated[ROUTED], report.cpu_operators) == (2, ())
    with load(report.path) as program:
        assert_within(program.run(ids + 9), model(ids + 9))
    quantised = export(model, (ids,), tmp_path / "q.pte", quantize="int4")
    assert quantised.delegated["aten.linear.default"] == 1
    assert quantised.weight_bytes < report.weight_bytes / 4
