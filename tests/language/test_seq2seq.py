"""Encoder-decoders of text and pictures, against transformers' own `generate`."""

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

from runtime_shim.generation import EncoderInput, Generator
from runtime_shim.internals import Internals
from serialization import ExportError, InputError
from tests.comparing import assert_within
from tests.language import pairs, tiny
from vkpte.causal import export_causal
from vkpte.seq2seq import export_seq2seq
from vkpte.sources import media
from vkpte.sources.pretrained.fast_tokenizers import as_fast

LONG, SHORT = "A longer text, whose keys must not outlive it.", "Hi there"


def greedy(model, steps, **inputs):
    return model.generate(**inputs, max_new_tokens=steps, do_sample=False)[0, 1:].tolist()


def ids_of(text, tokenizer=None):
    return torch.tensor([(tokenizer or tiny.tokenizer()).encode(text)])


@pytest.fixture(scope="module")
def bart(tmp_path_factory):
    model, path = pairs.text_model("bart"), tmp_path_factory.mktemp("bart") / "m.pte"
    model.generation_config.encoder_no_repeat_ngram_size = 1
    model.generation_config.no_repeat_ngram_size = 2
    assert not export_seq2seq(model, tiny.tokenizer(), path).cpu_operators
    return model, path


def test_each_text_gives_transformers_tokens_and_the_encoder_runs_once(bart, monkeypatch):
    model, path = bart
    with Generator(path) as generator:
        calls, run = [], Internals.run
        monkeypatch.setattr(
            Internals, "run", lambda *a, **how: calls.append(a[1]) or run(*a, **how)
        )
        replies = [generator.generate(text, max_tokens=20) for text in (LONG, SHORT, SHORT, "x")]
    for reply, text in zip(replies, (LONG, SHORT, SHORT, "x"), strict=True):
        assert reply.tokens == greedy(model, 20, input_ids=ids_of(text))
    assert replies[0].tokens != replies[1].tokens
    assert calls.count("encode") == 3
    assert calls.count("decode") == sum(len(reply.tokens) for reply in replies)


def test_two_replies_may_be_read_in_turns(bart):
    with Generator(bart[1]) as generator:
        alone = [generator.generate(text, max_tokens=6).tokens for text in (LONG, SHORT)]
        replies = [generator.stream(text, max_tokens=6) for text in (LONG, SHORT)]
        while not all(reply.completion for reply in replies):
            for reply in replies:
                next(reply, None)
    assert [reply.completion.tokens for reply in replies] == alone


def test_what_an_encoder_cannot_read_is_refused(bart, vkpte, tmp_path):
    with Generator(bart[1]) as generator:
        for prompt, cause in [
            ("x" * 65, "65 tokens.*holds 64"),
            ("", "empty"),
            ([{"role": "user", "content": "Hi"}], "as a string"),
            (EncoderInput(np.zeros((1, 3, 8, 8), np.float32)), "input_ids"),
        ]:
            with pytest.raises(InputError, match=cause):
                generator.generate(prompt)
    for flags, cause in [
        (["--image", "a.png"], "takes --prompt, and not --image"),
        (["--prompt", "Hi", "--audio", "a.wav"], "give one of"),
        (["--prompt", "Hi", "--language", "de"], "--language needs --audio"),
        (["--prompt", "Hi", "--system", "Be brief"], "chat template"),
    ]:
        result = vkpte("generate", bart[1], *flags)
        assert (result.status, cause in result.err) == (1, True), result.err
    with pytest.raises(ExportError, match="use export_seq2seq"):
        export_causal(bart[0], None, tmp_path / "m.pte")


def test_a_16_bit_t5_in_two_commands_keeps_its_plain_forward(vkpte, tmp_path):
    model, path = pairs.text_model("t5").bfloat16(), tmp_path / "m.pte"
    for part in model, tiny.tokenizer():
        part.save_pretrained(tmp_path / "hf")
    report = vkpte("export", tmp_path / "hf", "-o", path, "--max-context", 160, "--json").json
    assert report["check"]["checked"]
    assert not report["cpu_operators"]
    model.float()
    # Past the last of T5's buckets of distance. transformers' cache fails on its deeper decoder.
    reply = vkpte("generate", path, "--prompt", LONG, "--max-tokens", 140, "--json").json
    assert reply["tokens"] == greedy(model, 140, input_ids=ids_of(LONG), use_cache=False)
    ids, written = torch.arange(128)[None], torch.arange(16)[None]
    with Generator(path) as generator:
        logits = generator.program.run(ids, torch.ones_like(ids), written)[0]
    assert_within([logits], model(ids, decoder_input_ids=written).logits, 1e-4)
    weights = vkpte("inspect", path, "--json").json["weights"]["items"]
    assert {w["bytes"] for w in weights if any(".wi." in n for n in w["names"])} == {2 * 32 * 48}


@pytest.mark.filterwarnings("ignore:Recommended")
def test_marian_and_its_sentencepiece_tokenizer(tmp_path):
    tokenizer = pairs.marian_tokenizer(tmp_path)
    fast = as_fast(tokenizer)
    for text in media.passage(3, 40), ">>de<< The  lamp.", "Ünknown ☃☃ signs", " ":
        assert fast.encode(text) == tokenizer.encode(text)
    special = {"eos_token_id": 0, "pad_token_id": tokenizer.pad_token_id, "bos_token_id": 0}
    special["decoder_start_token_id"] = tokenizer.pad_token_id
    model = pairs.text_model("marian", vocab_size=len(tokenizer), **special)
    export_seq2seq(model, tokenizer, tmp_path / "m.pte")
    with Generator(tmp_path / "m.pte") as generator:
        reply = generator.generate(">>de<< The ferry leaves.", max_tokens=12)
    tokens = greedy(model, 12, input_ids=ids_of(">>de<< The ferry leaves.", tokenizer))
    assert reply.tokens == tokens
    assert reply.text.split() == tokenizer.decode(tokens, skip_special_tokens=True).split()


def test_a_picture_gives_transformers_tokens(vkpte, tmp_path):
    (model, processor), path = pairs.trocr(), tmp_path / "m.pte"
    assert not export_seq2seq(model, processor, path).cpu_operators
    picture = Image.fromarray(media.image(1, 50, 170))
    picture.save(tmp_path / "line.png")
    reply = vkpte("generate", path, "--image", tmp_path / "line.png", "--max-tokens", 12, "--json")
    assert reply.json["tokens"] == greedy(model, 12, **processor(picture, return_tensors="pt"))
    assert "takes --image" in vkpte("generate", path, "--prompt", "Hi").err


@pytest.mark.slow
def test_flan_t5(vkpte, tmp_path):
    name, text = "google/flan-t5-small", "Translate to German: The house is wonderful and old."
    assert vkpte("export", name, "-o", tmp_path / "m.pte", "--json").json["check"]["checked"]
    reply = vkpte("generate", tmp_path / "m.pte", "--prompt", text, "--json").json
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(name)
    assert reply["tokens"] == greedy(model, 256, input_ids=ids_of(text, tokenizer))
    assert reply["text"] == tokenizer.decode(reply["tokens"], skip_special_tokens=True)
