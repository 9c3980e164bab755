"""Drafts save calls, and change no reply."""

from pathlib import Path

import numpy as np
import pytest

from runtime_shim.generation import Generator
from runtime_shim.generation.decoder import Decoder
from runtime_shim.generation.drafts import Drafter
from runtime_shim.internals import Internals
from serialization import InputError
from tests import harness
from tests.language import tiny

RELEASES = Path(__file__).parents[1] / "compatibility/releases"
TEXT = tiny.tokenizer().encode("The quick brown fox jumps over a lazy dog.")
EDITED = tiny.tokenizer().encode("The quick brown cat jumps over a lazy dog!")


@pytest.fixture
def calls(monkeypatch):
    """For each call of `decode`, its file's name and its number of tokens."""
    made, run = [], Internals.run

    def counting(self, method, inputs, *rest, **named):
        made.append((Path(self.model.origin).stem, len(inputs[1])))
        return run(self, method, inputs, *rest, **named)

    monkeypatch.setattr(Internals, "run", counting)
    return made


def test_an_edit_takes_half_the_calls_and_sees_the_same_logits(chat, calls):
    def edit(ids, logits):
        seen.append(logits.copy())
        logits[EDITED[len(ids) - len(TEXT)]] = 1e4

    logits, counts = [], []
    for draft in False, True:
        seen, calls[:] = [], []
        with Generator(chat, draft=draft) as generator:
            prompt = generator.text_of(TEXT)
            reply = generator.generate(
                prompt, raw=True, max_tokens=len(EDITED), logits_processor=edit
            )
            assert reply.tokens == EDITED
        logits.append(seen)
        counts.append(len(calls))
    np.testing.assert_allclose(*logits, atol=1e-4)
    assert counts[0] == len(EDITED) >= 2 * counts[1]


@pytest.mark.parametrize(
    "name", ["0.1.0/chat", "0.2.0/generating/room", "0.2.0/generating/mixtral"]
)
def test_one_call_gives_each_tokens_logits_from_the_same_weights(name):
    with harness.load(RELEASES / f"{name}.pte", harness.DEVICES["discrete"]) as program:
        decoder = Decoder(program, name)
        decoder.feed(TEXT[:3])
        steps, weights = [decoder.feed([token]) for token in TEXT[3:9]], program.stats.weight_bytes
        decoder.keep(3)
        assert decoder.draft_room(4) == 7
        np.testing.assert_allclose(decoder.feed(TEXT[3:9], every=True)[:6], steps, atol=2e-3)
        assert program.stats.weight_bytes == weights


def test_a_small_model_changes_no_sample_and_stops_where_it_does_not_pay(chat, calls, tmp_path):
    (small := tmp_path / "small.pte").write_bytes(chat.read_bytes())
    ways = [{"temperature": 0}, {"temperature": 0.3, "seed": 1}, {"temperature": 9.0, "seed": 1}]
    with Generator(chat, draft=False) as plain:
        wanted = [plain.generate("a", raw=True, max_tokens=48, **way).tokens for way in ways]
    with Generator(chat, draft=small) as generator:
        calls.clear()
        assert generator.generate("a", raw=True, max_tokens=48, **ways[0]).tokens == wanted[0]
        assert "small" not in dict(calls), "a draft that is as large as the model cannot pay"
        generator._draft_model = generator._draft_model._replace(cost=0.05)
        counts = []
        for way, tokens in zip(ways, wanted, strict=True):
            calls.clear()
            assert generator.generate("a", raw=True, max_tokens=48, **way).tokens == tokens
            counts.append([length for name, length in calls if name == "chat"])
    assert len(counts[0]) <= 48 / 3
    assert sum(length > 1 for length in counts[2]) <= 3


def test_text_that_does_not_repeat_gets_no_draft():
    ids, drafter = np.random.default_rng(0).integers(30, size=600).tolist(), Drafter(False, 30)
    assert sum(bool(drafter.propose(ids[:end], 7)) for end in range(100, 600)) <= 5


def test_a_model_that_cannot_draft_is_refused(chat):
    with pytest.raises(InputError, match="cannot draft for"):
        Generator(chat, draft=RELEASES / "0.2.0/generating/mamba.pte")
