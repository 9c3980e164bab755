"""`Generator` and `vkpte generate`, on a tiny model."""

import io
import json
import subprocess
import sys

import numpy as np
import pytest
import torch

from runtime_shim.generation import Generator
from serialization import InputError
from tests.comparing import assert_within
from tests.language import tiny
from vkpte.cli.generate import _write

EAGER, TOKENIZER = tiny.model(), tiny.tokenizer()


def expected_reply(turns, steps):
    ids = TOKENIZER.apply_chat_template(turns, add_generation_prompt=True, return_dict=False)
    return tiny.greedy(EAGER, ids, steps)


def user(text):
    return {"role": "user", "content": text}


@pytest.fixture(scope="module")
def generator(chat):
    with Generator(chat) as opened:
        yield opened


def test_greedy_tokens_and_streamed_text(generator):
    pieces = []
    result = generator.generate("Héllo", max_tokens=24, on_text=pieces.append)
    assert result.tokens == expected_reply([user("Héllo")], 24)
    assert (
        "".join(pieces) == result.text == TOKENIZER.decode(result.tokens, skip_special_tokens=True)
    )
    assert len(pieces) > 1


def test_the_cache_is_reused_as_far_as_it_matches(generator):
    generator.generate("one two three", raw=True, max_tokens=4)
    for prompt, cached in [("one two four", 8), ("one two four", 11), ("one", 2), ("x", 0)]:
        result = generator.generate(prompt, raw=True, max_tokens=8)
        assert result.cached_tokens == cached
        assert result.tokens == tiny.greedy(EAGER, TOKENIZER.encode(prompt), 8)


@pytest.mark.parametrize(
    "disturb",
    [
        lambda program: program.reset(),
        lambda program: program.run([[7, 7, 7]], [0, 1, 2], method="decode"),
    ],
    ids=["reset", "decode"],
)
def test_a_cache_that_the_caller_has_changed_is_not_reused(generator, disturb):
    expected = tiny.greedy(EAGER, TOKENIZER.encode("one two"), 12)
    reply = generator.stream("one two", raw=True, max_tokens=12)
    next(reply)
    disturb(generator.program)
    list(reply)
    assert reply.completion.tokens == expected
    disturb(generator.program)
    again = generator.generate("one two", raw=True, max_tokens=12)
    assert (again.tokens, again.cached_tokens) == (expected, 0)
    assert generator.program.stats.pipelines
    assert generator.generate("one two", raw=True, max_tokens=1).cached_tokens == 6


@pytest.mark.parametrize("limits", [{"max_new_tokens": 5, "max_length": 4}, {"max_length": 9}])
def test_the_models_own_limit_is_the_default(limits, generator, monkeypatch):
    for name, value in limits.items():
        monkeypatch.setitem(vars(generator.settings), name, value)
    ids = torch.tensor([TOKENIZER.encode("one")])
    expected = EAGER.generate(ids, attention_mask=ids >= 0, **limits)[0, 3:].tolist()
    assert generator.generate("one", raw=True).tokens == expected
    assert len(generator.generate("one", raw=True, max_tokens=12).tokens) == 12
    if "max_new_tokens" not in limits:
        with pytest.raises(InputError, match=r"9 tokens, and the max_length .* is 9"):
            generator.generate("a" * 9, raw=True)


def test_a_decode_step_compiles_records_and_allocates_nothing(generator, monkeypatch):
    monkeypatch.setattr(generator, "_drafts", False)
    generator.generate("warm up", raw=True, max_tokens=2)
    before = generator.program.stats
    assert len(generator.generate("a", raw=True, max_tokens=40).tokens) == 40
    after = generator.program.stats
    for name in ("pipelines", "allocations", "recordings", "device_bytes", "weight_bytes_read"):
        assert getattr(after, name) == getattr(before, name), name


def test_a_seed_repeats_a_sample(generator):
    options = {"temperature": 1.0, "top_p": 0.9, "max_tokens": 12}
    first, again, other = (generator.generate("a", seed=s, **options).tokens for s in (1, 1, 2))
    assert first == again != other


def test_a_stop_token_ends_the_text(generator, monkeypatch):
    tokens = tiny.greedy(EAGER, TOKENIZER.encode("a"), 4)
    monkeypatch.setitem(vars(generator._decoder.settings), "stop_tokens", [tokens[-1]])
    result = generator.generate("a", raw=True)
    assert (result.stop, result.tokens) == ("end", tokens[: tokens.index(tokens[-1]) + 1])
    assert result.text == TOKENIZER.decode(result.tokens[:-1])


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        ("", {"raw": True}, "empty"),
        ("a" * 97, {"raw": True}, "the context is full: the prompt has 97 tokens"),
        pytest.param("a" * 65537, {"raw": True}, "than the 65,536 characters", id="long text"),
        pytest.param([user("a" * 999)] * 99, {}, "than the 65,536 characters", id="long chat"),
        ([user("a") | {"when": object()}], {}, "only what JSON can"),
        ("\udcff", {}, "not valid Unicode"),
        ([{"role": "user"}], {}, "'content'"),
        ([user("a")], {"raw": True}, "must be a string"),
        ("a", {"max_tokens": 0}, "max_tokens is 0"),
        ("a", {"temperature": float("nan")}, "temperature is nan"),
        ("a", {"top_p": 0}, "top-p is 0"),
        ("a", {"seed": -1}, "seed is -1"),
    ],
)
def test_wrong_arguments(generator, prompt, options, message):
    with pytest.raises(InputError, match=message):
        generator.generate(prompt, **options)


