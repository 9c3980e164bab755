"""`compare()` on the kinds of model and file that it has to match up."""

import json
import math
import tracemalloc

import numpy as np
import pytest
import torch
from executorch import exir
from torch import nn
from torch._higher_order_ops import map as map_
from torch._higher_order_ops import scan
from torch.export import Dim

from serialization import InputError
from tests.debugging.faults import assert_clean, changed, first, nudged, wrong_kernel
from tests.export.checks import Model
from tests.language import tiny
from vkpte.causal.exporter import export_causal
from vkpte.debugging import compare
from vkpte.debugging.metrics import measure
from vulkan_backend import VulkanPartitioner, export
from vulkan_backend.frontend.decompose import decompose
from vulkan_backend.fx.evaluation import Evaluation

rn = torch.randn


@pytest.fixture
def path(tmp_path):
    return tmp_path / "m.pte"


def stack(*layers):
    return nn.Sequential(*layers).eval().requires_grad_(False)


def test_the_measures():
    error = measure(np.array([3.0, 5.0, np.nan, -np.inf]), np.array([3.0, 4.0, 1.0, -3e38]))
    assert (error.max_error, error.mse, error.nans, error.infinities) == (1, 0.5, 1, 1)
    assert error.snr_db == pytest.approx(10 * math.log10(25))
    assert error.cosine == pytest.approx(29 / (5 * math.sqrt(34)))
    assert (error.stray, error.relative) == (1, math.inf)
    assert measure(np.array([-(2**31), 5]), np.array([-(2**63), 4])).max_error == 1
    same = measure(*[np.array([0.0, np.nan])] * 2)
    assert (same.snr_db, same.cosine, same.exceeds(1e-9)) == (math.inf, 1, False)


def test_own_error_is_confined_to_the_faulty_layer_and_accumulated_is_not(path):
    model, x = stack(nn.Linear(8, 8), nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 8)), rn(4, 8)
    with changed(model[1].weight, nudged):
        export(model, (x,), path)
        wrong = model[:2](x)
    result = compare(model, path, (x,))
    assert [row.own.snr_db < 80 for row in result.operators] == [False, True, False, False]
    assert [row.accumulated.snr_db < 80 for row in result.operators] == [False, True, True, True]
    expected = float((wrong - model[:2](x)).abs().max())
    assert result.first_divergence.own.max_error == pytest.approx(expected, rel=1e-3)
    found = json.loads(json.dumps(result.to_json(), allow_nan=False))["first_divergence"]
    assert (found["module"], found["operator"]) == ("1", "aten.linear.default")
    assert first(model, path, (x,), tolerance=0.5) is None


def test_a_layer_that_computes_something_else(path):
    def with_activation(activation):
        return stack(*layers[:1], activation, *layers[1:])

    layers, x = [nn.Linear(8, 8), nn.Linear(8, 8)], rn(4, 8)
    export(with_activation(nn.Mish()), (x,), path)
    assert first(with_activation(nn.ReLU()), path, x) == "1"
    model = with_activation(nn.ReLU())
    with model[0].register_forward_hook(lambda _, __, out: out * 1.01):
        export(model, (x,), path)
    assert first(model, path, x) == "0"


def test_each_piece_of_a_decomposed_operation_is_checked(path):
    model, x = stack(nn.Linear(8, 8), nn.GLU(), nn.Mish()), rn(4, 8)
    export(model, (x,), path)
    rows = assert_clean(model, path, x).operators
    assert len([row for row in rows if row.module == "2"]) > 1
    with wrong_kernel(path, "2", "tanh"):
        row = compare(model, path, x).first_divergence
    assert (row.module, row.operator) == ("2", "aten.tanh.default")


def test_dynamic_shapes_state_and_cpu_operators(path):
    def body(m, x, extra):
        m.total.add_(x.sum(0))
        hidden = m.a(x + m.total).view(x.shape[0], -1).abs().lgamma() + extra["shift"]
        return m.b(hidden / math.sqrt(2)), hidden.argmax(-1), (x - x.mean(0)).sum(0)

    model = Model(body, a=nn.Linear(8, 8), b=nn.Linear(8, 8), total=torch.zeros(8))
    shapes = (({0: Dim("n", max=16)}, {"shift": None}),)
    export(model, (rn(4, 8), {"shift": rn(8)}), path, dynamic_shapes=shapes)
    inputs = rn(7, 8), {"shift": rn(8)}
    rows = assert_clean(model, path, inputs).operators
    assert [row.call for row in rows if "lgamma" in row.operator] == [None]
    assert not model.total.any()
    with changed(model.b.bias, nudged):
        assert first(model, path, inputs) == "b"


def _branch(m, x):
    return torch.cond(x.sum() > 0, lambda x: m.b(m.a(x).relu()), lambda x: x * 2, (x,))


def _scanned(m, x):
    def step(total, row):
        total = m.b(m.a(row + total).relu())
        return total, total * 2

    return scan(step, torch.zeros(8), x)[1]


FLOWS = {
    "cond": _branch,
    "scan": _scanned,
    # The first turn takes the branch without the layers.
    "cond in map": lambda m, x: map_(lambda row: _branch(m, row), torch.cat([-x[:1], x])),
}


