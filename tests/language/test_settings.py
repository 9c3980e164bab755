"""Every field of a generation config, against transformers' own `generate`."""

import json

import numpy as np
import pytest
import torch
import transformers

from runtime_shim.generation import Generator
from runtime_shim.generation.sampling import Sampler
from serialization import FileError, InputError
from serialization.extras.generation import CHAT_TEMPLATE, SETTINGS, Settings
from tests.language import tiny
from vkpte.causal import export_causal
from vkpte.causal.objects import generation_objects, read_settings
from vkpte.sources.pretrained import Checkpoint

STEPS = 12
PROMPT = [5, 9, 5, 9, 7]
TOKENIZER = tiny.tokenizer()
# Its greedy reply to PROMPT repeats itself, which gives the penalties something to do.
MODEL = tiny.model(num_hidden_layers=1)
PLAIN = tiny.greedy(MODEL, PROMPT, STEPS)


@pytest.fixture
def configure(monkeypatch):
    def configure(**fields):
        config = transformers.GenerationConfig()
        vars(config).update({"eos_token_id": tiny.END, "pad_token_id": 0} | fields)
        monkeypatch.setattr(MODEL, "generation_config", config)
        settings, notes = read_settings(MODEL, TOKENIZER, 64)
        return Settings.from_bytes(settings.to_bytes(), "test"), notes

    return configure


PENALTIES = [
    {"repetition_penalty": 1.3},
    {"encoder_repetition_penalty": 1.5},
    {"no_repeat_ngram_size": 1},
    {"no_repeat_ngram_size": 3, "sequence_bias": [[[5], 9.0], [[9], 9.0]]},
    {"encoder_no_repeat_ngram_size": 2, "sequence_bias": [[[5], 30.0]]},
    {"sequence_bias": {(3,): 1.5, (7, 4): -2.0, (9, 7, 4): 0.5, (1,) * 40: 9.0}},
    {"bad_words_ids": [PLAIN[:2], [tiny.END], [3], [9, 7, 4]]},
    {"suppress_tokens": [*PLAIN[:3], 999]},
    {"begin_suppress_tokens": PLAIN[:2]},
    {"min_length": 8},
    {"min_length": 9, "min_new_tokens": 2},
    {"forced_eos_token_id": [tiny.END]},
    {"forced_bos_token_id": 0, "begin_suppress_tokens": [3]},
    {"exponential_decay_length_penalty": (2, 1.2), "min_new_tokens": 5},
    {"remove_invalid_values": True, "bad_words_ids": [[3]]},
    {"repetition_penalty": 1.7, "sequence_bias": [[[5], 3.0]], "renormalize_logits": True},
]
TRUNCATIONS = [
    {},
    {"top_k": 0, "temperature": 0.6},
    {"top_k": 7},
    {"top_k": 0, "top_p": 0.8},
    {"top_p": 0.0},
    {"top_p": 0.7, "temperature": 1.4},
    {"min_p": 0.2},
    {"top_h": 0.4, "top_k": 9},
    {"typical_p": 0.5},
    {"epsilon_cutoff": 0.02},
    {"epsilon_cutoff": 0.99},
    {"eta_cutoff": 0.3},
    {"top_h": 0.9, "top_p": 0.9, "min_p": 0.05, "typical_p": 0.9, "repetition_penalty": 1.2},
]


@pytest.mark.parametrize(
    "fields",
    [
        *PENALTIES,
        *({"do_sample": True, "top_k": 0} | fields for fields in PENALTIES),
        *({"do_sample": True} | fields for fields in TRUNCATIONS),
    ],
    ids="+".join,
)
def test_each_step_has_transformers_distribution(configure, fields):
    settings, notes = configure(**fields)
    assert notes == []
    for prompt in PROMPT, PROMPT[:1]:
        ids = torch.tensor([prompt])
        wanted = dict.fromkeys(["return_dict_in_generate", "output_scores", "output_logits"], True)
        made = MODEL.generate(ids, attention_mask=ids >= 0, max_new_tokens=STEPS, **wanted)
        tokens, sampler = (
            made.sequences[0].tolist(),
            Sampler(settings, None, None, 0, prompt, STEPS),
        )
        for at, (logits, scores) in enumerate(
            zip(made.logits, made.scores, strict=True), len(prompt)
        ):
            ours = np.zeros(tiny.VOCABULARY)
            np.put(ours, *sampler.distribution(logits[0].numpy().copy(), tokens[:at]))
            theirs = scores[0].double().softmax(0).numpy()
            if not fields.get("do_sample"):
                theirs = np.arange(tiny.VOCABULARY) == tokens[at]
            np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=0)


