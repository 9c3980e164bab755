"""Decoders of every kind of cache. `python -m tests.language.decoders` tries all architectures."""

import copy
import json

import numpy as np
import pytest
import torch

import runtime_shim
from runtime_shim.generation import Generator
from runtime_shim.generation.decoder import Decoder
from serialization import ExportError
from tests.comparing import assert_within
from tests.language import decoders, tiny
from vkpte.causal import export_causal
from vkpte.causal.exporter import Cached

NAMED = "gemma3_text", "phi3", "mistral", "smollm3", "olmo2", "qwen3_moe", "gpt_oss", "qwen3_next"
SIZES = {"vocab_size": tiny.VOCABULARY, "eos_token_id": tiny.END}


@pytest.mark.parametrize(
    "name", ["gemma2", "mixtral", *(pytest.param(name, marks=pytest.mark.slow) for name in NAMED)]
)
def test_a_16_bit_model_is_right_on_the_gpu_and_keeps_its_size(name, tmp_path):
    model = decoders.model_of(name).bfloat16()
    report = export_causal(model, None, tmp_path / "m.pte", max_context=192, forward=False)
    assert not report.cpu_operators
    assert decoders.gap_of(model, report.path) < 1e-4
    assert decoders.growth_of(model, report.path) < 1.1


def test_the_models_own_head_and_scalings_are_kept(tmp_path):
    scalings = {"logits_scaling": 8.0, "embedding_multiplier": 3.0, "attention_multiplier": 0.4}
    model = decoders.model_of("granite", **scalings)
    report = export_causal(model, None, tmp_path / "m.pte", max_context=192, forward=False)
    assert decoders.gap_of(model, report.path) < 1e-4


@pytest.mark.parametrize(
    ("name", "changes", "kept"),
    [
        ("mistral", {}, [0, 30, 169, 0]),
        ("lfm2", {}, [0, 30, 0, 0]),
        ("mamba", {}, [0, 30, 0, 0]),
        (
            "phi3",
            {
                "original_max_position_embeddings": 40,
                "rope_parameters": {
                    "rope_type": "longrope",
                    "short_factor": [1.0] * 8,
                    "long_factor": [1.0 + n for n in range(8)],
                },
            },
            [0, 0, 169, 0],
        ),
        (
            "llama",
            {
                "max_position_embeddings": 64,
                "rope_parameters": {"rope_type": "dynamic", "factor": 4.0},
            },
            [0, 0, 0, 0],
        ),
    ],
    ids=["ring", "convolution", "recurrence", "LongRoPE", "dynamic RoPE"],
)
def test_a_cached_start_is_kept_only_while_it_is_right(name, changes, kept, tmp_path):
    model = decoders.model_of(name, **changes)
    report = export_causal(model, None, tmp_path / "m.pte", max_context=192, forward=False)
    ids = np.random.default_rng(0).integers(2, decoders.VOCABULARY, size=180).tolist()
    texts = ids[:30], ids, [*ids[:169], 1, 1], [*ids[:20], 1]
    with runtime_shim.load(report.path) as program:
        decoder = Decoder(program, "the test")
        for text, wanted in zip(texts, kept, strict=True):
            assert decoder.rewind(text) == wanted
            expected = copy.deepcopy(model)(torch.tensor([text]), use_cache=False).logits[0, -1]
            assert_within([decoder.feed(text[wanted:])], expected, 1e-4)
        # Step by step, past the length at which LongRoPE changes every key.
        for token in ids[21:44]:
            text.append(token)
            logits = decoder.feed([token])
        assert_within([logits], model(torch.tensor([text]), use_cache=False).logits[0, -1], 1e-4)


def test_dynamic_rope_generates_past_the_models_limit_as_transformers_does(tmp_path):
    rope = {"rope_type": "dynamic", "factor": 4.0}
    model = tiny.model(max_position_embeddings=16, rope_parameters=rope, num_hidden_layers=1)
    export_causal(model, tiny.tokenizer(), tmp_path / "m.pte", max_context=64, forward=False)
    with Generator(tmp_path / "m.pte") as generator:
        reply = generator.generate("some words", raw=True, max_tokens=30)
    assert reply.tokens == tiny.greedy(model, tiny.tokenizer().encode("some words"), 30)


