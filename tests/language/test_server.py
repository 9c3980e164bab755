"""The example server, with the `openai` client."""

import http.client
import json
import runpy
import threading
from pathlib import Path

import jsonschema
import openai
import pytest

from runtime_shim.generation import Generator
from runtime_shim.generation.sampling import Sampler
from tests.language import tiny
from vkpte.causal import export_causal

SERVER = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "chat_server.py"))
TEMPLATE = (
    "{{ tools | map(attribute='function.name') | join if tools }}{% for m in messages %}"
    "{{ m.role[0] }}{{ m.content }}{% for c in m.tool_calls %}{{ c.function.arguments.n + 1 }}"
    "{% endfor %}{% endfor %}<|start|>"
)
CALLS = {"open": "<call>", "close": "</call>", "repeats": True, "content": "json"}
RESPONSES = {
    "start_anchor": "<|start|>",
    "fields": {
        "thinking": {"open": "<think>", "close": "</think>"},
        "tool_calls": CALLS | {"transform": {"type": "function", "function": "{content}"}},
        "content": {"close": "<|end|>"},
    },
}
NUMBER = {"type": "integer", "minimum": 0, "maximum": 99}
PARAMETERS = {"type": "object", "properties": {"n": {"$ref": "#/$defs/n"}}, "required": ["n"]}
PARAMETERS |= {"$defs": {"n": NUMBER}, "additionalProperties": False}
TOOLS = [{"type": "function", "function": {"name": n, "parameters": PARAMETERS}} for n in "fg"]
HELLO = {"model": "m", "messages": [{"role": "user", "content": "Hi"}]}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    tokenizer, path = tiny.tokenizer(), tmp_path_factory.mktemp("server") / "m.pte"
    tokenizer.chat_template, tokenizer.response_template = TEMPLATE, RESPONSES
    export_causal(tiny.model(num_hidden_layers=1), tokenizer, path, max_context=128, forward=False)
    with Generator(path) as generator, SERVER["ChatServer"](generator, "m", 0) as served:
        threading.Thread(target=served.serve_forever, args=[0.01], daemon=True).start()
        yield served
        served.shutdown()


@pytest.fixture(scope="module")
def chat(server):
    url, direct = (
        f"http://127.0.0.1:{server.server_port}/v1",
        openai.DefaultHttpxClient(trust_env=False),
    )
    return openai.OpenAI(
        base_url=url, api_key="none", http_client=direct, max_retries=0
    ).chat.completions


def dictate(monkeypatch, text):
    """The model writes this text next."""
    tokens = iter([*tiny.tokenizer().encode(text), tiny.END])
    monkeypatch.setattr(Sampler, "choose", lambda *_: next(tokens))


def post(server, body):
    link = http.client.HTTPConnection("127.0.0.1", server.server_port)
    link.request("POST", "/v1/chat/completions", body)
    return link


def test_reasoning_and_tool_calls_go_there_and_back(chat, monkeypatch):
    text = '<think>Hm <c.</think>So <b> <call>{"name": "f", "arguments": {"n": 7}}</call>'
    defaults = {"n": 1, "presence_penalty": 0.0, "logprobs": False, "user": "me", "stop": None}
    request = HELLO | defaults | {"tools": TOOLS, "tool_choice": "auto"}
    dictate(monkeypatch, text)
    whole = chat.create(**request)
    dictate(monkeypatch, text)
    with chat.stream(**request, stream_options={"include_usage": True}) as stream:
        assert sum(event.type == "content.delta" for event in stream) > 2
        streamed = stream.get_final_completion()
    for each in whole, streamed:
        message, (call,) = each.choices[0].message, each.choices[0].message.tool_calls
        assert (message.reasoning_content, message.content) == ("Hm <c.", "So <b>")
        assert (call.function.name, call.function.arguments) == ("f", '{"n": 7}')
        assert each.choices[0].finish_reason == "tool_calls"
        assert (each.usage.prompt_tokens, each.usage.completion_tokens) == (6, len(text) + 1)

    result = {"role": "tool", "tool_call_id": call.id, "content": "!"}
    messages = [*HELLO["messages"], whole.choices[0].message, result]
    dictate(monkeypatch, "Yes")
    last = chat.create(model="m", messages=messages, tools=TOOLS, tool_choice="none")
    assert last.usage.prompt_tokens == len("uHiaSo <b>8t!") + 1
    assert (last.choices[0].message.content, last.choices[0].finish_reason) == ("Yes", "stop")


def test_a_demanded_call_or_format_is_valid(chat):
    for choice, names in ("required", "fg"), ({"type": "function", "function": {"name": "g"}}, "g"):
        (call,) = (
            chat.create(**HELLO, tools=TOOLS, tool_choice=choice).choices[0].message.tool_calls
        )
        assert call.function.name in names
        jsonschema.validate(json.loads(call.function.arguments), PARAMETERS)
    wanted = {"type": "json_schema", "json_schema": {"name": "n", "schema": PARAMETERS}}
    text = chat.create(**HELLO, response_format=wanted).choices[0].message.content
    jsonschema.validate(json.loads(text), PARAMETERS)


@pytest.mark.parametrize(
    "change",
    [
        *("[" * 100_000, "", "[]"),
        *({"temperature": 10**400}, {"n": 2}, {"messages": [1]}, {"messages": None}),
        *({"tool_choice": "required"}, {"tool_choice": 1, "tools": TOOLS}, {"stream_options": 1}),
        *({"response_format": {"type": "xml"}}, {"chat_template_kwargs": 1, "tools": TOOLS}),
        {"messages": [{"role": "assistant", "tool_calls": [{"function": {"arguments": "{"}}]}]},
    ],
    ids=lambda change: f"{change!r:.30}",
)
def test_bad_input_gets_a_400(server, change):
    response = post(
        server, change if isinstance(change, str) else json.dumps(HELLO | change)
    ).getresponse()
    assert response.status == 400
    assert json.load(response)["error"]["message"]


@pytest.mark.parametrize("streams", [False, True])
def test_nothing_is_computed_for_a_client_that_has_gone(server, streams, monkeypatch):
    begun, gone, steps = threading.Event(), threading.Event(), []

    def choose(*_):
        begun.set()
        steps.append(gone.wait(30))
        return tiny.tokenizer().encode("a")[0]

    monkeypatch.setattr(Sampler, "choose", choose)
    link = post(server, json.dumps(HELLO | {"stream": streams, "max_tokens": 100}))
    assert begun.wait(30)
    link.close()
    gone.set()
    for _ in range(SERVER["MAX_REPLIES"]):  # All places are free once the reply has ended.
        assert server.places.acquire(timeout=30)
    server.places.release(SERVER["MAX_REPLIES"])
    assert len(steps) < 5