@pytest.mark.parametrize(
    "fields",
    [
        {"guidance_scale": 1.5},
        {"watermarking_config": transformers.WatermarkingConfig()},
        {"token_healing": True},
        {"num_beam_groups": 2},
        {"top_k": -1},
        {"bad_words_ids": [3]},
        {"eos_token_id": "end"},
    ],
    ids="+".join,
)
def test_a_field_that_cannot_be_applied_is_refused(configure, fields):
    with pytest.raises(InputError, match=f"{next(iter(fields))}="):
        configure(**fields)
    own = {SETTINGS: Settings(8).to_bytes()}
    assert generation_objects(MODEL, None, 8, own) == (own, [])


def test_beam_search_is_stored(configure):
    settings, notes = configure(num_beams=4, early_stopping="never", length_penalty=2)
    assert (settings.num_beams, settings.early_stopping, settings.length_penalty) == (4, "never", 2)
    assert notes == []


def test_fields_that_change_nothing_need_no_note(configure):
    fields = {"num_beams": 1, "early_stopping": False, "use_cache": True, "bos_token_id": 1}
    assert configure(**fields, presence_penalty=0.5, prompt_lookup_num_tokens=3)[1] == []


def test_the_tokenizers_stop_token_stands_in(configure):
    settings, (note,) = configure(eos_token_id=None)
    assert settings.stop_tokens == [tiny.END] and "<|end|>" in note


def test_settings_that_leave_no_token():
    with pytest.raises(InputError, match="leave no token"):
        Sampler(Settings(8, suppress_tokens=[0, 1]), 1, None, 0).choose(np.float32([1, 2]), [0])


def test_a_template_that_fails_is_named_at_export():
    _, (note,) = generation_objects(MODEL, TOKENIZER, 8, {CHAT_TEMPLATE: b"{% nosuch %}"})
    assert "the chat template cannot be read" in note and "nosuch" in note


def test_an_exported_file_writes_transformers_tokens(configure, monkeypatch, tmp_path):
    fields = {"repetition_penalty": 1.3, "no_repeat_ngram_size": 2, "forced_eos_token_id": tiny.END}
    configure(**fields, suppress_tokens=list(range(94, 256)), num_return_sequences=1, max_length=9)
    report = export_causal(MODEL, TOKENIZER, tmp_path / "m.pte", max_context=64, forward=False)
    assert not report.notes
    expected = tiny.greedy(MODEL, TOKENIZER.encode("abab"), 30)
    with Generator(report.path) as generator:
        whole = generator.generate("abab", raw=True, max_tokens=30)
        assert (whole.tokens, whole.stop) == (expected, "end")
        assert generator.generate("abab", raw=True).tokens == tiny.greedy(
            MODEL, TOKENIZER.encode("abab"), 5
        )
        settings = vars(generator._decoder.settings)
        monkeypatch.setitem(settings, "stop_strings", [whole.text[3:5]])
        cut = generator.generate("abab", raw=True, max_tokens=30)
        assert (cut.text, cut.stop) == (whole.text[:5], "stop_string")
        monkeypatch.setitem(settings, "max_time", 0)
        late = generator.generate("abab", raw=True)
        assert (late.tokens, late.stop) == (expected[:1], "max_time")


@pytest.fixture
def saved(tmp_path):
    MODEL.save_pretrained(tmp_path)
    TOKENIZER.save_pretrained(tmp_path)
    return tmp_path


def test_a_generation_config_with_a_byte_order_mark(saved):
    fields = {"eos_token_id": [3, 5], "temperature": 0.5, "unheard_of": 2}
    (saved / "generation_config.json").write_text(json.dumps(fields), "utf-8-sig")
    settings, notes = read_settings(Checkpoint(str(saved)).causal_model(), None, 8)
    assert settings.stop_tokens == [3, 5] and not notes


@pytest.mark.parametrize(
    ("name", "load"),
    [
        ("generation_config.json", Checkpoint.causal_model),
        ("tokenizer_config.json", Checkpoint.tokenizer),
        ("tokenizer.json", Checkpoint.tokenizer),
    ],
)
def test_a_broken_file_is_named(saved, name, load):
    (saved / name).write_text((saved / name).read_text() + "}")
    with pytest.raises(FileError, match=f"{name}.*Extra data"):
        load(Checkpoint(str(saved)))


def test_a_tokenizer_that_cannot_be_loaded_says_why(saved):
    (saved / "tokenizer.json").write_text("{}")
    checkpoint = Checkpoint(str(saved))
    assert checkpoint.tokenizer() is None
    assert "cannot load the tokenizer" in checkpoint.notes[0]
