"""From prompts to token ids, and from ids back to text as they arrive."""

import re
import secrets
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

from tokenizers import Tokenizer

from runtime_shim.generation.chat_template import ChatTemplate
from serialization import FormatError, InputError
from serialization.generation import CHAT_TEMPLATE, TOKENIZER, Settings

Messages = Sequence[Mapping[str, str]]

# Enough to hold a whole character, and to show a decoder that a word is not the text's first.
_LOOK_BACK = 8


class Codec:
    def __init__(self, objects: Mapping[str, bytes], settings: Settings, origin: str) -> None:
        if TOKENIZER not in objects:
            raise InputError(
                f"{origin} holds no tokenizer; export it with --object {TOKENIZER}=FILE"
            )
        content = objects[TOKENIZER]
        try:
            self.tokenizer = Tokenizer.from_buffer(content)
        except Exception as error:  # The library raises no narrower type.
            raise FormatError(f"{origin}: cannot read the object {TOKENIZER!r}: {error}") from None
        self.tokenizer.no_truncation()
        self.tokenizer.no_padding()
        self._objects, self._settings, self._origin = objects, settings, origin
        self.has_template = CHAT_TEMPLATE in objects

    def encode(self, text: str) -> list[int]:
        return list(self.tokenizer.encode(_checked(text)).ids)

    def encode_chat(self, messages: Messages) -> list[int]:
        """Only the template writes special tokens. A message that spells one out stays text."""
        if not self.has_template:
            raise InputError(f"{self._origin} has no chat template; give the prompt as a string")
        if not isinstance(messages, Sequence) or not messages or not all(map(_is_turn, messages)):
            raise InputError("give a string, or a list of dicts with a 'role' and a 'content' text")
        added = self.tokenizer.get_added_tokens_decoder().values()
        special = "|".join(re.escape(token.content) for token in added if token.special)
        mark = secrets.token_hex(16)

        def marked(text: str) -> str:
            return re.sub(special, rf"{mark}\g<0>{mark}", text) if special else text

        turns = [{**turn, "content": marked(turn["content"])} for turn in messages]
        ids: list[int] = []
        try:
            for index, part in enumerate(_checked(self._template.render(turns)).split(mark)):
                self.tokenizer.encode_special_tokens = index % 2 == 1
                ids += self.tokenizer.encode(part, add_special_tokens=False).ids
        finally:
            self.tokenizer.encode_special_tokens = False
        return ids

    @cached_property
    def _template(self) -> ChatTemplate:
        source = self._objects[CHAT_TEMPLATE]
        return ChatTemplate(source, self._settings.special_tokens, self._origin)


class TextStream:
    """Decodes a short window, so that a step costs the same however long the text is."""

    def __init__(self, tokenizer: Tokenizer, before: Sequence[int]) -> None:
        self._decode = tokenizer.decode
        self._window = list(before[-_LOOK_BACK:])
        self._written = len(self._window)

    def push(self, token: int) -> str:
        """The new text; none while a character is incomplete."""
        self._window.append(token)
        text = self._decode(self._window)
        is_waiting = len(self._window) - self._written < _LOOK_BACK
        return "" if is_waiting and text.endswith("\ufffd") else self.flush()

    def flush(self) -> str:
        window, written = self._window, self._written
        text = str(self._decode(window)[len(self._decode(window[:written])) :])
        # Only what was just written is kept, since it starts on a whole character.
        self._window = window[written:] if text else window[-_LOOK_BACK:]
        self._written = len(self._window)
        return text


def _is_turn(turn: Any) -> bool:
    return isinstance(turn, Mapping) and all(
        isinstance(turn.get(key), str) for key in ("role", "content")
    )


def _checked(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise InputError("the prompt is not valid Unicode; check its encoding") from None
    return text
