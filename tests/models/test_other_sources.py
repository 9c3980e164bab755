"""Adapters, static embedding models, BART's classifiers, and checkpoints that are quantised."""

import json

import numpy as np
import peft
import pytest
import safetensors.torch
import torch
import transformers

from runtime_shim.generation import Generator
from serialization import ExportError, FileError
from tests.language import tiny
from tests.models.checkpoints import bert, configure, save, tokenizer
from tests.tasks.checkpoints import TEXTS
from tests.tasks.judging import embedding_gap, label_gap
from vkpte import pipeline
from vkpte.causal import export_causal
from vkpte.sources import load_source
from vkpte.sources.pretrained import Checkpoint
from vkpte.sources.pretrained.adapter import merged

IDS = torch.tensor([[5, 9, 30, 7]])


def tuned(model, **options):
    adapted = peft.get_peft_model(model, peft.LoraConfig(r=4, **options)).eval()
    for weight in (weight for weight in adapted.parameters() if weight.requires_grad):
        weight.data += 0.1 * torch.randn_like(weight)
    return adapted.requires_grad_(False)


@pytest.mark.parametrize("layers", ["all-linear", ["embed_tokens", "q_proj"], ["lm_head"]])
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_an_adapter_is_merged_in_float32(layers, tmp_path):
    base = save(tmp_path / "base", tiny.model(dtype=torch.bfloat16), tiny.tokenizer())
    wide = transformers.AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
    adapted = tuned(wide, target_modules=layers, task_type="CAUSAL_LM")
    expected = adapted(IDS).logits
    checkpoint = Checkpoint(str(save(tmp_path / "adapter", adapted)))
    model = checkpoint.causal_model()
    assert (
        model.model.layers[0].mlp.up_proj.weight.dtype != torch.bfloat16 or layers != "all-linear"
    )
    torch.testing.assert_close(model.float()(IDS).logits, expected, rtol=0, atol=1e-4)
    assert checkpoint.generation_tokenizer().chat_template == tiny.TEMPLATE
    torch.testing.assert_close(merged(adapted)(IDS).logits, expected, rtol=0, atol=1e-4)
    assert torch.equal(adapted(IDS).logits, expected)


@pytest.mark.slow
@pytest.mark.parametrize("from_folder", [True, False])
def test_an_adapted_model_generates(from_folder, vkpte, tmp_path):
    base, path = save(tmp_path / "base", tiny.model(), tiny.tokenizer()), tmp_path / "m.pte"
    model = transformers.AutoModelForCausalLM.from_pretrained(base)
    adapted = tuned(model, target_modules="all-linear", task_type="CAUSAL_LM", use_dora=True)
    if from_folder:
        assert vkpte("export", save(tmp_path / "a", adapted), "-o", path, "--json").json
    else:
        export_causal(adapted, tiny.tokenizer(), path, max_context=32)
    with Generator(path) as generator:
        tokens = generator.generate("hello", raw=True, max_tokens=8).tokens
    assert tokens == tiny.greedy(model, tiny.tokenizer().encode("hello"), 8)
    assert tokens != tiny.greedy(tiny.model(), tiny.tokenizer().encode("hello"), 8)


def test_an_adapter_brings_its_own_head(tmp_path):
    base = save(tmp_path / "base", bert("Model"), tokenizer())
    model = transformers.AutoModelForSequenceClassification.from_pretrained(base, num_labels=5)
    adapted = tuned(model, target_modules=["query"], task_type="SEQ_CLS")
    source = load_source(save(tmp_path / "adapter", adapted), task=True)
    assert json.loads(source.objects["task.json"])["name"] == "text-classification"
    torch.testing.assert_close(source.model(IDS).logits, adapted(IDS).logits, rtol=0, atol=1e-4)


def test_adapters_that_cannot_be_merged(tmp_path):
    base = save(tmp_path / "base", tiny.model())
    model = transformers.AutoModelForCausalLM.from_pretrained(base)
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    with pytest.raises(ExportError, match="PROMPT_TUNING adapter adds tokens"):
        merged(peft.get_peft_model(model, config))
    folder = save(tmp_path / "adapter", tuned(model, target_modules=["q_proj"]))
    save(base, tiny.model(num_hidden_layers=1))
    with pytest.raises(FileError, match=r"does not fit .*base, as at .*layers\.1"):
        load_source(folder)
    base.rename(tmp_path / "gone")
    with pytest.raises(FileError, match="is an adapter, and needs its base model"):
        load_source(folder)


