"""precision="fp16": half the bytes, a float32 interface, and no overflow on the way."""

import pytest
import torch
from executorch.exir import to_edge_transform_and_lower
from torch import nn

import runtime_shim
from serialization import InputError
from serialization.extras.generation import METHOD
from serialization.vk.graph import VkDataType, VkTensor
from tests.comparing import assert_within
from tests.export.checks import Model, check, graphs
from tests.harness import load
from tests.language import tiny
from vkpte.causal import export_causal
from vulkan_backend import VulkanPartitioner, export

rn = torch.randn
HALF = {"precision": "fp16", "tolerance": 4e-3}


def test_weights_and_activations_are_half(tmp_path):
    model = nn.Sequential(nn.Linear(64, 48, bias=False), nn.GELU(), nn.Linear(48, 32, bias=False))
    report = check(tmp_path, model, rn(5, 64), **HALF)
    assert report.weight_bytes * 2 == sum(parameter.nbytes for parameter in model.parameters())
    (graph,) = graphs(report.path)
    tensors = [v for i, v in enumerate(graph.values) if i not in graph.input_ids]
    assert {v.datatype for v in tensors if isinstance(v, VkTensor)} == {VkDataType.FLOAT16}
    assert graph.values[graph.output_ids[0]].staging_datatype == VkDataType.FLOAT32


LOWEST = torch.finfo(torch.float32).min
OUT_OF_RANGE = {
    "squares": lambda m, x: (y := x * 900) / (y * y).mean(0).sqrt(),
    "sums": lambda m, x: (x.abs() * 9000).sum() / 1000,
    "huge constant": lambda m, x: (x + (x > 0) * m.huge).softmax(-1),
    "masked rows": lambda m, x: x.masked_fill(x[:, :1] > 0, LOWEST).softmax(-1),
    "positions": lambda m, x: (((x > 0).long().cumsum(1) + 5001).float() * 0.5).sin(),
}


@pytest.mark.parametrize("kind", OUT_OF_RANGE)
def test_values_that_half_cannot_hold(kind, tmp_path):
    check(tmp_path, Model(OUT_OF_RANGE[kind], huge=torch.full((20, 20), -3e5)), rn(20, 20), **HALF)


def test_half_state(tmp_path):
    model = Model(lambda m, i, x: m.cache.index_copy_(0, i, x * 2).mean(0), cache=rn(20, 30))
    calls = [(torch.tensor([row]), rn(1, 30)) for row in (3, 0, 19)]
    report = check(tmp_path, model, *calls[0], later=calls[1:], **HALF)
    assert report.weight_bytes == model.cache.nbytes // 2


FREQUENCIES = torch.exp(-9.2 * torch.arange(320) / 320)
PEAKED = torch.tensor([[0.0, 30.0, 1.0], [0.5, 0.0, -1.0]])
# The example is harmless in each case, so only the operators can tell what needs float32.
BY_OPERATOR = {
    "entropy": (lambda m, x: -((p := x.softmax(-1)) * (p + 1e-9).log()).sum(-1), PEAKED),
    "decibels": (lambda m, x: (x * 2).clamp(min=1e-10).log10().flip(-1), PEAKED),
    "silence": (lambda m, x: x * 2 / (x.abs().amax() + 1e-8) + 1, PEAKED * 0),
    "whisper": (lambda m, x: nn.functional.normalize(x * 2), PEAKED * 1e-8),
    "timestep": (lambda m, t: (t[:, :1] * m.frequencies).sin().flip(1), PEAKED + 999),
    "buckets": (lambda m, x: (x * 3).floor() % 2, PEAKED + 1111),
}


@pytest.mark.parametrize("kind", BY_OPERATOR)
def test_readers_that_magnify_rounding(kind, tmp_path):
    body, hard = BY_OPERATOR[kind]
    model = Model(body, frequencies=FREQUENCIES)
    check(tmp_path, model, torch.rand(2, 3) + 0.5, later=[(hard,)], **HALF)


def projection(first, second):
    model = nn.Sequential(nn.Linear(24, 48), nn.ReLU(), nn.Linear(48, 24), nn.LayerNorm(24, 1e-30))
    model.requires_grad_(False)
    for layer, factor in (model[0], first), (model[2], second):
        layer.weight *= factor
        layer.bias.zero_()
    return model.eval()


def in_a_branch(m, x):
    return torch.cond(x.sum() > -99, m.inner, torch.neg, (x,))


BY_EXAMPLE = {
    "large": lambda: projection(300, 2000),
    "small": lambda: projection(1e-3, 1e-3),
    "tiny weights": lambda: projection(1e-6, 1e6),
    "an offset": lambda: Model(lambda m, x: nn.functional.layer_norm(x + 900, [24])),
    "a difference": lambda: Model(
        lambda m, x: (x + m.table).clone() - m.table, table=rn(20, 24) + 700
    ),
    "sharp scores": lambda: Model(lambda m, x: (x + 500).softmax(-1)),
    "in a branch": lambda: Model(in_a_branch, inner=projection(300, 2000)),
}


@pytest.mark.parametrize("kind", BY_EXAMPLE)
def test_ranges_that_only_the_example_shows(kind, tmp_path):
    model = BY_EXAMPLE[kind]()
    export(model, (rn(20, 24),), tmp_path / "m.pte", precision="fp16")
    with runtime_shim.load(tmp_path / "m.pte") as program:
        assert_within(program.run(x := rn(20, 24)), model(x), HALF["tolerance"])


