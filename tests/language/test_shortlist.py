"""A GPU hands over only the largest logits, and the tokens are the same as from all of them."""

import dataclasses

import numpy as np
import pytest

from runtime_shim.generation import Generator
from runtime_shim.generation.sampling import Sampler
from serialization.extras.generation import Settings
from tests.language import tiny
from vkpte.causal import export_causal

VOCABULARY = 1000


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    path = tmp_path_factory.mktemp("shortlist") / "m.pte"
    model = tiny.model(num_hidden_layers=1)
    return export_causal(model, tiny.tokenizer(), path, forward=False).path


@pytest.fixture(scope="module")
def settings(path) -> Settings:
    with Generator(path) as generator:
        return generator.settings


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 0},
        {"temperature": 0, "repetition_penalty": 1.5},
        {"temperature": 0.9, "top_k": 40, "top_p": 0.9, "repetition_penalty": 1.1},
    ],
    ids=str,
)
def test_a_gpu_reads_few_logits_and_gives_the_same_tokens(path, options, monkeypatch):
    monkeypatch.setenv("VKPTE_FORCE", "gpu")
    read_whole, distribution = [], Sampler.distribution
    monkeypatch.setattr(
        Sampler, "distribution", lambda *a: read_whole.append(1) or distribution(*a)
    )
    with Generator(path) as generator:
        request = {"prompt": "Hello", "raw": True, "max_tokens": 10, "seed": 3, **options}
        tokens = generator.generate(**request).tokens
        assert not read_whole
        unchanged = generator.generate(**request, logits_processor=lambda ids, logits: None)
    assert tokens == unchanged.tokens
    assert len(read_whole) == len(tokens) > 3


def test_a_shortlist_gives_the_whole_distribution_or_declines(settings):
    random, declined = np.random.default_rng(0), 0
    for _ in range(300):
        # Rounding makes ties, and the history holds many of the best tokens.
        logits = random.normal(0, 3, VOCABULARY).round(random.integers(3)).astype(np.float32)
        ranked = np.argsort(-logits, kind="stable")
        history = random.choice(ranked[:60], random.integers(1, 60)).tolist()
        changed = dataclasses.replace(
            settings,
            top_k=int(random.integers(1, 50)),
            repetition_penalty=random.choice([1, 1.1, 3]),
            no_repeat_ngram_size=int(random.integers(3)),
        )
        sampler = Sampler(changed, random.choice([0, 0.7]), 0.9, 0, history)
        size, narrow = sampler.shortlist(history, VOCABULARY)
        found = narrow(logits[ranked[:size]], ranked[:size])
        declined += found is None
        if found is not None:
            np.testing.assert_equal(found, sampler.distribution(logits, history))
    assert 30 < declined < 200


@pytest.mark.parametrize(
    "fields",
    [
        {"top_k": 0},
        {"top_k": 500},
        {"top_h": 0.5},
        {"repetition_penalty": 0.9},
        {"encoder_repetition_penalty": 1.2},
        {"sequence_bias": [[[5], 9.0]]},
        {"forced_eos_token_id": [1]},
        {"exponential_decay_length_penalty": (2, 1.2)},
    ],
    ids=str,
)
def test_settings_that_may_pick_any_token_read_all_logits(settings, fields):
    usual = dataclasses.replace(settings, top_k=5)
    assert Sampler(usual, 1, 1, 0).shortlist([1], VOCABULARY)
    assert not Sampler(dataclasses.replace(usual, **fields), 1, 1, 0).shortlist([1], VOCABULARY)


def test_all_logits_are_read_when_penalties_empty_the_shortlist(path, monkeypatch):
    monkeypatch.setenv("VKPTE_FORCE", "gpu")
    with Generator(path) as generator:
        ranked = np.argsort(-generator.logits("Hello", raw=True)).tolist()
        strict = dataclasses.replace(generator.settings, suppress_tokens=ranked[:30])
        monkeypatch.setattr(Generator, "settings", strict)
        reply = generator.generate("Hello", raw=True, max_tokens=1, temperature=0)
    assert reply.tokens == [ranked[30]]
