"""Caches of their own: conversations, streams that are open at once, and saved caches."""

import gc
import hashlib
import io
import random
from pathlib import Path

import pytest

from runtime_shim.generation import Generator
from runtime_shim.internals import Internals
from serialization import ByteRange, FormatError, InputError, VkpteError
from serialization.extras.conversation import read_conversation, write_conversation
from tests.harness import DEVICES
from tests.language import tiny

GENERATING = Path(__file__).parents[1] / "compatibility/releases/0.2.0/generating"
EAGER, TOKENIZER = tiny.model(), tiny.tokenizer()
PROMPTS = "one two three", "a much longer prompt than the others are", "x", "one two four"
RAW = {"raw": True, "max_tokens": 12}


def expected(prompt):
    return tiny.greedy(EAGER, TOKENIZER.encode(prompt), 12)


@pytest.fixture
def fed(monkeypatch):
    """The number of tokens in each call of `decode`."""
    counts, run = [], Internals.run

    def counting(self, method, inputs, *rest, **named):
        counts.extend([len(inputs[1])] if method == "decode" else [])
        return run(self, method, inputs, *rest, **named)

    monkeypatch.setattr(Internals, "run", counting)
    return counts


def in_turns(replies):
    while not all(reply.completion for reply in replies):
        for reply in replies:
            next(reply, None)
    return [reply.completion.tokens for reply in replies]


@pytest.mark.parametrize("kind", ["conversations", "streams"])
def test_four_at_once_compute_no_more_than_in_turn(chat, fed, kind):
    with Generator(chat) as generator:
        for prompt in PROMPTS:
            with generator.conversation() as alone:
                alone.generate(prompt, **RAW)
        in_turn, fed[:] = sum(fed), []
        askers = [generator.conversation() if kind != "streams" else generator for _ in PROMPTS]
        replies = [each.stream(prompt, **RAW) for each, prompt in zip(askers, PROMPTS, strict=True)]
        assert in_turns(replies) == list(map(expected, PROMPTS))
        assert sum(fed) <= in_turn
        for each, prompt in zip(askers, PROMPTS, strict=True):
            assert each.generate(prompt, **RAW).cached_tokens == len(prompt) - 1


def test_a_conversation_outlives_a_reset_and_frees_its_cache(chat):
    with Generator(chat) as generator:
        generator.generate("x", **RAW)
        alone = generator.program.stats.state_bytes
        first, second = generator.conversation(), generator.conversation()
        for each in first, second:
            each.generate(PROMPTS[0], **RAW)
        assert generator.program.stats.state_bytes == 3 * alone
        generator.program.reset()
        reply = first.generate(PROMPTS[3], **RAW)
        assert (reply.tokens, reply.cached_tokens) == (expected(PROMPTS[3]), 8)
        first.close()
        del second, each
        gc.collect()
        assert generator.program.stats.state_bytes == alone
        with pytest.raises(InputError, match="conversation is closed"):
            first.generate("x")


def test_a_dropped_stream_leaves_its_cache_to_the_next(chat):
    with Generator(chat) as generator:
        generator.generate("x", **RAW)
        alone = generator.program.stats.state_bytes
        for prompt in PROMPTS:
            next(generator.stream(prompt, **RAW))
        assert generator.program.stats.state_bytes == alone


@pytest.mark.filterwarnings("ignore::runtime_shim.StreamingNote")
def test_caches_count_in_the_memory_limit(chat):
    with Generator(chat, memory_limit=(limit := 600_000)) as generator:
        kept = []
        with pytest.raises(InputError, match="memory_limit"):
            for _ in range(40):
                kept.append(generator.conversation())
                assert kept[-1].generate("x", **RAW).tokens == expected("x")
                stats = generator.program.stats
                assert stats.weight_bytes + stats.state_bytes + stats.activation_bytes <= limit
        assert len(kept) > 2
        for each in kept[1:]:
            each.close()
        assert kept[0].generate("x", **RAW).tokens == expected("x")


@pytest.mark.parametrize(
    "name", ["room", "mamba", "bart", pytest.param("mixtral", marks=pytest.mark.slow)]
)
def test_a_saved_cache_goes_on_in_another_generator(name, tmp_path, monkeypatch):
    """A cache that grows, recurrent state, an encoder's keys, and a cache that is held whole."""
    path, options = GENERATING / f"{name}.pte", {"max_tokens": 4, "temperature": 0}
    with Generator(path) as generator, generator.conversation() as chat:
        longer = "Hello there" if name == "bart" else "Hello there, and more"
        options["raw"] = name != "bart"
        wanted = generator.generate(longer, **options)
        chat.generate("Hello there", **options | {"max_tokens": 1})
        chat.save(tmp_path / "saved")
    monkeypatch.setenv("VKPTE_FORCE", DEVICES["discrete"])
    with Generator(path) as generator, generator.conversation(tmp_path / "saved") as chat:
        methods, run = [], Internals.run
        monkeypatch.setattr(Internals, "run", lambda *a, **k: methods.append(a[1]) or run(*a, **k))
        reply = chat.generate(longer, **options)
    assert reply.tokens == wanted.tokens
    assert "encode" not in methods
    assert name == "bart" or reply.cached_tokens >= len("Hello there")


def test_a_saved_cache_that_is_wrong_is_refused(chat, tmp_path):
    saved, wrong = tmp_path / "saved", tmp_path / "wrong"
    with Generator(chat) as generator:
        conversation = generator.conversation()
        conversation.save(saved)
        assert generator.conversation(saved).generate("x", **RAW).tokens == expected("x")
        conversation.generate(PROMPTS[0], **RAW)
        conversation.save(saved)
        content, chance = saved.read_bytes(), random.Random(0)
        for at in (0, 9, 20, len(content) - 1, *chance.sample(range(len(content)), 20)):
            for damaged in (
                content[:at],
                content[:at] + bytes([content[at] ^ 1]) + content[at + 1 :],
            ):
                wrong.write_bytes(damaged)
                with pytest.raises(VkpteError, match=r"damaged|not a saved|empty"):
                    generator.conversation(wrong)
        for field, value in ("tokens", [10**6]), ("furthest", 97), ("buffers", {}):
            record, buffers = read_conversation(ByteRange.from_bytes(content))
            setattr(record, field, value)
            write_conversation(file := io.BytesIO(), record, (b.read() for b in buffers.values()))
            wrong.write_bytes(file.getvalue())
            with pytest.raises(FormatError, match="does not suit"):
                generator.conversation(wrong)
        newer = content[:-32].replace(b'"version":1', b'"version":2')
        wrong.write_bytes(newer + hashlib.sha256(newer).digest())
        with pytest.raises(VkpteError, match="upgrade vkpte"):
            generator.conversation(wrong)
    with (
        Generator(GENERATING / "room.pte") as other,
        pytest.raises(InputError, match="another model"),
    ):
        other.conversation(saved)
