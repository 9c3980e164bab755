"""Masks, caps and sinks in their usual spellings become arguments, and give eager's answers."""

import math

import pytest
import torch
import torch.nn.functional as F
import transformers

import vulkan_backend
from runtime_shim.debugging.calls import delegate_graphs
from serialization.model import Model, find_method
from serialization.vk.graph import VkTensor
from tests.comparing import assert_matches, assert_within
from tests.harness import Function, load
from tests.language import tiny
from vkpte.causal.methods import Forward

LENGTH, INF, LOWEST = 21, math.inf, torch.finfo(torch.float32).min
ARGUMENTS = ["query", "key", "value", "bias", "scale", "first", "last", "sink", "cap"]
TRIANGLE = torch.ones(32, 32).tril()
BAND = TRIANGLE.triu(-4).bool()


def given(path):
    """For each fused attention in the file, the names of its optional arguments that are set."""
    found = []
    with Model(path) as model:
        (graph,) = graphs(model)
    for call in graph.chain:
        if call.name == "vkpte.cached_attention.default":
            found.append("last")
        elif call.name == "vkpte.attention.default":
            values = dict(zip(ARGUMENTS, map(graph.values.__getitem__, call.args), strict=False))
            names = [n for n in ("bias", "first", "last", "sink", "cap") if values[n] is not None]
            is_whole = (
                isinstance(bias := values["bias"], VkTensor) and min((1, 1, *bias.dims)[-2:]) > 1
            )
            found.append(" ".join(names).replace("bias", "mask" if is_whole else "bias"))
    return found


def graphs(model):
    return delegate_graphs(model, find_method(model, "forward")).values()


def row(n):
    return torch.arange(n)[:, None]


def ones(n, dtype=torch.bool):
    return torch.ones(n, n, dtype=dtype)


# Each takes the length, the rows' positions and a padding mask of [batch, keys].
MASKS = {
    "tril": ("last", lambda n, *_: ones(n).tril()),
    "not triu": ("last", lambda n, *_: ~ones(n).triu(1)),
    "triu of -inf": ("last", lambda n, *_: torch.full((n, n), -INF).triu(1)),
    "lowest float": ("last", lambda n, *_: (1 - ones(n, torch.float32).tril()) * LOWEST),
    "transposed": (
        "last",
        lambda n, *_: torch.zeros(n, n).masked_fill((ones(n, torch.int64).triu() == 0).T, -INF),
    ),
    "positions": ("last", lambda n, at, _: (at.view(-1, 1) >= torch.arange(n)).view(1, 1, n, n)),
    "later keys": ("first", lambda n, *_: torch.arange(n) > row(n)),
    "window": ("first last", lambda n, *_: ones(n).tril().triu(-3)),
    "window of positions": (
        "first last",
        lambda n, at, _: ((gap := at[:, None] - torch.arange(n)) >= 0) & (gap < 5),
    ),
    "both sides": ("first last", lambda n, *_: (row(n) - torch.arange(n)).abs() <= 2),
    "diagonal": ("first last", lambda n, at, _: torch.arange(n) == at[:, None]),
    "lengths": ("last", lambda n, _, pad: (torch.arange(n) < pad.sum(1, True))[:, None, None]),
    "lengths and causal": (
        "last",
        lambda n, _, pad: (torch.arange(n) < pad.sum(1).view(2, 1, 1, 1)) & ones(n).tril(),
    ),
    "sliced buffer": ("last", lambda n, *_: TRIANGLE[None, None][:, :, :n, :n] != 0),
    "indexed buffer": ("first last", lambda n, at, _: BAND[at][:, 2 : n + 2]),
    "padding": ("bias last", lambda n, _, pad: ones(n).tril() & pad[:, None, None]),
    "negated padding": (
        "bias last",
        lambda n, _, pad: torch.where(ones(n).triu(1) | pad[:, None, None], -INF, 0.0),
    ),
    "slopes": (
        "bias last",
        lambda n, at, _: (at / 8).expand(n, n)[:1].masked_fill(ones(n).triu(1), -INF),
    ),
    "holes": ("mask last", lambda n, at, _: ones(n).tril() & ((row(n) + at) % 3 > 0)),
    # The lowest float hides nothing in a row that it fills, which these inputs make.
    "lowest float and padding": (
        None,
        lambda n, _, pad: torch.where(ones(n).tril() & pad[:, None, None], 0.0, LOWEST),
    ),
    "lowest float and positions": (
        None,
        lambda n, at, _: torch.where(torch.arange(n) <= at[:, None], 0.0, LOWEST),
    ),
    "outside a window": (None, lambda n, *_: (row(n) - torch.arange(n)).abs() > 2),
}


