"""A small OpenAI-compatible chat server: `python examples/chat_server.py chat.pte`.

It listens on this machine only. Point a client at http://127.0.0.1:8000/v1. Reasoning and tool
calls come back in their own fields if the checkpoint says how to find them, and else as its text.
"""

import argparse
import contextlib
import json
import select
import socket
import threading
import time
import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

from runtime_shim.generation import Generator, Reply
from serialization import FormatError, InputError, UnsupportedError, VkpteError

Json = dict[str, Any]

MAX_REQUEST_BYTES = 1 << 24
MAX_REPLIES = 4  # Each has a cache while it is under way. Further requests wait.
OPTIONS = {"temperature", "top_p", "top_k", "min_p", "repetition_penalty", "seed", "stop"}
OPTIONS |= {"max_tokens", "chat_template_kwargs"}
# These fields are taken at the values that ask for nothing, which clients send unasked.
DEFAULTS: Json = {"n": 1, "presence_penalty": 0, "frequency_penalty": 0, "logit_bias": {}}
DEFAULTS |= {"logprobs": False, "top_logprobs": 0, "store": False, "modalities": ["text"]}
# These say who is asking, or how to bill, and change no reply.
IGNORED = {"model", "user", "metadata", "service_tier", "safety_identifier", "prompt_cache_key"}
# What taking apart a request of the wrong shape raises.
MALFORMED = ValueError, TypeError, LookupError, AttributeError, RecursionError, OverflowError


@dataclass
class Job:
    reply: Reply
    streams: bool
    streams_usage: bool
    is_call: bool
    """Whether `tool_choice` holds the reply to one tool call, as JSON."""
    most_calls: int | None

    def message(self) -> Json:
        """The reply so far."""
        reply, done = self.reply, self.reply.completion
        content, calls = "" if self.is_call else reply.content, reply.tool_calls
        if self.is_call and done and done.stop == "end":
            calls = [{"function": json.loads(done.text)}]
        calls = [as_openai(call.get("function", call)) for call in calls[: self.most_calls]]
        return {"reasoning_content": reply.reasoning, "content": content, "tool_calls": calls}

    def ending(self, message: Json) -> tuple[str, Json]:
        """The finish reason, and the usage."""
        done = self.reply.completion
        assert done
        usage: Json = {"prompt_tokens": done.prompt_tokens, "completion_tokens": len(done.tokens)}
        usage["total_tokens"] = sum(usage.values())
        usage["prompt_tokens_details"] = {"cached_tokens": done.cached_tokens}
        if done.stop not in ("end", "stop_string"):
            return "length", usage
        return "tool_calls" if message["tool_calls"] else "stop", usage


def as_openai(call: Json) -> Json:
    arguments = call.get("arguments", call.get("parameters", {}))
    text = arguments if isinstance(arguments, str) else json.dumps(arguments)
    function = {"name": call.get("name"), "arguments": text}
    return {"id": f"call_{uuid.uuid4().hex[:24]}", "type": "function", "function": function}


def start_job(generator: Generator, request: Any) -> Job:
    """A field that would have no effect is refused."""
    if not isinstance(request, dict):
        raise InputError("the request must be a JSON object")
    fields = {
        name: value
        for name, value in request.items()
        if value not in (None, DEFAULTS.get(name)) and name not in IGNORED
    }
    messages = [for_template(turn) for turn in fields.pop("messages", [])]
    streams, streams_usage = fields.pop("stream", False), fields.pop("stream_options", {})
    most_calls = None if fields.pop("parallel_tool_calls", True) else 1
    tools, choice = fields.pop("tools", []), fields.pop("tool_choice", "auto")
    schema = format_schema(fields.pop("response_format", {"type": "text"}))
    if is_call := choice not in ("auto", "none"):
        schema = call_schema(tools, choice)
    if tools and choice != "none":
        fields["chat_template_kwargs"] = fields.get("chat_template_kwargs", {}) | {"tools": tools}
    if "max_completion_tokens" in fields:
        fields["max_tokens"] = fields.pop("max_completion_tokens")
    if unknown := fields.keys() - OPTIONS:
        raise InputError(f"this server does not support {', '.join(sorted(unknown)):.200}")
    reply = generator.stream(messages, schema=schema, **fields)
    return Job(reply, streams, streams_usage.get("include_usage"), is_call, most_calls)


def for_template(turn: Json) -> Json:
    """Clients send a call's arguments as a string, and templates take an object."""
    parts = content if isinstance(content := turn.get("content"), list) else []
    # Such a part can name a file on this machine, which is not for a client to read.
    if any(part.get("type") == "image" for part in parts):
        raise InputError("give an image as an image_url part with a data: URL")
    for function in (call["function"] for call in turn.get("tool_calls") or ()):
        if isinstance(function.get("arguments"), str):
            function["arguments"] = json.loads(function["arguments"] or "{}")
    return turn | {"role": "system"} if turn.get("role") == "developer" else turn


def format_schema(wanted: Json) -> Json | None:
    if wanted["type"] == "json_schema":
        return dict(wanted["json_schema"].get("schema", {}))
    return {"text": None, "json_object": {"type": "object"}}[wanted["type"]]