def test_the_partitioner_sees_the_ranges_too():
    model, x = projection(300, 2000), rn(3, 24)
    program = torch.export.export(model, (x,))
    edge = to_edge_transform_and_lower(program, partitioner=[VulkanPartitioner("fp16")])
    with runtime_shim.load(edge.to_executorch().buffer) as loaded:
        assert_within(loaded.run(x), model(x), HALF["tolerance"])


def test_examples_that_cannot_run_are_reported(tmp_path):
    model = nn.Embedding(5, 99).eval()
    report = export(model, (torch.tensor([7]),), tmp_path / "m.pte", precision="fp16")
    assert "could not run forward on example inputs (index out of range" in str(report)


def test_the_modules_that_a_model_wants_in_float32(tmp_path):
    block = Model(lambda m, x: m.two(m.wo(x)), wo=nn.Linear(200, 100), two=nn.Linear(100, 200))
    model = Model(lambda m, x: m.block(x), block=block)
    block._keep_in_fp32_modules = ["wo"]
    report = check(tmp_path, model, rn(2, 200), **HALF)
    assert report.weight_bytes == 200 * 100 * (4 + 2) + 300 * 4
    assert "keeps 'block.wo.weight' in float32" in str(report)


def test_a_running_total_keeps_its_digits_in_every_method(tmp_path):
    total = torch.full((300,), 2048.0)
    methods = {
        "add": Model(lambda m, x: m.total.add_(x)[:1] * 0, total=total),
        "peek": Model(lambda m, x: m.total - x, total=total),
    }
    x = torch.zeros(300)
    export(methods, dict.fromkeys(methods, (x,)), tmp_path / "m.pte", precision="fp16")
    with runtime_shim.load(tmp_path / "m.pte") as program:
        for _ in range(8):
            program.run(x + 0.25, method="add")
        assert program.run(total, method="peek")[0].tolist() == [2] * 300


def hiding():
    """The tanh would hide an infinity. The flip keeps it from being fused with the layer before."""
    return Model(lambda m, x: x.flip(-1).tanh())


OVERFLOWS = {
    "a product": lambda: nn.Linear(24, 24),
    "a convolution": lambda: nn.Conv1d(20, 20, 3),
    "pointwise": lambda: nn.ReLU(),
    "pooling": lambda: nn.MaxPool1d(2),
    "a mean": lambda: Model(lambda m, x: x.mean(0)),
    "a gather": lambda: Model(lambda m, x: x[torch.tensor([1, 0])]),
}


@pytest.mark.parametrize("force", ["", "gpu", "max_bindings=4,features="])
@pytest.mark.parametrize("kind", OVERFLOWS)
def test_an_overflow_at_run_time_names_its_layer(kind, force, tmp_path):
    model, x = nn.Sequential(nn.Identity(), OVERFLOWS[kind](), hiding()).eval(), rn(20, 24)
    export(model, (x,), tmp_path / "m.pte", precision="fp16")
    with load(tmp_path / "m.pte", force) as program:
        with pytest.raises(InputError, match=r"in layer '1'.*past float16's 65,504"):
            program.run(x * 1e7)
        assert_within(program.run(x), model(x), HALF["tolerance"])


def test_a_value_that_is_fused_away_cannot_overflow(tmp_path):
    model = nn.Sequential(nn.Linear(24, 24), nn.Tanh())
    check(tmp_path, model, rn(3, 24), later=[(rn(3, 24) * 1e7,)], **HALF)


def test_an_overflow_in_a_file_for_the_stock_target(tmp_path):
    model = nn.Sequential(nn.Linear(24, 24), nn.Linear(24, 24), hiding()).eval()
    model[1].weight.data *= 100
    export(model, (x := rn(20, 24),), tmp_path / "m.pte", precision="fp16", target="stock")
    with load(tmp_path / "m.pte") as program, pytest.raises(InputError, match="in layer '1'"):
        program.run(x * 1e4)


def test_the_models_own_infinities_are_no_error(tmp_path):
    model = Model(lambda m, x, y: (x.relu(), y.half() * 2))
    hard = torch.tensor([1.0, torch.inf]), torch.tensor([1.0, 5e4])
    export(model, (rn(2), rn(2)), tmp_path / "m.pte", precision="fp16")
    with runtime_shim.load(tmp_path / "m.pte") as program:
        assert [y.tolist() for y in program.run(*hard)] == [[1, torch.inf], [2, torch.inf]]


def test_a_half_scatter_with_repeated_indices_gives_one_of_the_values(tmp_path):
    model = Model(lambda m, x, at, values: x.scatter(0, at, values))
    values = torch.tensor([1.5, -2.0, 300.0, 0.01]).half().repeat(64)
    inputs = torch.zeros(4).half(), torch.arange(256) // 128, values
    with runtime_shim.load(export(model, inputs, tmp_path / "m.pte").path) as program:
        (result,) = program.run(*inputs)
    assert set(result[:2].tolist()) <= set(values.tolist()) and not result[2:].any()


def test_cached_attention_gives_halves(tmp_path):
    """Attention takes integer positions, which must not keep its output projection in float32."""
    model = tiny.model(num_hidden_layers=1)
    report = export_causal(
        model, tiny.tokenizer(), tmp_path / "m.pte", precision="fp16", forward=False
    )
    (graph,) = graphs(report.path, METHOD)
    (attention,) = [call for call in graph.chain if "cached_attention" in call.name]
    assert graph.values[attention.args[-1]].datatype == VkDataType.FLOAT16
