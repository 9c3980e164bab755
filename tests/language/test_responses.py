"""Reasoning and tool calls, against transformers' `parse_response`."""

import json

import pytest

from runtime_shim.generation.responses import ResponseReader, ResponseTemplate
from serialization import FormatError
from tests.language import tiny

TOKENIZER = tiny.tokenizer()
TOKENIZER.add_special_tokens({"extra_special_tokens": ["<think>", "</think>", "<call>", "</call>"]})
PROMPT = "<|start|>user\nHi<|end|><|start|>assistant\n"
AS_FUNCTION = {"type": "function", "function": "{content}"}
NAMED = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}
EACH = {"type": "function", "function": {"name": "{name}", "arguments": "{arguments}"}}
TYPES = {"n": "integer", "x": "number", "on": ["null", "boolean"], "s": "string", "l": "array"}
PROPERTIES = {name: {"type": kind} for name, kind in TYPES.items()}
TOOLS = [{"type": "function", "function": {"name": "f", "parameters": {"properties": PROPERTIES}}}]


def template(**calls):
    calls = ({} if "open_pattern" in calls else {"open": "<call>"}) | calls
    return {
        "defaults": {"role": "assistant"},
        "start_anchor": "<|start|>assistant\n",
        "fields": {
            "thinking": {"open": "<think>", "close": "</think>"},
            "tool_calls": {"close": "</call>", "repeats": True, **calls},
            "content": {"close": ["<|end|>", "<|start|>"], "repeats": True, "join": " "},
        },
    }


IN_JSON = template(content="json", transform=AS_FUNCTION)
BY_NAME = {"open_pattern": r"<call>(?<name>\w+)\s", "transform": NAMED}
TAGS = {"tag_pattern": r"<(?P<key>\w+)>(?P<value>.*?)</>", "merge_duplicates": True}
CASES = {
    "json": (
        IN_JSON,
        '<think> Hm, é. </think>\nOne <call>{"name": "f", "arguments": {"n": "7", "s": "8"}}</call>'
        'two.<call>{"name": "g", "arguments": {"n": "7"}}</call><|end|>',
    ),
    "cut in its thinking": (IN_JSON, "<think>Well, <call> is"),
    "plain": (IN_JSON, " Hello. <|end|>"),
    "tags": (
        template(**BY_NAME, content="xml-inline", content_args=TAGS),
        "<call>f <n>1</><n>2.0</><x>1e3</><on>False</><s>3</><l>[1]</><z>4</></call><|end|>",
    ),
    "lines": (
        template(**BY_NAME, content="kv-lines", content_args={"value_parser": {"name": "text"}}),
        "<call>f\nn: x\nx : 2.0\non: None\nnothing\ns: a: b</call>",
    ),
    "a dialect": (
        template(
            **BY_NAME,
            content="json",
            content_args={"unquoted_keys": True, "string_delims": [["«", "»"]]},
        ),
        '<call>f {s:«a "b", c: d», l: [{k: "e, f: g"}, 2]}</call>',
    ),
    "python": (
        template(content="python-call-list", transform=EACH, transform_each=True, repeats=False),
        """<call>[f(n=1, s='it\\'s "(x=1)"\\n', l=[True, None, {'a': -1e-2}]), my-g.h()]</call>""",
    ),
}


def encode(text):
    return TOKENIZER.encode(text, add_special_tokens=False)


def reader_of(spec, ids, prompt=PROMPT, stop=()):
    compiled = ResponseTemplate(json.dumps(spec).encode(), TOKENIZER.backend_tokenizer, "test")
    reader, growing = ResponseReader(compiled, encode(prompt), TOOLS, stop), []
    for token in ids:
        reader.push(token)
        growing.append(reader.parts("", is_whole=False))
    return reader.parts("all of it", is_whole=True), growing


def assert_like_transformers(spec, ids, prompt=PROMPT):
    wanted = TOKENIZER.parse_response(ids, spec, prefix=encode(prompt), tools=TOOLS)
    parts, growing = reader_of(spec, ids, prompt)
    assert not parts.parse_error
    assert (parts.content, parts.reasoning) == (
        wanted.get("content", ""),
        wanted.get("thinking", ""),
    )
    assert json.dumps(parts.tool_calls) == json.dumps(wanted.get("tool_calls", []))
    for each in growing:
        assert parts.content.startswith(each.content) and parts.reasoning.startswith(each.reasoning)
    return parts


@pytest.mark.parametrize("name", CASES)
def test_each_format(name):
    parts = assert_like_transformers(CASES[name][0], encode(CASES[name][1]))
    assert bool(parts.tool_calls) == ("</call>" in CASES[name][1])


def test_the_chat_template_may_open_the_thinking():
    parts = assert_like_transformers(IN_JSON, encode("So.</think>Yes"), PROMPT * 2 + "<think>")
    assert parts[:2] == ("Yes", "So.")


def test_a_marker_that_is_spelled_out_is_text():
    ids = [token for letter in "Say <call> or <|end|>." for token in encode(letter)]
    assert assert_like_transformers(IN_JSON, ids).content == "Say <call> or <|end|>."


def test_a_stop_string_is_not_in_the_content():
    parts, growing = reader_of(IN_JSON, encode("one two"), stop=["e tw"])
    assert {parts.content, *(each.content for each in growing)} == {"", "o", "on"}


def test_a_broken_call_leaves_the_text_and_says_why():
    parts, _ = reader_of(IN_JSON, encode('<call>{"name": '))
    assert (parts.content, list(parts.tool_calls)) == ("all of it", [])
    assert "does not suit" in parts.parse_error


def test_a_pattern_cannot_run_for_ever(monkeypatch):
    monkeypatch.setattr("runtime_shim.generation.responses.MAX_MATCH_SECONDS", 0.001)
    parts, _ = reader_of(template(open_pattern=r"(a|aa)+\1{2}(?<!a)"), encode("a" * 60))
    assert "timed out" in parts.parse_error


@pytest.mark.parametrize(
    "spec",
    [
        [],
        IN_JSON | {"version": 2},
        IN_JSON | {"start_anchor": None},
        *(template(**f) for f in ({"content": "yaml"}, {"open": ""}, {"open_pattern": "("})),
        template(open_pattern="(a{9999}){9999}"),
    ],
)
def test_a_damaged_template_is_refused(spec):
    with pytest.raises(FormatError, match="cannot use the response template"):
        reader_of(spec, [])