def call_schema(tools: list[Json], choice: Any) -> Json:
    """For a call of any of the tools, or of the one that `choice` names."""
    functions = [tool["function"] for tool in tools]
    if choice != "required":
        functions = [each for each in functions if each["name"] == choice["function"]["name"]]
    if not functions:
        raise InputError("tool_choice asks for a tool that is not among the tools")
    calls = []
    for number, function in enumerate(functions):
        # With an id of its own, its references still start from its own root.
        arguments = {"type": "object", "additionalProperties": False, "$id": f"urn:tool:{number}"}
        arguments |= function.get("parameters") or {}
        properties = {"name": {"const": function["name"]}, "arguments": arguments}
        closed = {"required": list(properties), "additionalProperties": False}
        calls.append({"type": "object", "properties": properties, **closed})
    return {"anyOf": calls}


class ChatServer(ThreadingHTTPServer):
    def __init__(self, generator: Generator, name: str, port: int) -> None:
        super().__init__(("127.0.0.1", port), ChatHandler)
        self.generator, self.model = generator, name
        self.places = threading.Semaphore(MAX_REPLIES)


class ChatHandler(BaseHTTPRequestHandler):
    server: ChatServer
    timeout = 60  # For a client that stops sending, or reading.

    def do_GET(self) -> None:
        if self.path != "/v1/models":
            return self.refuse(404, "there is no such path")
        model = {"id": self.server.model, "object": "model", "created": 0, "owned_by": "user"}
        return self.answer(200, {"object": "list", "data": [model]})

    def do_POST(self) -> None:
        if self.path != "/v1/chat/completions":
            return self.refuse(404, "there is no such path")
        try:
            if not 0 <= (size := int(self.headers.get("Content-Length", 0))) <= MAX_REQUEST_BYTES:
                return self.refuse(413, f"a request may have {MAX_REQUEST_BYTES:,} bytes")
            job = start_job(self.server.generator, json.loads(self.rfile.read(size)))
        except VkpteError as error:
            return self.refuse(status_of(error), str(error))
        except MALFORMED as error:
            return self.refuse(400, f"the request is malformed: {error!r:.200}")
        head = {"id": uuid.uuid4().hex, "created": int(time.time()), "model": self.server.model}
        with self.server.places, contextlib.closing(job.reply), contextlib.suppress(OSError):
            (self.stream if job.streams else self.complete)(job, head)

    def complete(self, job: Job, head: Json) -> None:
        try:
            for _ in self.steps(job):
                pass
        except VkpteError as error:
            return self.refuse(status_of(error), str(error))
        reason, usage = job.ending(message := job.message())
        filled = {name: value for name, value in message.items() if value}
        shown = {"role": "assistant", "content": None if message["tool_calls"] else "", **filled}
        body = {"choices": [{"index": 0, "message": shown, "finish_reason": reason}]}
        return self.answer(200, head | {"object": "chat.completion", "usage": usage} | body)

    def stream(self, job: Job, head: Json) -> None:
        head, sent = head | {"object": "chat.completion.chunk"}, {}

        def send(delta: Json, reason: str | None = None) -> None:
            self.event(head | {"choices": [{"index": 0, "delta": delta, "finish_reason": reason}]})

        def send_growth(message: Json) -> None:
            for name in "reasoning_content", "content":
                if (new := message[name]) and new != (old := sent.get(name, "")):
                    send({name: new.removeprefix(old)})
                    sent[name] = new

        self.begin(200, "text/event-stream")
        send({"role": "assistant"})
        try:
            for _ in self.steps(job):
                send_growth(job.message())
        except VkpteError as error:
            return self.event(error_body(status_of(error), str(error)))
        send_growth(message := job.message())
        if calls := [call | {"index": at} for at, call in enumerate(message["tool_calls"])]:
            send({"tool_calls": calls})
        reason, usage = job.ending(message)
        send({}, reason)
        if job.streams_usage:
            self.event(head | {"choices": [], "usage": usage})
        self.wfile.write(b"data: [DONE]\n\n")

    def steps(self, job: Job) -> Iterator[None]:
        """Computes the reply piece by piece, for as long as the client waits for it."""
        while job.reply.completion is None:
            is_readable = select.select([self.connection], [], [], 0)[0]
            if is_readable and not self.connection.recv(1, socket.MSG_PEEK):
                raise ConnectionResetError("the client has gone")
            next(job.reply, None)
            yield

    def event(self, body: Json) -> None:
        self.wfile.write(f"data: {json.dumps(body)}\n\n".encode())

    def refuse(self, status: int, message: str) -> None:
        self.answer(status, error_body(status, message))

    def answer(self, status: int, body: Json) -> None:
        self.begin(status, "application/json")
        self.wfile.write(json.dumps(body).encode())

    def begin(self, status: int, content_type: str) -> None:
        self.send_response(status)
        self.send_header("Content-Type", content_type)
        self.end_headers()


def status_of(error: VkpteError) -> int:
    return 400 if isinstance(error, InputError | UnsupportedError | FormatError) else 500


def error_body(status: int, message: str) -> Json:
    kind = "invalid_request_error" if status < 500 else "server_error"
    return {"error": {"message": message, "type": kind}}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("--port", type=int, default=8000, help="0 takes any free one")
    args = parser.parse_args()
    with Generator(args.file) as model, ChatServer(model, args.file.stem, args.port) as server:
        print(f"http://127.0.0.1:{server.server_port}/v1", flush=True)
        server.serve_forever()


if __name__ == "__main__":
    main()