def inputs_of(n):
    pad = torch.arange(n) % torch.tensor([[3], [n]]) > 0
    return *(torch.randn(2, 3, n, 8) for _ in "qkv"), torch.arange(n).flip(0) - 1, pad


@pytest.mark.parametrize("name", MASKS)
def test_a_mask_becomes_ranges(name, tmp_path):
    wanted, mask = MASKS[name]

    def attend(query, key, value, positions, padding):
        made = mask(query.shape[2], positions, padding)
        return F.scaled_dot_product_attention(query, key, value, made)

    size, path = torch.export.Dim.DYNAMIC(max=LENGTH), tmp_path / "m.pte"
    shapes = (({2: size}, {2: size}, {2: size}, {0: size}, {1: size}),)
    vulkan_backend.export(Function(attend), inputs_of(9), path, dynamic_shapes=shapes)
    assert given(path) == ([wanted] if wanted else [])
    with load(path) as program:
        for inputs in map(inputs_of, (LENGTH, 7)):
            assert_matches(program.run(*inputs), attend(*inputs))


def test_a_static_mask_is_known_by_its_values(tmp_path):
    def attend(x):
        blocks = row(LENGTH) // 4 == torch.arange(LENGTH) // 4
        prefix = (torch.arange(LENGTH) <= row(LENGTH)) | (torch.arange(LENGTH) < 5)
        return [F.scaled_dot_product_attention(x, x, x, mask) for mask in (blocks, prefix)]

    x, path = torch.randn(1, 2, LENGTH, 8), tmp_path / "m.pte"
    vulkan_backend.export(Function(attend), (x,), path)
    assert given(path) == ["first last", "last"]
    with load(path) as program:
        assert_matches(program.run(x), attend(x))


def test_scores_that_are_read_elsewhere_are_kept(tmp_path):
    def attend(x):
        weights = (x @ x.mT).softmax(-1)
        return weights @ x, weights

    x, path = torch.randn(2, 2, 5, 8), tmp_path / "m.pte"
    vulkan_backend.export(Function(attend), (x,), path)
    assert given(path) == []
    with load(path) as program:
        assert_matches(program.run(x), attend(x))


@pytest.mark.parametrize(
    ("family", "implementation", "wanted"),
    [
        ("mistral", "sdpa", ["bias first last"]),
        ("gemma2", "eager", ["mask cap"]),
    ],
)
def test_the_attention_of_transformers(family, implementation, wanted, tmp_path):
    sizes = {"hidden_size": 32, "intermediate_size": 16, "head_dim": 8, "sliding_window": 4}
    heads = {"num_hidden_layers": 1, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.AutoConfig.for_model(family, vocab_size=tiny.VOCABULARY, **sizes, **heads)
    config.initializer_range, config.attn_logit_softcapping = 0.5, 0.7
    model = transformers.AutoModelForCausalLM.from_config(
        config, attn_implementation=implementation
    )
    model, path = Forward(model).eval().requires_grad_(False), tmp_path / "m.pte"
    inputs = torch.randint(99, (2, 11)), (torch.arange(11) >= torch.tensor([[0], [3]])).long()
    shapes = [{1: torch.export.Dim.DYNAMIC(max=16)}] * 2
    report = vulkan_backend.export(model, inputs, path, dynamic_shapes=shapes)
    assert given(path) == wanted
    assert not any("bmm" in name for name in report.delegated)
    with load(path) as program:
        assert_within(program.run(*inputs), model(*inputs))
