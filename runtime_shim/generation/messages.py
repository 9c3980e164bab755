"""A conversation's messages. The content of one is text, a list of text parts, or absent."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from serialization import InputError

Message = Mapping[str, Any]
Messages = Sequence[Message]

REASONING = "reasoning_content", "thinking", "reasoning"
"""The keys under which clients send an assistant's thinking. Templates read the first two."""


def check_messages(messages: Any) -> None:
    if not isinstance(messages, Sequence) or not messages or not all(map(_is_turn, messages)):
        raise InputError("give a string, or a list of dicts with a 'role' and a 'content' text")
    for content in (turn.get("content") for turn in messages):
        for part in content if isinstance(content, list) else ():
            kind = part.get("type") if isinstance(part, Mapping) else type(part).__name__
            if kind != "text" or not isinstance(part.get("text"), str):
                raise InputError(
                    f"a message has a part of the type {kind!r:.40}; this model reads only parts "
                    'such as {"type": "text", "text": "Hello"}'
                )


def normalised(turn: Message) -> Message:
    """The message as transformers hands it to a template, which may ask whether a key is there."""
    given = {key: value for key, value in turn.items() if value is not None}
    reasoning = next((given[key] for key in REASONING if key in given), None)
    if reasoning is not None:
        given["reasoning_content"] = reasoning
        given.setdefault("thinking", reasoning)
    return given


def _is_turn(turn: Any) -> bool:
    if not isinstance(turn, Mapping) or not isinstance(turn.get("role"), str):
        return False
    content = turn.get("content")
    return isinstance(content, str | list) or (content is None and bool(turn.get("tool_calls")))


def texts_of(turn: Message) -> list[str]:
    content = turn.get("content") or []
    return [content] if isinstance(content, str) else [part["text"] for part in content]


def as_text(turn: Message) -> Message:
    """The message with its parts joined into one string."""
    return {**turn, "content": "".join(texts_of(turn))} if "content" in turn else turn


def as_parts(turn: Message) -> Message:
    """The message with a list of parts in place of a string."""
    content = turn.get("content")
    if not isinstance(content, str):
        return turn
    return {**turn, "content": [{"type": "text", "text": content}]}


def size_of(messages: Messages) -> int:
    """In characters."""
    calls = [turn["tool_calls"] for turn in messages if turn.get("tool_calls")]
    texts = [text for turn in messages for text in (turn["role"], *texts_of(turn))]
    return sum(map(len, texts)) + sum(len(json.dumps(call, default=str)) for call in calls)