def test_the_command_needs_no_torch_and_takes_a_budget(chat):
    code = "import sys; sys.modules.update(torch=None, transformers=None, executorch=None)\n"
    code += "from vkpte.__main__ import main; main()"
    options = ["--max-tokens", "6", "--memory-budget", "128KiB", "--json"]
    command = [sys.executable, "-c", code, "generate", chat, *options]
    # With a byte order mark, and with every system's line end.
    lines = "Hé\r\n/reset\rHé\r/reset\nHé".encode("utf-8-sig")
    replies = subprocess.check_output(command, input=lines).splitlines()
    assert [json.loads(line)["tokens"] for line in replies] == [expected_reply([user("Hé")], 6)] * 3


def test_an_endless_line_is_not_read_to_its_end(chat, vkpte, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.StringIO(" " * 200_000))
    assert "over 65,536 characters" in vkpte("generate", chat).err
    assert sys.stdin.tell() < 66_000


def test_top_p_without_sampling_is_named(chat, vkpte):
    options = ["generate", chat, "-p", "a", "--max-tokens", 1, "--top-p", 0.5]
    assert "--top-p has no effect" in vkpte(*options).err
    assert "--top-p" not in vkpte(*options, "--temperature", 1).err


def test_the_command_says_when_the_context_fills(chat, vkpte):
    result = vkpte("generate", chat, "--raw", "-p", "a" * 93, "--json")
    assert result.json["tokens"] == tiny.greedy(EAGER, TOKENIZER.encode("a" * 93), 4)
    assert result.json["stop"] == "context"
    assert "the context is full at 96 tokens" in result.err


def test_a_chat_remembers_until_it_is_reset(chat, vkpte, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.StringIO("Hi\n\nMore\n/reset\nHi\n"))
    result = vkpte("generate", chat, "--system", "Be", "--max-tokens", 4, "--json")
    first, second, third = map(json.loads, result.out.splitlines())
    turns = [{"role": "system", "content": "Be"}, user("Hi")]
    assert first["tokens"] == third["tokens"] == expected_reply(turns, 4)
    turns += [{"role": "assistant", "content": first["text"]}, user("More")]
    assert second["tokens"] == expected_reply(turns, 4)


def test_plain_output_has_the_rates_apart(chat, vkpte):
    result = vkpte("generate", chat, "-p", "Hi", "--max-tokens", 3)
    assert "reply: 3 tokens" in result.err and "tokens/s" not in result.out


def test_control_characters_do_not_reach_the_terminal(capsys):
    _write("[red]é\t\x1b[2J\n")
    assert capsys.readouterr().out == "[red]é\t\\x1b[2J\n"


def test_run_uses_the_plain_method(chat, vkpte, tmp_path):
    inputs = {
        "input_ids": torch.tensor([[5, 9, 2, 7]]),
        "attention_mask": torch.tensor([[1, 0, 1, 1]]),
    }
    np.savez(tmp_path / "in.npz", **inputs)
    assert not vkpte("run", chat, "-i", tmp_path / "in.npz", "-o", tmp_path / "out.npy").status
    assert_within([np.load(tmp_path / "out.npy")], EAGER(**inputs).logits, 1e-4)


def test_a_file_without_a_cache(chat, vkpte, tmp_path):
    path = tmp_path / "plain.pte"
    report = vkpte("export", chat.parent, "-o", path, "--length", 4, "--quantize", "int8", "--json")
    assert report.json["methods"] == ["forward"]
    assert "aten.linear.default" not in report.json["delegated"]
    assert "has no key-value cache" in vkpte("generate", path, "-p", "a").err
    refused = vkpte("export", chat.parent, "-o", path, "--no-cache", "--max-context", 8)
    assert "--no-cache exports without one" in refused.err


def test_a_checkpoint_without_a_tokenizer(vkpte, tmp_path):
    tiny.model("gpt2", num_hidden_layers=1).save_pretrained(tmp_path)
    assert "no usable tokenizer" in vkpte("export", tmp_path, "-o", tmp_path / "m.pte").err
    assert "holds no tokenizer" in vkpte("generate", tmp_path / "m.pte", "-p", "a").err
