"""A conversation's messages. The content of one is text, a list of parts, or absent."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from serialization import InputError

Message = Mapping[str, Any]
Messages = Sequence[Message]

REASONING = "reasoning_content", "thinking", "reasoning"
"""The keys under which clients send an assistant's thinking. Templates read the first two."""


_IMAGES = "image", "image_url"


def check_messages(messages: Any, takes_images: bool = False) -> None:
    if not isinstance(messages, Sequence) or not messages or not all(map(_is_turn, messages)):
        raise InputError("give a string, or a list of dicts with a 'role' and a 'content' text")
    for content in (turn.get("content") for turn in messages):
        for part in content if isinstance(content, list) else ():
            kind = part.get("type") if isinstance(part, Mapping) else type(part).__name__
            if takes_images and kind in _IMAGES:
                continue
            if kind != "text" or not isinstance(part.get("text"), str):
                raise InputError(
                    f"a message has a part of the type {kind!r:.40}; this model reads only parts "
                    'such as {"type": "text", "text": "Hello"}'
                    + ' and {"type": "image", "image": "cat.jpg"}'
                    * takes_images
                )


def normalised(turn: Message) -> Message:
    """The message as transformers hands it to a template, which may ask whether a key is there."""
    given = {key: value for key, value in turn.items() if value is not None}
    reasoning = next((given[key] for key in REASONING if key in given), None)
    if reasoning is not None:
        given["reasoning_content"] = reasoning
        given.setdefault("thinking", reasoning)
    return given


def split_images(messages: Messages) -> tuple[Messages, list[Mapping[str, Any]]]:
    """The messages with bare image parts, as templates read them, and the parts as they came."""
    turns, images = list(messages), []
    for at, turn in enumerate(turns):
        if isinstance(content := turn.get("content"), list):
            images += [part for part in content if part["type"] in _IMAGES]
            parts = [{"type": "image"} if part["type"] in _IMAGES else part for part in content]
            turns[at] = {**turn, "content": parts}
    return turns, images


def has_images(turn: Message) -> bool:
    content = turn.get("content")
    return isinstance(content, list) and any(part["type"] in _IMAGES for part in content)


def _is_turn(turn: Any) -> bool:
    if not isinstance(turn, Mapping) or not isinstance(turn.get("role"), str):
        return False
    content = turn.get("content")
    return isinstance(content, str | list) or (content is None and bool(turn.get("tool_calls")))


def texts_of(turn: Message) -> list[str]:
    content = turn.get("content") or []
    if isinstance(content, str):
        return [content]
    return [part["text"] for part in content if part["type"] == "text"]


def with_texts_joined(turn: Message) -> Message:
    """The message with each run of text parts as one."""
    parts: list[Any] = []
    for part in turn["content"]:
        if parts and parts[-1]["type"] == part["type"] == "text":
            part = {"type": "text", "text": parts.pop()["text"] + part["text"]}
        parts.append(part)
    return {**turn, "content": parts}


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
