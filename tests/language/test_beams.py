"""Beam search, against transformers."""

import collections
import json
import types
from pathlib import Path

import pytest
import torch

import runtime_shim
from runtime_shim.generation import Generator
from serialization import InputError
from tests.language import pairs, tiny
from vkpte.causal import export_causal
from vkpte.seq2seq import export_seq2seq
from vkpte.sources import media
from vkpte.speech import transcribe

GENERATING = Path(__file__).parents[1] / "compatibility/releases/0.2.0/generating"
EAGER, TOKENIZER = tiny.model(), tiny.tokenizer()
STOPS = [*range(0, 258, 12)]  # So many that beams end at different lengths.


def theirs(prompt, **settings):
    ids = torch.tensor([TOKENIZER.encode(prompt)])
    found = EAGER.generate(ids, attention_mask=ids >= 0, pad_token_id=0, **settings)
    return found[0, ids.shape[1] :].tolist()


@pytest.fixture(scope="module")
def generator(chat):
    with Generator(chat) as opened:
        yield opened


SEARCHES = [
    {"num_beams": 4},
    {"num_beams": 3, "length_penalty": 2.0, "early_stopping": True},
    {"num_beams": 3, "length_penalty": 2.0, "early_stopping": "never"},
    {"num_beams": 2, "length_penalty": -0.5},
    {"num_beams": 5, "length_penalty": 1.3, "repetition_penalty": 1.4},
]


def test_each_rule_gives_transformers_tokens(generator, monkeypatch):
    monkeypatch.setitem(vars(generator.settings), "stop_tokens", STOPS)
    for prompt in "one two", "Hello":
        replies = [generator.generate(prompt, raw=True, max_tokens=14, **s) for s in SEARCHES]
        wanted = [theirs(prompt, max_new_tokens=14, eos_token_id=STOPS, **s) for s in SEARCHES]
        assert [reply.tokens for reply in replies] == wanted
        assert len(set(map(len, wanted))) > 2
        for reply in replies:
            assert reply.stop == ("end" if reply.tokens[-1] in STOPS else "max_tokens")


def test_the_checkpoints_own_settings_apply_and_the_beams_are_freed(generator, monkeypatch):
    own = {"num_beams": 3, "no_repeat_ngram_size": 1, "renormalize_logits": True}
    generator.generate("a", max_tokens=1)
    before = generator.program.stats.state_bytes
    for name, value in own.items():
        monkeypatch.setitem(vars(generator.settings), name, value)
    assert generator.generate("ab", raw=True, max_tokens=9).tokens == theirs(
        "ab", max_new_tokens=9, **own
    )
    assert generator.program.stats.state_bytes == before


def test_sampled_beams_have_transformers_distribution(generator):
    options = {"num_beams": 2, "temperature": 2.0, "top_k": 12}
    torch.manual_seed(0)
    ids = torch.tensor([TOKENIZER.encode("a")] * 2000)
    drawn = EAGER.generate(
        ids, attention_mask=ids >= 0, do_sample=True, max_new_tokens=1, **options
    )
    wanted = collections.Counter(drawn[:, 1].tolist())
    found = collections.Counter(
        generator.generate("a", raw=True, max_tokens=1, seed=seed, **options).tokens[0]
        for seed in range(200)
    )
    assert sum(abs(found[token] / 200 - wanted[token] / 2000) for token in found | wanted) < 0.25


@pytest.mark.parametrize("name", ["mixtral", "mamba", "bart"])
def test_a_beam_takes_its_parents_state_of_any_kind(name):
    """Each beam's logits must be those of a cache that has only ever held its own text."""
    seen, options = {}, {"raw": name != "bart", "temperature": 0, "logits_processor": None}
    with Generator(GENERATING / f"{name}.pte") as generator:
        options["logits_processor"] = lambda ids, scores: seen.update({ids: scores.copy()})
        reply = generator.generate("Hello", max_tokens=6, num_beams=3, **options)
        assert len(seen) > 12
        steps = iter(reply.tokens)

        def follow(ids, logits):
            gaps = (logits - seen[ids])[logits > -1e30]
            assert gaps.max() - gaps.min() < 1e-3
            logits[next(steps)] = 1e9

        options["logits_processor"] = follow
        generator.program.reset()
        assert generator.generate("Hello", max_tokens=6, **options).tokens == reply.tokens


def test_the_command_overrides_the_beams(chat, vkpte):
    arguments = "--raw", "-p", "Hi", "--max-tokens", "5", "--json", "--num-beams", "3"
    tokens = json.loads(vkpte("generate", chat, *arguments).out)["tokens"]
    assert tokens == theirs("Hi", max_new_tokens=5, num_beams=3) != theirs("Hi", max_new_tokens=5)


@pytest.mark.parametrize(
    "option", [{"num_beams": 0}, {"num_beams": 65}, {"length_penalty": 11}, {"early_stopping": "x"}]
)
def test_bad_options_are_refused(generator, option):
    with pytest.raises(InputError, match="; give "):
        generator.stream("a", **option)


@pytest.mark.slow
def test_a_setting_that_is_lacking_is_refused_unless_it_is_dropped(tmp_path, vkpte):
    model = tiny.model(num_hidden_layers=1)
    model.generation_config.update(num_beams=4, guidance_scale=1.5)
    model.save_pretrained(tmp_path)
    command = "export", tmp_path, "-o", tmp_path / "m.pte", "--max-context", "8", "--no-check"
    assert "--drop-setting guidance_scale" in vkpte(*command).err
    assert "'guidance' is no field" in vkpte(*command, "--drop-setting", "guidance").err
    assert not vkpte(*command, "--drop-setting", "guidance_scale").status
    with runtime_shim.load(tmp_path / "m.pte") as program:
        assert json.loads(program.objects["generation.json"])["num_beams"] == 4


@pytest.mark.slow
def test_beams_follow_a_cache_that_grows(tmp_path):
    export_causal(EAGER, TOKENIZER, tmp_path / "m.pte", max_context=512, forward=False)
    prompt, settings = "one two three " * 18, {"num_beams": 3}  # The cache grows at 256 tokens.
    with Generator(tmp_path / "m.pte") as generator:
        found = generator.generate(prompt, raw=True, max_tokens=10, **settings).tokens
    assert found == theirs(prompt, max_new_tokens=10, **settings)


@pytest.mark.slow
def test_whisper_searches_as_transformers_does(tmp_path):
    model, extractor = pairs.whisper()
    model.generation_config.num_beams = 3
    processor = types.SimpleNamespace(tokenizer=TOKENIZER, feature_extractor=extractor)
    export_seq2seq(model, processor, tmp_path / "m.pte")
    samples = media.audio(0, 8000, 16000)
    wanted = model.generate(**extractor(samples, sampling_rate=16000, return_tensors="pt"))
    with Generator(tmp_path / "m.pte") as generator:
        assert transcribe(generator, samples, logprob_threshold=-99).tokens == wanted[0].tolist()