@pytest.mark.parametrize("flow", FLOWS)
def test_a_fault_inside_control_flow_is_found_there(flow, path):
    model = Model(lambda m, x: FLOWS[flow](m, x).tanh(), a=nn.Linear(8, 8), b=nn.Linear(8, 8))
    x = rn(3, 8).abs()
    program = torch.export.export(model.requires_grad_(False), (x,))
    export(program, None, path)
    result = compare(program, path, x)
    assert result.first_divergence is None
    assert sum(row.operator == "aten.linear.default" for row in result.operators) == 2
    for name in "ab":
        with changed(model.get_submodule(name).weight, nudged):
            (row,) = (row for row in compare(program, path, x).operators if row.diverges)
        assert (row.module, row.operator) == (name, "aten.linear.default")


def test_a_file_from_the_partitioner(path):
    model = stack(nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.SiLU(), nn.Flatten(), nn.Linear(16, 3))
    program, x = torch.export.export(model, (rn(1, 2, 4, 4),)), rn(1, 2, 4, 4)
    edge = exir.to_edge(program).to_backend(VulkanPartitioner())
    content = bytes(edge.to_executorch().buffer)
    assert_clean(program, content, {"input": x})
    for name in "014":
        with changed(model.get_submodule(name).weight, nudged):
            assert first(program, content, x) == name


@pytest.mark.parametrize("kind", ["int8", "int4"])
def test_a_quantised_file_ranks_its_losses_and_still_shows_faults(path, kind):
    model, x = stack(nn.Linear(64, 64), nn.Linear(64, 64), nn.Linear(64, 64)), rn(4, 64)
    # A large weight coarsens its neighbours, and adds nothing if its input is always zero.
    model[0].weight[::32], model[0].bias[::32], model[1].weight[:, ::32] = 0, 0, 1
    export(model, (x,), path, quantize=kind)
    losses = assert_clean(model, path, x).quantisation_losses
    assert [(row.module, row.precision) for row in losses[:1]] == [("1", kind)]
    assert len(losses) == 3
    assert losses[0].own.snr_db < losses[1].own.snr_db - 10
    with changed(model[2].weight, lambda weight: weight * 1.002):
        assert first(model, path, x) == "2"


@pytest.mark.parametrize("method", ["forward", pytest.param("decode", marks=pytest.mark.slow)])
def test_a_method_of_a_language_model(path, method):
    """It is exported from a wrapper, with dynamic shapes, and with other linear layers."""
    export_causal(
        tiny.model("gpt2", num_hidden_layers=1), None, path, max_context=16, quantize="int8"
    )
    model, ids = tiny.model("gpt2", num_hidden_layers=1, use_cache=False), torch.arange(5)[None]
    name = "transformer.h.0.mlp.c_proj"
    inputs = ids, ids[0] if method == "decode" else ids >= 0
    with changed(model.get_submodule(name).weight, nudged):
        rows = compare(model, path, inputs, method=method).operators
    assert [row.module for row in rows if row.diverges] == [name]


def test_a_stripped_file_has_its_outputs_compared(path):
    model, x = stack(nn.Linear(8, 8)), rn(4, 8)
    export(model, (x,), path, debug_info=False)
    result = compare(model, path, x)
    assert (result.first_divergence, result.operators) == (None, [])
    assert "no debug information" in result.notes[0]
    with changed(model[0].weight, nudged):
        row = compare(model, path, x).first_divergence
    assert (row.module, row.operator) == (None, "output_0")
    for other, message in (stack(nn.Linear(8, 3)), "model that was exported"), (3, "is a int"):
        with pytest.raises(InputError, match=message):
            compare(other, path, x)


def test_memory_does_not_grow_with_depth(path, monkeypatch):
    depth, x, held = 40, rn(512, 512), []
    program = torch.export.export(stack(*(nn.Tanh() for _ in range(depth))), (x,))
    export(program, None, path)
    settle = Evaluation.settle

    def counted(self, node, value):
        settle(self, node, value)
        held.append(len(self.values))

    monkeypatch.setattr(Evaluation, "settle", counted)
    tracemalloc.start()
    try:
        assert len(assert_clean(program, path, x).operators) == depth
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    # tracemalloc sees numpy's arrays but not torch's tensors, which are counted instead.
    assert peak < depth / 2 * x.nbytes
    assert max(held) <= 2


@pytest.mark.parametrize("options", [{"precision": "fp16"}, {"quantize": "int4"}])
def test_a_file_for_the_stock_runtime(path, options):
    """Its calls are rewritten, with prepacking and changes of layout in between."""
    layers = nn.Conv2d(4, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Flatten(), nn.Linear(32, 8)
    model, x = stack(*layers, nn.LayerNorm(8), nn.SiLU()), rn(1, 4, 4, 4)
    program = decompose(torch.export.export(model, (x,)))
    export(program, None, path, target="stock", **options)
    assert first(program, path, x) is None
    for name in "014":
        with changed(model.get_submodule(name).weight, lambda weight: weight * 1.2):
            assert first(program, path, x) == name


def test_noise_masks_and_linear_systems(tmp_path):
    def body(m, x):
        y = m.layer(x + torch.randn_like(x))
        y[x > 0] += 1
        return torch.linalg.inv(y + 9 * torch.eye(3))

    model, x = Model(body, layer=nn.Linear(3, 3)), rn(3, 3)
    result = compare(model, export(model, (x,), tmp_path / "m.pte").path, (x,))
    assert result.first_divergence is None
    assert {"vkpte.solve.default", "aten.linear.default"} <= {
        row.operator for row in result.operators
    }
