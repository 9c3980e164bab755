"""From prompts to token ids."""

import contextlib
import re
import secrets
from collections.abc import Mapping
from typing import Any

from tokenizers import Tokenizer

from runtime_shim.generation.chat_template import MAX_PROMPT_CHARACTERS, ChatTemplate
from runtime_shim.generation.messages import Messages, check_messages, size_of, texts_of, with_texts
from serialization import FormatError, InputError, VkpteError
from serialization.extras.generation import CHAT_TEMPLATE, TOKENIZER, Settings

# Tokenising takes hundreds of bytes for each character, so a prompt that cannot fit is refused
# before that. Real text has about four characters in a token.
_CHARACTERS_PER_TOKEN = 64
_ALWAYS_ALLOWED = 1 << 16


def load_tokenizer(content: bytes, origin: str) -> Tokenizer:
    """A file's tokenizer, which neither cuts nor pads, whatever it was saved with."""
    try:
        tokenizer = Tokenizer.from_str(content.decode("utf-8-sig"))
    except Exception as error:  # The library raises no narrower type.
        raise FormatError(f"{origin}: cannot read the object {TOKENIZER!r}: {error}") from None
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


class Codec:
    """Turns a string or a conversation into token ids, with the file's tokenizer and template."""

    def __init__(self, objects: Mapping[str, bytes], settings: Settings, origin: str) -> None:
        if TOKENIZER not in objects:
            raise InputError(
                f"{origin} holds no tokenizer; export it with --object {TOKENIZER}=FILE"
            )
        self.tokenizer = load_tokenizer(objects[TOKENIZER], origin)
        self._objects, self._settings, self._origin = objects, settings, origin
        self.has_template = CHAT_TEMPLATE in objects
        self._template: ChatTemplate | None = None
        fitting = max(_CHARACTERS_PER_TOKEN * settings.context, _ALWAYS_ALLOWED)
        self.max_characters = min(fitting, MAX_PROMPT_CHARACTERS)

    def encode(self, text: str) -> list[int]:
        self._check_length(len(text))
        return list(self.tokenizer.encode(_checked(text)).ids)

    def encode_chat(self, messages: Messages, variables: Mapping[str, Any] = {}) -> list[int]:
        """Only the template can write special tokens. One spelled out in a message stays text."""
        if not self.has_template:
            raise InputError(f"{self._origin} has no chat template; give the prompt as a string")
        check_messages(messages)
        self._check_length(length := size_of(messages))
        added = self.tokenizer.get_added_tokens_decoder().values()
        special = "|".join(re.escape(token.content) for token in added if token.special)
        mark = secrets.token_hex(16)

        def marked(text: str) -> str:
            return re.sub(special, rf"{mark}\g<0>{mark}", _checked(text)) if special else text

        turns = [with_texts(turn, marked) for turn in messages]
        text = self._render(turns, self.max_characters + size_of(turns) - length, variables)
        ids: list[int] = []
        try:
            for index, part in enumerate(_checked(text).split(mark)):
                self.tokenizer.encode_special_tokens = index % 2 == 1
                ids += self.tokenizer.encode(part, add_special_tokens=False).ids
        finally:
            self.tokenizer.encode_special_tokens = False
        return ids

    def close(self) -> None:
        if self._template:
            self._template.close()

    def _render(self, turns: Messages, limit: int, variables: Mapping[str, Any]) -> str:
        """A template that knows only plain text gets each message's parts joined."""
        if self._template is None:
            source, special = self._objects[CHAT_TEMPLATE], self._settings.special_tokens
            self._template = ChatTemplate(source, special, self._origin)
        if in_parts := [turn for turn in turns if isinstance(turn.get("content"), list)]:
            with contextlib.suppress(VkpteError):
                text = self._template.render(turns, limit, variables)
                has_all = all(part.strip() in text for turn in in_parts for part in texts_of(turn))
                if has_all and "'type': 'text'" not in text:
                    return text
            turns = [{**t, "content": "".join(texts_of(t))} if t in in_parts else t for t in turns]
        return self._template.render(turns, limit, variables)

    def _check_length(self, characters: int) -> None:
        if characters > self.max_characters:
            raise InputError(
                f"the prompt is longer than the {self.max_characters:,} characters that "
                f"{self._origin} takes, with its context of {self._settings.context} tokens; "
                "shorten it"
            )


def _checked(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise InputError("the prompt is not valid Unicode; check its encoding") from None
    return text