@pytest.mark.parametrize("as_model2vec", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_static_embedding_model(as_model2vec, vkpte, tmp_path):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.modules import Normalize, StaticEmbedding

    table = StaticEmbedding(tokenizer().backend_tokenizer, embedding_dim=8)
    SentenceTransformer(modules=[table, Normalize()], prompts={"query": "q. "}).save(
        folder := str(tmp_path / "hf"), create_model_card=False
    )
    if as_model2vec:
        rows = table.num_embeddings
        weights = {"embeddings": torch.randn(9, 8), "mapping": torch.arange(rows) % 9}
        weights["weights"] = torch.rand(rows)
        safetensors.torch.save_file(weights, tmp_path / "hf/model.safetensors")
        (tmp_path / "hf/config.json").write_text('{"model_type": "model2vec"}')
    report = vkpte("export", folder, "-o", tmp_path / "m.pte", "--json").json
    assert report["check"]["checked"] and not report["cpu_operators"]
    theirs, texts = SentenceTransformer(folder), [*filter(None, TEXTS), "long " * 700]
    with pipeline(tmp_path / "m.pte") as ours:
        assert embedding_gap(ours(texts), theirs.encode(texts)) < 1e-5
        expected = theirs.encode(texts[:1], prompt_name="query")
        assert embedding_gap(ours(texts[:1], prompt_name="query"), expected) < 1e-5


@pytest.mark.slow
def test_barts_classifier(vkpte, tmp_path):
    words = tokenizer()
    words.model_input_names, words.model_max_length = ["input_ids", "attention_mask"], 40
    sizes = {"d_model": 32, "encoder_layers": 1, "decoder_layers": 1, "max_position_embeddings": 40}
    sizes |= {"encoder_ffn_dim": 32, "decoder_ffn_dim": 32, "vocab_size": len(words)}
    ids = {"pad_token_id": 0, "bos_token_id": 2, "eos_token_id": 3, "decoder_start_token_id": 3}
    config = transformers.BartConfig(**sizes, **ids, num_labels=3, init_std=0.3)
    folder = save(tmp_path / "hf", transformers.BartForSequenceClassification(config), words)
    report = vkpte("export", folder, "-o", tmp_path / "m.pte", "--json").json
    assert report["check"]["checked"] and not report["cpu_operators"]
    # The pair has one end-of-text token more than the texts in its batch.
    items = [*TEXTS, {"text": "is it?", "text_pair": "it is."}]
    theirs = transformers.pipeline("text-classification", str(folder), top_k=None)
    with pipeline(tmp_path / "m.pte") as ours:
        assert label_gap(ours(items), [theirs([item])[0] for item in items]) < 1e-5
        with pytest.raises(Exception, match="index"):
            ours.program.run(np.full((1, 4), 9), np.ones((1, 4), np.int64))


@pytest.mark.parametrize(
    "settings",
    [
        {"quant_method": "bitsandbytes", "load_in_4bit": True},
        {"quant_method": "gptq", "bits": 4},
        {"quant_method": "awq", "bits": 4},
        {"quant_method": "compressed-tensors"},
    ],
)
def test_a_quantised_checkpoint_that_does_not_load_has_advice(settings, vkpte, tmp_path):
    folder = configure(save(tmp_path / "hf", tiny.model()), quantization_config=settings)
    error = vkpte("export", folder, "-o", tmp_path / "m.pte").err
    assert f"quantised with {settings['quant_method']}" in error
    assert "export the original model instead" in error


@pytest.mark.slow
def test_a_checkpoint_that_torchao_quantised_exports(vkpte, tmp_path):
    from torchao.quantization import Int8WeightOnlyConfig

    base, path = save(tmp_path / "base", tiny.model()), tmp_path / "m.pte"
    settings = transformers.TorchAoConfig(Int8WeightOnlyConfig(version=2))
    model = transformers.AutoModelForCausalLM.from_pretrained(base, quantization_config=settings)
    result = vkpte("export", save(tmp_path / "hf", model, tiny.tokenizer()), "-o", path, "--json")
    assert result.json["check"]["checked"]
    with Generator(path) as generator:
        tokens = generator.generate("hello", raw=True, max_tokens=8).tokens
    assert tokens == tiny.greedy(model, tiny.tokenizer().encode("hello"), 8)
