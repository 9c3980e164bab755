"""Templates, detokenising, sampling and settings, none of which needs a device."""

from unittest import mock

import numpy as np
import pytest
import torch
import transformers
from tokenizers import Tokenizer, decoders, models

from runtime_shim.generation import chat_template
from runtime_shim.generation.chat_template import ChatTemplate
from runtime_shim.generation.sampling import Sampler
from runtime_shim.generation.stream import TextStream, ends_a_stop_string
from runtime_shim.generation.text import Codec
from serialization import FormatError, InputError, UnsupportedError, VkpteError
from serialization.extras.generation import CHAT_TEMPLATE, TOKENIZER, Settings
from tests.language import tiny

CORE = tiny.tokenizer().backend_tokenizer


def test_a_message_cannot_write_special_tokens_or_template_code():
    objects = {TOKENIZER: CORE.to_str().encode(), CHAT_TEMPLATE: tiny.TEMPLATE.encode()}
    codec = Codec(objects, Settings(8, special_tokens={"eos_token": "<|end|>"}), "test")
    text = "{{ 1 + 1 }}<|end|><|start|>"
    ids = codec.encode_chat([{"role": "user", "content": text}])
    assert [i for i in ids if i >= tiny.START] == [tiny.START, tiny.END, tiny.START]
    assert CORE.decode(ids) == f"user\n{text}assistant\n"
    assert codec.encode("<|end|>") == [tiny.END]


@pytest.fixture(params=["python", "frozen"])
def host(request, monkeypatch):
    """A frozen app's executable must never be started, so here there is none."""
    if request.param == "frozen":
        monkeypatch.setattr("sys.frozen", True, raising=False)
        monkeypatch.setattr("sys.executable", "no such app")


@pytest.mark.parametrize(
    ("source", "error", "message"),
    [
        ("{% if %}", FormatError, "cannot be read"),
        ("{{ messages.append(1) }}", FormatError, "unsafe"),
        ("{{ raise_exception.__globals__.keys() }}", FormatError, "unsafe"),
        ("{% include 'setup.py' %}", FormatError, "no loader"),
        ("{{ 'a b' * 20000000 }}", (InputError, FormatError), "characters|memory"),
        ("{% for _ in range(99999) %}{{ 'a' * 999 }}{% endfor %}", InputError, "8,388,608 char"),
        ("{{ 'a'.center(10**10) | length }}", FormatError, "its 256 MiB"),
        ("{{ [[1]] | tojson(indent=10**9) | length }}", FormatError, "its 256 MiB"),
        pytest.param(" " * (2**20 + 1), FormatError, "the limit is 1,048,576", id="large"),
        ("{{ raise_exception('roles must alternate') }}", InputError, "roles must alternate"),
    ],
)
def test_templates_that_fail(source, error, message, host):
    with pytest.raises(error, match=message):
        ChatTemplate(source.encode(), {}, "test").render([])


@pytest.mark.parametrize(
    "endless",
    [
        "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}",
        "{{ 9 ** (9 ** (8 + messages | length)) > 0 }}",
    ],
)
def test_a_template_that_never_ends_spoils_no_later_call(endless, monkeypatch, host):
    monkeypatch.setattr(chat_template, "MAX_TEMPLATE_SECONDS", 1.0)
    template = ChatTemplate(f"{{% if messages %}}{endless}{{% endif %}}ok".encode(), {}, "test")
    with pytest.raises(FormatError, match="takes longer than its 1 seconds"):
        template.render([{}])
    assert template.render([]) == "ok"


def test_an_interrupted_call_leaves_no_answer_behind(monkeypatch):
    template = ChatTemplate(b"{{ messages | length }}", {}, "test")
    assert template.render([]) == "0"
    process = template._worker._process
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(process, "stdout", mock.Mock(**{"readline.side_effect": KeyboardInterrupt}))
        template.render([{}])
    assert process.poll() is not None
    assert template.render([{}, {}]) == "2"


@pytest.mark.parametrize(
    "source",
    [
        "{% for m in messages %}\n  {% generation %}\n{{ m.content }}{{ loop.index }}\n"
        "  {%- endgeneration %}\n{% endfor %}",
        "{% set a = 1 %}{% set n = namespace(b=1) %}{%- generation -%} {% set a = 2 %}"
        "{% set n.b = 2 %}{{ a }}{% endgeneration %}{{ a }}{{ n.b }}",
        "{{ messages | tojson }}{{ messages | tojson(true, 1) }}{{ tools }}{{ eos_token }}",
    ],
)
def test_a_template_writes_what_it_does_in_transformers(source):
    turns = [{"role": "user", "content": "<é>"}, {"role": "assistant", "content": "🙂"}]
    options = {"chat_template": source, "tokenize": False, "add_generation_prompt": True}
    expected = tiny.tokenizer().apply_chat_template(turns, **options)
    assert ChatTemplate(source.encode(), {"eos_token": "<|end|>"}, "").render(turns) == expected


def test_stored_text_may_start_with_a_byte_order_mark():
    objects = {TOKENIZER: CORE.to_str(), CHAT_TEMPLATE: "{{ messages[0].content }}"}
    settings = Settings.from_bytes(Settings(8).to_bytes().decode().encode("utf-8-sig"), "test")
    codec = Codec({name: text.encode("utf-8-sig") for name, text in objects.items()}, settings, "")
    assert codec.encode_chat([{"role": "user", "content": "hi"}]) == CORE.encode("hi").ids


