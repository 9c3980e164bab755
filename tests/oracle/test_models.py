"""Pretrained models with target="stock", on ExecuTorch's C++ runtime and on ours."""

import pytest
import torch
import transformers
from torch.utils._pytree import tree_leaves

import runtime_shim
from runtime_shim.generation import Generator
from serialization.vk.operator_names import WITH_KV_CACHE
from tests.models.apart import TOLERANCE, assert_sound, padded_tokens
from vkpte.causal import export_causal
from vkpte.debugging.stored_weights import dequantised
from vkpte.sources import Source, load_source
from vkpte.sources.pretrained import Checkpoint
from vulkan_backend import export

pytestmark = pytest.mark.slow

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
FILES = pytest.mark.parametrize("data", [None, "m.ptd"], ids=["pte", "ptd"])
MODES = {"exact": {}, "fast": {"fast_math": True}, "half": {"precision": "fp16"}}


def assert_close(oracle, report, calls, expected, method="forward", tolerance=TOLERANCE):
    """All is delegated, and each output is within `tolerance` of its largest value."""
    assert report.stock.runs, str(report)
    assert (report.partitions, report.cpu_operators) == (len(report.methods), ()), str(report)
    results = {"C++": oracle.run(report.path, calls, next(iter(report.data_files), None), method)}
    with runtime_shim.load(report.path) as program:
        results["shim"] = [program.run(*inputs, method=method) for inputs in calls]
    for runtime, outputs in results.items():
        error = assert_sound(tree_leaves(outputs), expected, tolerance)
        print(f"{runtime} {method}: largest error {error:.1e}")


def check(oracle, folder, source, later=(), data=None, tolerance=TOLERANCE, **options):
    options |= {"dynamic_shapes": source.dynamic_shapes, "weights": data and folder / data}
    report = export(source.model, source.inputs, folder / "m.pte", target="stock", **options)
    calls = [source.inputs, *later]
    with torch.no_grad():
        expected = [source.model(**call) for call in calls]
    flat = [list(call.values()) for call in calls]
    assert_close(oracle, report, flat, expected, tolerance=tolerance)


@FILES
@pytest.mark.parametrize("name", ["microsoft/resnet-50", "google/vit-base-patch16-224"])
def test_vision(name, data, oracle, tmp_path):
    check(oracle, tmp_path, load_source(name), data=data)


@FILES
def test_convnext_tiny_with_random_weights(data, oracle, tmp_path):
    # With the usual layer scale of 1e-6, a wrong block would go unseen.
    config = transformers.ConvNextConfig(layer_scale_init_value=1.0, num_labels=1000)
    model = transformers.ConvNextForImageClassification(config).eval()
    inputs = {"pixel_values": torch.randn(1, 3, 224, 224)}
    check(oracle, tmp_path, Source(model, inputs), data=data)


@FILES
def test_minilm_with_padding_and_dynamic_shapes(data, oracle, tmp_path):
    source = load_source(MINILM, inputs=padded_tokens(2, 24), max_batch=4, max_length=64)
    later = [padded_tokens(*shape) for shape in ((1, 7), (4, 64), (3, 1), (2, 24))]
    check(oracle, tmp_path, source, later, data)


@pytest.mark.parametrize("mode", ["fast", "half"])
@pytest.mark.parametrize("name", ["microsoft/resnet-50", MINILM])
def test_inexact_modes(name, mode, oracle, tmp_path):
    tolerance = {"fast": 1e-2, "half": 5e-2}[mode]
    check(oracle, tmp_path, load_source(name), tolerance=tolerance, **MODES[mode])


@FILES
def test_int4_smollm2(data, oracle, tmp_path):
    checkpoint = Checkpoint(SMOLLM2)
    model, tokenizer = checkpoint.causal_model(), checkpoint.generation_tokenizer()
    ids = torch.tensor([tokenizer.encode("The history of the Roman Empire begins with a myth")])
    with torch.no_grad():
        logits = dequantised(model, "int4", target="stock")(ids).logits
    options = {"max_context": 64, "quantize": "int4", "weights": data and tmp_path / data}
    report = export_causal(model, tokenizer, tmp_path / "m.pte", target="stock", **options)
    assert_close(oracle, report, [(ids, torch.ones_like(ids))], logits)
    steps = [(0, 5), (5, 6), (6, 7), (7, ids.shape[1])]
    calls = [(ids[:, start:end], torch.arange(start, end)) for start, end in steps]
    assert_close(oracle, report, calls, [logits[:, end - 1] for _, end in steps], "decode")


@pytest.mark.parametrize(
    ("name", "quantize"), [(SMOLLM2, "int4"), ("distilbert/distilgpt2", None)], ids=["smol", "gpt2"]
)
def test_cpp_and_its_llm_runner_give_the_shims_greedy_tokens(name, quantize, oracle, tmp_path):
    checkpoint = Checkpoint(name)
    model, tokenizer = checkpoint.causal_model(), checkpoint.generation_tokenizer()
    options = {"quantize": quantize, "target": "stock", "llm_runner": True}
    report = export_causal(model, tokenizer, tmp_path / "m.pte", **options)
    assert report.stock.runs and not report.cpu_operators, str(report)
    assert report.delegated[WITH_KV_CACHE] == model.config.num_hidden_layers
    prompt = "The history of the Roman Empire begins with a myth"
    with Generator(report.path) as generator:
        reply = generator.generate(prompt, raw=True, temperature=0, max_tokens=32)
    assert len(reply.tokens) == 32

    given = len(tokenizer.encode(prompt))
    ids = torch.tensor([tokenizer.encode(prompt) + reply.tokens[:-1]])
    steps = torch.arange(ids.shape[1]).split([given, *[1] * 31])
    results = oracle.run(report.path, [(ids[:, step], step) for step in steps])
    assert [logits.argmax() for (logits,) in results] == reply.tokens
    tokenizer.save_pretrained(tmp_path)
    pieces = oracle.generate(report.path, tmp_path / "tokenizer.json", prompt, 32)
    assert pieces == [tokenizer.decode([token]) for token in reply.tokens]
    print(f"{report}\n{reply.text!r}")


def test_distilgpt2_has_no_cpu_call_in_either_method(oracle, tmp_path):
    model = Checkpoint("distilbert/distilgpt2").causal_model()
    report = export_causal(model, None, tmp_path / "m.pte", target="stock")
    ids = torch.arange(500, 509)[None]
    with torch.no_grad():
        logits = model(ids).logits
    assert_close(oracle, report, [(ids, torch.ones_like(ids))], logits)
    assert_close(oracle, report, [(ids, torch.arange(9))], logits[:, -1], "decode")
