"""What an application needs of generation: stop strings, options, tools, streams and a server."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import openai
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from runtime_shim.generation import Generator
from runtime_shim.generation.stream import StopFilter
from runtime_shim.generation.text import Codec
from serialization import InputError
from serialization.extras.generation import CHAT_TEMPLATE, TOKENIZER, Settings
from tests.language import tiny

HELLO = [{"role": "user", "content": "Hello"}]
PARTS = [{"type": "text", "text": "Hel"}, {"type": "text", "text": "lo"}]
TOOL = {"type": "function", "function": {"name": "tide", "parameters": {"type": "object"}}}
CALL = {"type": "function", "function": {"name": "tide", "arguments": {"day": 3}}}
WITH_TOOLS = (
    "{% for t in tools or [] %}{{ t | tojson }}{% endfor %}{% for m in messages %}{{ m.role }}:"
    "{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for p in m.content or [] %}[{{ p.text }}]{% endfor %}{% endif %}"
    "{% for c in m.tool_calls or [] %}{{ c.function | tojson }}{% endfor %}{{ eos_token }}"
    "{% endfor %}{% if enable_thinking is false %}(no thoughts){% endif %}"
)


@pytest.fixture(scope="module")
def generator(chat):
    with Generator(chat) as opened:
        yield opened


@given(st.lists(st.text("ab", max_size=3)), st.lists(st.text("ab", min_size=1), max_size=2))
def test_a_stop_string_is_found_across_pieces_and_never_shown(pieces, strings):
    stops = StopFilter(strings)
    shown = "".join(map(stops.push, pieces)) + stops.flush()
    assert "".join(pieces).startswith(shown)
    assert not any(string in shown for string in strings)
    assert stops.stopped == any(string in "".join(pieces) for string in strings)
    rest = "".join(pieces)[len(shown) :]
    assert rest.startswith(tuple(strings)) if stops.stopped else not rest


def test_a_reply_ends_before_a_stop_string(generator):
    whole = generator.generate(HELLO, max_tokens=24).text
    reply = generator.generate(HELLO, max_tokens=24, stop=["never said", whole[5:8]])
    assert (reply.text, reply.stop) == (whole[: whole.index(whole[5:8])], "stop_string")


def test_options_replace_the_models_own(generator):
    model, ids = tiny.model(), tiny.tokenizer().encode("Hello")
    plain = tiny.greedy(model, ids, 30)
    model.generation_config.repetition_penalty = 1.5
    penalised = generator.generate("Hello", raw=True, max_tokens=30, repetition_penalty=1.5)
    assert plain != penalised.tokens == tiny.greedy(model, ids, 30)

    def sampled(**options):
        return generator.generate(
            "Hello", raw=True, max_tokens=30, temperature=2, seed=1, **options
        )

    assert sampled(top_k=1).tokens == sampled(min_p=1).tokens == plain != sampled().tokens


def test_a_logits_processor_acts_as_in_transformers(generator):
    def forbid(ids, logits):
        logits[..., len(np.ravel(ids)) % 2 :: 2] = -np.inf
        return logits

    ids = torch.tensor([tiny.tokenizer().encode("Hello")])
    options = {"attention_mask": torch.ones_like(ids), "logits_processor": [forbid]}
    expected = tiny.model().generate(ids, max_new_tokens=12, **options)[0, ids.shape[1] :]
    reply = generator.generate("Hello", raw=True, max_tokens=12, logits_processor=forbid)
    assert reply.tokens == expected.tolist()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"stop": [""]}, "none empty"),
        ({"top_k": 1.5}, "top-k is 1.5"),
        ({"min_p": 2}, "min-p is 2"),
        ({"repetition_penalty": 0}, "repetition penalty is 0"),
        ({"logits_processor": lambda _, logits: logits[:3]}, "shape"),
        ({"logits_processor": lambda _, logits: logits.fill(-np.inf)}, "left -inf"),
        ({"raw": True, "chat_template_kwargs": {"tools": []}}, "need a chat template"),
        ({"chat_template_kwargs": {"messages": []}}, "named 'messages'"),
    ],
)
def test_bad_options_are_named(options, message, generator):
    with pytest.raises(InputError, match=message):
        generator.generate("Hello", **options)


def test_streams_may_take_turns_or_be_dropped(generator):
    expected = [generator.generate(text, max_tokens=12) for text in ("One", "Two")]
    first, second = (generator.stream(text, max_tokens=12) for text in ("One", "Two"))
    pieces = [next(first), next(second), next(first)]
    assert first.completion is None
    assert generator.generate("Two", max_tokens=12).tokens == expected[1].tokens
    assert "".join([pieces[0], pieces[2], *first]) == expected[0].text
    assert first.completion.tokens == expected[0].tokens


def test_tools_turns_and_parts_are_tokenised_as_by_transformers():
    tokenizer = tiny.tokenizer()
    objects = {TOKENIZER: tokenizer.backend_tokenizer.to_str().encode()}
    settings = Settings(64, special_tokens={"eos_token": tokenizer.eos_token})
    codec = Codec(objects | {CHAT_TEMPLATE: WITH_TOOLS.encode()}, settings, "the test")
    turns = [{"role": "user", "content": PARTS}, {"role": "assistant", "tool_calls": [CALL]}]
    turns += [{"role": "tool", "content": "low"}]
    variables = {"tools": [TOOL], "enable_thinking": False}
    expected = tokenizer.apply_chat_template(turns, chat_template=WITH_TOOLS, **variables)
    assert codec.encode_chat(turns, variables) == expected["input_ids"]
    special = [{"role": "user", "content": [{"type": "text", "text": tokenizer.eos_token}]}]
    assert codec.encode_chat(special).count(tiny.END) == 1
    with pytest.raises(InputError, match="'image_url'"):
        codec.encode_chat([{"role": "user", "content": [{"type": "image_url"}]}])
    codec.close()


def test_parts_are_joined_for_a_template_that_knows_only_text(generator):
    reply = generator.generate([{"role": "user", "content": PARTS}], max_tokens=8)
    assert reply.tokens == generator.generate(HELLO, max_tokens=8).tokens


def test_the_flags(chat, generator, vkpte):
    expected = generator.generate(HELLO, max_tokens=20, repetition_penalty=1.5).text
    flags = ["--max-tokens", 20, "--repetition-penalty", 1.5, "--stop", expected[6:9], "--top-k", 3]
    flags += ["--chat-template-kwargs", json.dumps({"tools": [TOOL]})]
    result = vkpte("generate", chat, "--prompt", "Hello", "--json", *flags)
    assert result.json["text"] == expected[: expected.index(expected[6:9])]
    assert "--top-k has no effect" in result.err
    assert "makes no use of 'tools'" in result.err


def test_the_example_server_with_the_openai_client(chat, generator):
    expected = generator.generate(HELLO, max_tokens=12)
    command = [sys.executable, Path(__file__).parents[2] / "examples" / "chat_server.py", chat]
    with subprocess.Popen([*command, "--port", "0"], stdout=subprocess.PIPE, text=True) as server:
        try:
            url, direct = (
                server.stdout.readline().strip(),
                openai.DefaultHttpxClient(trust_env=False),
            )
            assert url.startswith("http://127.0.0.1:")
            client = openai.OpenAI(base_url=url, api_key="none", http_client=direct)
            (model,) = client.models.list()
            request = {"model": model.id, "messages": HELLO, "max_tokens": 12}
            whole = client.chat.completions.create(**request)
            chunks = [c.choices[0] for c in client.chat.completions.create(**request, stream=True)]
            with pytest.raises(openai.BadRequestError, match="does not support logprobs"):
                client.chat.completions.create(**request, logprobs=True)
        finally:
            server.terminate()
    assert whole.choices[0].message.content == expected.text
    assert whole.usage.prompt_tokens == expected.prompt_tokens
    assert "".join(chunk.delta.content or "" for chunk in chunks) == expected.text
    assert whole.choices[0].finish_reason == chunks[-1].finish_reason == "length"
