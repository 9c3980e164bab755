"""Stock-made files with fused and quantised operators, each against its own eager model."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from executorch.backends.vulkan.patterns import HfRotaryEmbeddingPattern, RotaryEmbeddingPattern
from executorch.backends.vulkan.quantizer import vulkan_quantizer
from executorch.backends.xnnpack.quantizer import xnnpack_quantizer
from executorch.extension.llm.custom_ops import custom_ops  # noqa: F401 - registers llama.*
from torch import nn
from torchao.quantization import (
    Int8DynamicActivationIntxWeightConfig,
    IntxWeightOnlyConfig,
    PerGroup,
    quantize_,
)
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

import runtime_shim
from serialization import UnsupportedError
from tests.comparing import assert_matches
from tests.harness import Function
from tests.models.apart import assert_sound
from tests.stock.exporting import stock_export
from vkpte.sources import load_source


def run_stock(model, inputs, folder, expected_call, options=None):
    """Our outputs and eager's. Stock rewrites weights in place, so eager goes first."""
    with torch.no_grad():
        expected = model(*inputs)
    path, calls = stock_export(model, inputs, folder, options)
    assert any(expected_call in call for call in calls), calls
    with runtime_shim.load(path) as program:
        return program.run(*inputs), expected


def pt2e(model, inputs, quantizer):
    prepared = prepare_pt2e(torch.export.export(model.eval(), inputs).module(), quantizer)
    prepared(*inputs)
    return convert_pt2e(prepared)


def int4(model, config=IntxWeightOnlyConfig, **options):
    quantize_(
        model,
        config(weight_dtype=torch.int4, **options),
        lambda m, _: hasattr(m, "weight") and m.weight.dim() == 2,
    )
    return model


@pytest.mark.parametrize("rows", [1, 7])
def test_q4gsw(rows, tmp_path):
    model = int4(nn.Sequential(nn.Linear(64, 24)), granularity=PerGroup(32))
    assert_matches(*run_stock(model, (torch.randn(rows, 64),), tmp_path, "linear_q4gsw"))


def test_q4gsw_embedding(tmp_path):
    model = int4(nn.Sequential(nn.Embedding(50, 64)), granularity=PerGroup(32))
    assert_matches(*run_stock(model, (torch.tensor([[49, 0, 7]]),), tmp_path, "embedding_q4gsw"))


def test_dq8ca(tmp_path):
    config = Int8DynamicActivationIntxWeightConfig
    model = int4(nn.Sequential(nn.Linear(64, 24)), config, weight_granularity=PerGroup(32))
    assert_matches(*run_stock(model, (torch.randn(1, 5, 64),), tmp_path, "linear_dq8ca_q4gsw"))


@pytest.mark.parametrize(("bits", "call"), [(8, "_weight_int8pack_mm"), (4, "linear_qcs4w")])
def test_per_channel(bits, call, tmp_path):
    inputs = (torch.randn(5, 32),)
    config = vulkan_quantizer.get_symmetric_quantization_config(is_dynamic=False, weight_bits=bits)
    quantizer = vulkan_quantizer.VulkanQuantizer().set_global(config)
    model = pt2e(nn.Sequential(nn.Linear(32, 24, bias=False)), inputs, quantizer)
    assert_matches(*run_stock(model, inputs, tmp_path, call))


class Residual(nn.Conv2d):
    def forward(self, x):
        return F.relu(super().forward(x) + x)


IMAGE = (1, 8, 7, 6)
INT8_LAYERS = {
    "q8ta_linear.": (lambda: nn.Linear(32, 12), (5, 32)),
    "q8ta_linear_gemv": (lambda: nn.Linear(32, 10), (1, 32)),
    "q8ta_conv2d.": (lambda: nn.Sequential(nn.Conv2d(3, 6, 3, 2, 1), nn.ReLU()), (1, 3, 9, 8)),
    "q8ta_conv2d_pw": (lambda: nn.Conv2d(8, 12, 1), IMAGE),
    "q8ta_conv2d_dw": (lambda: nn.Conv2d(8, 8, 3, groups=8), IMAGE),
    "q8ta_conv2d_transposed": (lambda: nn.ConvTranspose2d(8, 4, 3, 2, 1, 1), IMAGE),
    "q8ta_add": (lambda: Residual(8, 8, 3, padding=1), IMAGE),
}