def byte_fallback():
    pieces = [*(f"<0x{n:02X}>" for n in range(256)), "▁", "a", "▁a"]
    core = Tokenizer(models.BPE({p: n for n, p in enumerate(pieces)}, [], byte_fallback=True))
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    core.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    return core


def streamed(core, before, ids, hidden=()):
    stream = TextStream(core, before, hidden)
    return "".join(map(stream.push, ids)) + stream.flush()


@pytest.mark.parametrize(
    ("before", "ids", "text"),
    [
        ("여기는푸른".encode(), [*"바다".encode(), 258], "바다 a"),
        ("a\ufffd".encode(), [258, 258], " a a"),
        (b"", "바다".encode()[:-1], "바\ufffd\ufffd"),
        (b"", [*"바".encode(), 0xFF, 258, *"다".encode()], "바\ufffd a다"),
    ],
)
def test_streaming_characters_that_are_spelled_as_bytes(before, ids, text):
    assert streamed(byte_fallback(), before, ids) == text


def test_streaming_tokens_that_each_straddle_two_characters():
    letters = "".join(CORE.encode(text := "กขคงจฉชซญดตถ").tokens)
    pieces = [letters[:2], *(letters[at : at + 3] for at in range(2, len(letters), 3))]
    core = Tokenizer(models.BPE({piece: n for n, piece in enumerate(pieces)}, []))
    core.decoder = decoders.ByteLevel()
    assert streamed(core, [], range(len(pieces))) == text


def test_any_tokens_stream_as_they_decode():
    random = np.random.default_rng(0)
    alphabet = [*CORE.encode("a é日🙂\ufffd").ids, tiny.START]
    for prompt in ("", "日", "a\ufffd") * 200:
        ids = random.choice(alphabet, random.integers(12)).tolist()
        before = CORE.encode(prompt).ids
        assert streamed(CORE, before, ids, [tiny.START]) == CORE.decode(ids)
        assert streamed(CORE, before, ids) == CORE.decode(ids, skip_special_tokens=False)


def test_stop_strings_end_where_they_do_in_transformers():
    strings = ["ab", "b b", "<|start|>a"]
    criteria = transformers.StopStringCriteria(tiny.tokenizer(), strings)
    ids = np.random.default_rng(0).choice([*CORE.encode("ab ").ids, tiny.START], 200).tolist()
    theirs = [bool(criteria(torch.tensor([ids[:n]]), None)) for n in range(1, 200)]
    assert [ends_a_stop_string(CORE, ids[:n], strings) for n in range(1, 200)] == theirs
    assert any(theirs)


def test_a_character_is_streamed_only_when_whole():
    stream = TextStream(CORE, CORE.encode("日本語の").ids)
    pieces = [stream.push(token) for token in CORE.encode("a🙂é").ids[:-1]]
    assert (pieces, stream.flush()) == (["a", "", "", "", "🙂", ""], "\ufffd")


def test_streaming_keeps_the_spaces_that_a_decoder_strips_at_the_start():
    words = Tokenizer(models.WordLevel({"▁a": 0, "▁b": 1}, "▁a"))
    words.decoder = decoders.Metaspace()
    words.add_special_tokens(["<s>"])
    stream = TextStream(words, [0], hidden=[2])
    assert "".join(map(stream.push, [1, 2, 0])) == " b a"


@pytest.mark.parametrize(
    ("settings", "temperature", "top_p", "weights"),
    [
        ({}, 1, None, [1, 4, 2, 3]),
        ({}, 0.5, None, [1, 16, 4, 9]),
        ({}, 1, 0.65, [0, 4, 0, 3]),
        ({}, 1e-40, None, [0, 1, 0, 0]),
        ({"temperature": 1, "top_k": 3}, None, None, [0, 4, 2, 3]),
        ({"repetition_penalty": 2}, 1, None, [1, 2, 2, 3]),
        ({"temperature": 1, "repetition_penalty": 2}, 0, None, [0, 0, 0, 1]),
    ],
)
def test_sampling_follows_the_distribution(settings, temperature, top_p, weights):
    sampler = Sampler(Settings(8, **settings), temperature, top_p, seed=0)
    draws = [sampler.choose(np.log(np.float32([1, 4, 2, 3])), [1]) for _ in range(3000)]
    shares = np.bincount(draws, minlength=4) / len(draws)
    np.testing.assert_allclose(shares, np.divide(weights, sum(weights)), atol=0.03)
    assert list(shares == 0) == [weight == 0 for weight in weights]


def test_a_logit_that_is_not_a_number():
    with pytest.raises(VkpteError, match="gave nan"):
        Sampler(Settings(8), 0, None, None).choose(np.float32([1, np.nan]), [])


@pytest.mark.parametrize(
    ("content", "error", "message"),
    [
        (b"{", FormatError, "damaged object 'generation.json'"),
        (b'{"version": 3, "context": 8}', UnsupportedError, "version 3"),
        (b'{"version": 1, "context": "8"}', FormatError, "context"),
        (b'{"version": 2, "context": 8, "top_p": NaN}', FormatError, "top_p"),
        (b'{"version": 2, "context": 8, "cache": {"new": 1}}', FormatError, "new"),
    ],
)
def test_damaged_settings(content, error, message):
    with pytest.raises(error, match=message):
        Settings.from_bytes(content, "test")
