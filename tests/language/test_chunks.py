"""A prompt goes in long chunks only on a GPU with room for them."""

import numpy as np
import pytest
import torch

import runtime_shim
from runtime_shim.generation import Generator
from runtime_shim.generation.decoder import Decoder
from runtime_shim.internals import Internals
from tests.comparing import assert_within
from tests.language import decoders, tiny
from vkpte.causal import export_causal
from vkpte.causal.exporter import Cached

MODEL = tiny.model(max_position_embeddings=1024, num_hidden_layers=1)
IDS = np.random.default_rng(0).integers(256, size=700).tolist()
LONG, SHORT = [512, 192], [128] * 5 + [64]


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    path = tmp_path_factory.mktemp("chunks") / "m.pte"
    return export_causal(MODEL, tiny.tokenizer(), path, forward=False).path


def feed(path, monkeypatch, force, **options):
    """The length of each call, and the memory that the program then holds."""
    monkeypatch.setenv("VKPTE_FORCE", force)
    with runtime_shim.load(path, **options) as program:
        decoder, lengths, run = Decoder(program, "test"), [], Internals.run
        decoder.prepack()
        with program.internals(keeps_state=True) as inside:
            inside.run = lambda *a, **how: lengths.append(a[1][0].size) or run(inside, *a, **how)
        assert_within([decoder.feed(IDS)], MODEL(torch.tensor([IDS])).logits[0, -1], 1e-4)
        stats = program.stats
    return lengths, stats.weight_bytes + stats.activation_bytes + stats.state_bytes


def test_a_gpu_takes_long_chunks_unless_they_would_displace_weights(path, monkeypatch, recwarn):
    lengths, most = feed(path, monkeypatch, "gpu")
    assert lengths == LONG
    assert feed(path, monkeypatch, "gpu", memory_limit=2 * most)[0] == LONG
    lengths, least = feed(path, monkeypatch, "gpu", memory_limit=most - 1)
    assert (lengths, least < most) == (SHORT, True)
    assert not [each for each in recwarn if each.category is runtime_shim.StreamingNote]
    assert feed(path, monkeypatch, "gpu", memory_budget=1 << 20)[0] == SHORT


def test_a_cpu_driver_takes_no_memory_for_long_chunks(path, monkeypatch):
    assert feed(path, monkeypatch, "profile=cpu")[0] == SHORT
    with Generator(path) as generator:
        generator.prepack()
        assert generator.program.stats.weight_bytes > 0
        reply = generator.generate("Why?", raw=True, max_tokens=4, temperature=0)
        assert reply.tokens == tiny.greedy(MODEL, tiny.tokenizer().encode("Why?"), 4)
        generator.logits("a" * 700, raw=True)
        short = generator.program.stats.activation_bytes
        generator.program.prepack()
        assert generator.program.stats.activation_bytes > 2 * short


def test_a_file_that_would_always_pay_for_long_chunks_keeps_short_ones():
    assert Cached.of(MODEL, 1024, "stock").recipe.chunk == 128
    assert Cached.of(decoders.model_of("qwen2"), 256).recipe.chunk == 128