@pytest.mark.parametrize("call", INT8_LAYERS)
def test_int8_activations(call, tmp_path):
    build, shape = INT8_LAYERS[call]
    inputs = (torch.randn(shape),)
    config = xnnpack_quantizer.get_symmetric_quantization_config(is_per_channel=True)
    model = pt2e(build(), inputs, xnnpack_quantizer.XNNPACKQuantizer().set_global(config))
    (got,), want = run_stock(model, inputs, tmp_path, call)
    # A sum that lands on the edge between two codes may go either way.
    code = (want.max() - want.min()).item() / 200
    assert np.abs(got - want.numpy()).max() <= code
    assert np.mean(np.abs(got - want.numpy()) > 1e-5) < 0.02


@pytest.mark.parametrize("halves", [False, True])
def test_rotary(halves, tmp_path):
    pattern, width = (HfRotaryEmbeddingPattern, 8) if halves else (RotaryEmbeddingPattern, 4)
    inputs = torch.randn(1, 5, 4, 8), torch.randn(1, 5, 2, 8), *torch.randn(2, 5, width).clone()
    inputs = tuple(x.clone() for x in inputs)
    assert_matches(*run_stock(pattern(), inputs, tmp_path, "apply_rotary_emb"))


class CachedAttention(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("k", torch.zeros(1, 16, 2, 8))
        self.register_buffer("v", torch.zeros(1, 16, 2, 8))

    def forward(self, q, k, v, position):
        start = position[0].item()
        torch._check(start >= 0)
        torch._check(start < 16)
        torch.ops.llama.update_cache(k, self.k, start)
        torch.ops.llama.update_cache(v, self.v, start)
        return torch.ops.llama.custom_sdpa(q, self.k, self.v, start, None, 0.0, True)


def test_kv_cache_across_steps_and_reset(tmp_path):
    steps = [
        (
            torch.randn(1, 3, 4, 8),
            torch.randn(1, 3, 2, 8),
            torch.randn(1, 3, 2, 8),
            torch.tensor([at]),
        )
        for at in (0, 3, 6)
    ]
    path, calls = stock_export(CachedAttention(), steps[0], tmp_path)
    assert "sdpa_with_kv_cache.default" in calls
    with runtime_shim.load(path) as program:
        for chosen in (steps, steps[1:]):
            eager = CachedAttention()
            for step in chosen:
                assert_matches(program.run(*step), eager(*step))
            program.reset()


def small_network():
    layers = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Flatten(), nn.Linear(128, 5)
    return nn.Sequential(*layers).eval(), (torch.randn(1, 3, 6, 6),)


def test_force_fp16(tmp_path):
    outputs, expected = run_stock(*small_network(), tmp_path, "conv", {"force_fp16": True})
    assert_matches(outputs, expected, tolerance=5e-3)


def test_external_shards(tmp_path):
    options = {"external_constants_max_data_bytes": 2600}
    assert_matches(*run_stock(*small_network(), tmp_path, "conv", options))
    assert len(list(tmp_path.glob("*.ptd"))) > 1


def test_grid_priors(tmp_path):
    model = Function(lambda x: torch.ops.et_vk.grid_priors(x, 8, 0.5))
    assert_matches(*run_stock(model, (torch.randn(1, 2, 3, 5),), tmp_path, "grid_priors"))


def test_a_training_operator_is_refused_by_name(tmp_path):
    model = Function(torch.ops.et_vk.linear_dW)
    path, _ = stock_export(model, (torch.randn(4, 8), torch.randn(4, 8)), tmp_path)
    with pytest.raises(UnsupportedError, match=r"et_vk\.linear_dW"):
        runtime_shim.load(path)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        "sentence-transformers/all-MiniLM-L6-v2",
        "google/vit-base-patch16-224",
        "distilbert/distilgpt2",
        "HuggingFaceTB/SmolLM2-135M-Instruct",
    ],
)
def test_pretrained(name, tmp_path):
    source = load_source(name)
    if "SmolLM2" in name:
        int4(source.model, granularity=PerGroup(32))
    with torch.no_grad():
        expected = source.model(**source.inputs)
    path, calls = stock_export(source.model, source.inputs, tmp_path)
    assert ("et_vk.linear_q4gsw.default" in calls) == ("SmolLM2" in name)
    with runtime_shim.load(path) as program:
        error = assert_sound(program.run(*source.inputs.values()), expected)
    print(f"{name}: error {error:.1e} of the largest output")