def test_a_model_that_counts_from_the_caches_length_gets_no_padding():
    def pads(floor_scale):
        model = decoders.model_of("llama4_text", floor_scale=floor_scale)
        return Cached.of(model, 64).recipe.pads

    assert (pads(40), pads(8192)) == (False, True)


def test_a_model_that_traces_only_for_a_few_tokens_is_fed_one_at_a_time():
    cached = Cached.of(decoders.model_of("inkling2_text"), 64)
    assert (cached.recipe.chunk, cached.forward_lengths) == (1, range(64, 65))
    assert Cached.of(decoders.model_of("lfm2"), 64).recipe.chunk == 64


def test_a_window_takes_a_ring_unless_the_model_looks_past_it():
    def slots(model):
        return [layer.key.shape[2] for layer in Cached.of(model, 256).decode.cache]

    ring = decoders.WINDOW + 127
    assert slots(decoders.model_of("qwen2")) == [256, ring]
    # Llama's masks know no window, though transformers' cache takes one from any configuration.
    assert slots(decoders.model_of("llama", sliding_window=decoders.WINDOW)) == [256, 256]


@pytest.mark.parametrize(
    ("name", "changes", "cause"),
    [
        ("rwkv", {}, "takes no transformers cache"),
        ("bert-generation", {"is_decoder": False}, "logits with a cache differ"),
        ("deepseek_v32", {}, "DynamicCompressedLayer"),
    ],
)
def test_a_model_that_gets_no_cache_is_refused_with_the_cause(name, changes, cause, tmp_path):
    with pytest.raises(ExportError, match=f"cannot be given a cache: .*{cause}"):
        export_causal(decoders.model_of(name, **changes), None, tmp_path / "m.pte")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gemma2", "lfm2", "qwen3_moe"])
def test_two_commands_give_transformers_tokens(name, vkpte, tmp_path):
    model, tokenizer = decoders.model_of(name, **SIZES).bfloat16(), tiny.tokenizer()
    for part in model, tokenizer:
        part.save_pretrained(tmp_path / "hf")
    path = tmp_path / "m.pte"
    assert vkpte("export", tmp_path / "hf", "-o", path, "--json").json["check"]["checked"]
    reply = vkpte("generate", path, "--prompt", "Hi", "--raw", "--max-tokens", 20, "--json").json
    assert reply["tokens"] == tiny.greedy(model.float(), tokenizer.encode("Hi"), 20)


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[] if name == "mistral3" else pytest.mark.slow)
        for name in decoders.MULTIMODAL
    ],
)
def test_a_multimodal_checkpoint_generates_from_its_text_half(name, vkpte, tmp_path):
    model, tokenizer = decoders.model_of(name, **SIZES), tiny.tokenizer()
    tokenizer.chat_template = None
    for part in model, tokenizer:
        part.save_pretrained(tmp_path / "hf")
    (tmp_path / "hf/chat_template.json").write_text(json.dumps({"chat_template": tiny.TEMPLATE}))
    result = vkpte("export", tmp_path / "hf", "-o", path := tmp_path / "m.pte", "--json")
    assert "leaves out the model's vision tower" in result.err
    assert result.json["check"]["checked"]
    reply = vkpte("generate", path, "--prompt", "Hi", "--max-tokens", 12, "--json").json
    ids = tokenizer.encode("<|start|>user\nHi<|end|><|start|>assistant\n")
    assert reply["tokens"] == tiny.greedy(model, ids, 12)


def test_the_command_says_why_a_model_gets_no_cache(vkpte, tmp_path):
    decoders.model_of("openai-gpt").save_pretrained(tmp_path / "hf")
    result = vkpte("export", tmp_path / "hf", "-o", tmp_path / "m.pte")
    assert result.status == 0
    assert "gets no cache" in result.err
    assert "takes no transformers cache" in result.err
    result = vkpte("export", tmp_path / "hf", "-o", tmp_path / "m.pte", "--max-context", 16)
    assert result.status == 1


def test_a_window_that_counts_from_the_caches_end_is_refused():
    model = decoders.model_of("gpt_neo")
    assert Cached.of(model, decoders.WINDOW).context == decoders.WINDOW
    with pytest.raises(ExportError, match="logits with a cache differ"):
        Cached.of(model, 192)
