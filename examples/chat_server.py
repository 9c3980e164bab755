"""A small OpenAI-compatible chat server: `python examples/chat_server.py chat.pte`.

It listens on this machine only. Point a client at http://127.0.0.1:8000/v1. A model's tool calls
come back as its own text, since each family spells them differently.
"""

import argparse
import json
import time
import uuid
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

from runtime_shim.generation import Generator, Reply
from serialization import InputError, VkpteError

MAX_REQUEST_BYTES = 1 << 24
OPTIONS = {"temperature", "top_p", "top_k", "min_p", "repetition_penalty", "seed", "stop"}
OPTIONS |= {"max_tokens", "chat_template_kwargs"}


def start_reply(generator: Generator, request: Any) -> tuple[Reply, bool]:
    """The reply, and whether to stream it. A field that would have no effect is refused."""
    if not isinstance(request, dict):
        raise InputError("the request must be a JSON object")
    options = {name: value for name, value in request.items() if value is not None}
    options.pop("model", None)
    messages, streams = options.pop("messages", []), options.pop("stream", False)
    if "max_completion_tokens" in options:
        options["max_tokens"] = options.pop("max_completion_tokens")
    if "tools" in options:
        variables = dict(options.get("chat_template_kwargs", {}))
        options["chat_template_kwargs"] = variables | {"tools": options.pop("tools")}
    if unknown := options.keys() - OPTIONS:
        raise InputError(f"this server does not support {', '.join(sorted(unknown))}")
    for content in (turn.get("content") for turn in messages if isinstance(turn, dict)):
        parts = content if isinstance(content, list) else []
        # Such a part can name a file on this machine, which is not for a client to read.
        if any(isinstance(part, dict) and part.get("type") == "image" for part in parts):
            raise InputError("give an image as an image_url part with a data: URL")
    return generator.stream(messages, **options), streams


def ending(reply: Reply) -> tuple[str, dict[str, int]]:
    done = reply.completion
    assert done
    usage = {"prompt_tokens": done.prompt_tokens, "completion_tokens": len(done.tokens)}
    reason = "stop" if done.stop in ("end", "stop_string") else "length"
    return reason, usage | {"total_tokens": sum(usage.values())}


class ChatServer(ThreadingHTTPServer):
    def __init__(self, generator: Generator, name: str, port: int) -> None:
        super().__init__(("127.0.0.1", port), ChatHandler)
        self.generator, self.model = generator, name


class ChatHandler(BaseHTTPRequestHandler):
    server: ChatServer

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
            reply, streams = start_reply(self.server.generator, json.loads(self.rfile.read(size)))
            text = "" if streams else "".join(reply)
        except (VkpteError, ValueError, TypeError) as error:
            return self.refuse(400, str(error))
        head = {"id": uuid.uuid4().hex, "created": int(time.time()), "model": self.server.model}
        if streams:
            return self.stream(reply, head | {"object": "chat.completion.chunk"})
        reason, usage = ending(reply)
        choice = {"index": 0, "message": {"role": "assistant", "content": text}}
        body = {"choices": [choice | {"finish_reason": reason}], "usage": usage}
        return self.answer(200, head | {"object": "chat.completion"} | body)

    def stream(self, reply: Reply, head: dict[str, Any]) -> None:
        def send(delta: dict[str, str], reason: str | None = None) -> None:
            chunk = head | {"choices": [{"index": 0, "delta": delta, "finish_reason": reason}]}
            self.wfile.write(f"data: {json.dumps(chunk)}\n\n".encode())

        self.begin(200, "text/event-stream")
        send({"role": "assistant"})
        for piece in reply:
            send({"content": piece})
        send({}, ending(reply)[0])
        self.wfile.write(b"data: [DONE]\n\n")

    def refuse(self, status: int, message: str) -> None:
        self.answer(status, {"error": {"message": message, "type": "invalid_request_error"}})

    def answer(self, status: int, body: dict[str, Any]) -> None:
        self.begin(status, "application/json")
        self.wfile.write(json.dumps(body).encode())

    def begin(self, status: int, content_type: str) -> None:
        self.send_response(status)
        self.send_header("Content-Type", content_type)
        self.end_headers()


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
