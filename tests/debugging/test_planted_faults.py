"""A fault in one layer is named first, through fusion and decomposition.

Each family runs small with random weights, and at full size with `-m slow`.
"""

from dataclasses import dataclass

import pytest
import torch
import transformers

from tests.debugging.faults import (
    assert_clean,
    assert_overflow_is_named,
    changed,
    first,
    nudged,
    wrong_kernel,
)
from tests.language import tiny
from vkpte.bench.models import build
from vkpte.debugging import compare
from vulkan_backend import export
from vulkan_backend.frontend.decompose import decompose


def small_resnet():
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[16, 32], depths=[1, 2])
    model = transformers.ResNetForImageClassification(config)
    return model, {"pixel_values": torch.randn(1, 3, 32, 32)}


def small_bert():
    sizes = {"hidden_size": 32, "num_attention_heads": 2, "intermediate_size": 64}
    config = transformers.BertConfig(
        vocab_size=99, num_hidden_layers=2, initializer_range=0.2, **sizes
    )
    inputs = {"input_ids": torch.randint(99, (1, 8)), "attention_mask": torch.arange(8)[None] < 6}
    return transformers.BertModel(config), inputs


def small_llama():
    ids = torch.randint(256, (1, 8))
    return tiny.model(use_cache=False), {"input_ids": ids, "attention_mask": torch.ones_like(ids)}


@dataclass
class Family:
    small: object
    block: str
    """With {} for the number of a block."""
    numbers: tuple[int, int]
    """Of the small model's block, and the full one's."""
    weights: list[str]
    kernels: list[tuple[str, str]]
    overflow: tuple[str, ...]


FAMILIES = {
    "resnet-50": Family(
        small_resnet,
        "resnet.encoder.stages.1.layers.{}",
        (1, 2),
        # A norm is folded into its convolution, which the runtime fuses with the add and the ReLU.
        ["~.layer.2.convolution", "~.layer.1.normalization", "classifier.1"],
        [("~.layer.2.convolution", "convolution"), ("resnet.embedder.pooler", "max_pool")],
        ("~.layer.1.convolution", "~.layer.1.normalization"),
    ),
    "minilm": Family(
        small_bert,
        "encoder.layer.{}",
        (1, 3),
        # The lookup of the positions is folded into a constant.
        ["~.attention.self.key", "~.output.LayerNorm", "embeddings.position_embeddings"],
        [("~.intermediate.dense", "linear"), ("~.attention.self", "attention")],
        ("~.intermediate.dense",),
    ),
    "smollm2": Family(
        small_llama,
        "model.layers.{}",
        (1, 17),
        # The norm and the rotary embedding are each many operations fused into one call.
        ["~.self_attn.o_proj", "~.post_attention_layernorm", "~.mlp.gate_proj"],
        [("~.mlp.down_proj", "linear"), ("~.self_attn", "rotary")],
        ("~.mlp.up_proj",),
    ),
}


class Case:
    def __init__(self, name, full, folder):
        torch.manual_seed(0)
        self.family, self.folder = FAMILIES[name], folder
        self.model, self.inputs = build(name) if full else self.family.small()
        self.model.eval().requires_grad_(False)
        self.block = self.family.block.format(self.family.numbers[full])
        self.path, self.full = folder / "clean.pte", full
        # Tracing is most of a comparison's time. The program shares the model's weights.
        self.traced = decompose(torch.export.export(self.model, (), self.inputs))
        export(self.traced, self.inputs, self.path)

    def module(self, name):
        return name.replace("~", self.block)


@pytest.fixture(
    scope="module",
    params=[
        pytest.param((name, full), id=f"{name}{'' if full else '-small'}", marks=marks)
        for full, marks in ((False, ()), (True, pytest.mark.slow))
        for name in FAMILIES
    ],
)
def case(request, tmp_path_factory):
    made = Case(*request.param, tmp_path_factory.mktemp("faults"))
    yield made
    for path in made.folder.iterdir():
        path.unlink()


def test_the_clean_model_reports_none(case):
    result = assert_clean(case.traced, case.path, case.inputs)
    layers = (torch.nn.Linear, torch.nn.Conv2d, torch.nn.LayerNorm)
    wanted = {name for name, part in case.model.named_modules() if isinstance(part, layers)}
    assert wanted <= {row.module for row in result.operators if row.own and row.accumulated}


@pytest.mark.slow
def test_the_clean_model_reports_none_in_half_precision(case):
    export(case.traced, case.inputs, case.folder / "half.pte", precision="fp16")
    assert_clean(case.traced, case.folder / "half.pte", case.inputs)


def test_a_changed_weight(case):
    for name in map(case.module, case.family.weights):
        with changed(case.model.get_submodule(name).weight, nudged):
            if case.full:
                export(case.traced, case.inputs, case.folder / "changed.pte")
            else:  # The same difference, without the time of an export.
                result = compare(case.traced, case.path, case.inputs)
        if case.full:
            result = compare(case.traced, case.folder / "changed.pte", case.inputs)
        assert [row.module for row in result.operators if row.diverges] == [name]


def test_a_wrong_kernel(case):
    for name, operator in case.family.kernels:
        with wrong_kernel(case.path, case.module(name), operator):
            row = compare(case.traced, case.path, case.inputs).first_divergence
        assert (row.module, operator in row.operator) == (case.module(name), True)


@pytest.mark.slow
def test_a_kernel_that_is_wrong_only_when_fused(case):
    name, operator = case.family.kernels[0]
    with wrong_kernel(case.path, case.module(name), operator, only_fused=True):
        assert first(case.traced, case.path, case.inputs) == case.module(name)


def test_an_overflow_in_half_precision(case):
    names = map(case.module, case.family.overflow)
    assert_overflow_is_named(case.model, case.traced, case.inputs, case.folder / "over.pte", *names)
