"""From prompts to token ids."""

import contextlib
import re
import secrets
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from tokenizers import Tokenizer

from runtime_shim.generation.chat_template import MAX_PROMPT_CHARACTERS, ChatTemplate
from runtime_shim.generation.messages import (
    REASONING,
    Message,
    Messages,
    as_parts,
    as_text,
    check_messages,
    has_images,
    normalised,
    size_of,
    split_images,
    texts_of,
    with_texts_joined,
)
from runtime_shim.generation.vision import Vision, image_of
from serialization import FormatError, InputError, VkpteError
from serialization.extras.generation import TOKENIZER, Settings, templates_in

# Tokenising takes hundreds of bytes for each character, so a prompt that cannot fit is refused
# before that. Real text has about four characters in a token.
_CHARACTERS_PER_TOKEN = 64
_ALWAYS_ALLOWED = 1 << 16
_TEMPLATE_NAME = "chat_template"
"""The variable that chooses among named templates, as in transformers."""


def load_tokenizer(content: bytes, origin: str) -> Tokenizer:
    """A file's tokenizer, which neither cuts nor pads, whatever it was saved with."""
    try:
        tokenizer = Tokenizer.from_str(content.decode("utf-8-sig"))
    except Exception as error:  # The library raises no narrower type.
        raise FormatError(f"{origin}: cannot read the object {TOKENIZER!r}: {error}") from None
    tokenizer.no_truncation()
    tokenizer.no_padding()
    try:
        with contextlib.suppress(Exception):  # A text's own faults are reported with the text.
            tokenizer.encode("")
            tokenizer.encode("", "")
    except (KeyboardInterrupt, SystemExit):
        raise
    except BaseException as error:  # The library panics if a template names an unknown token.
        raise FormatError(f"{origin}: the object {TOKENIZER!r} is damaged: {error}") from None
    return tokenizer


def hidden_tokens(tokenizer: Tokenizer, settings: Settings) -> set[int]:
    """The special tokens that a reply's text leaves out.

    A decoder-only model loses only those that open, end or pad a text, so its markers for thinking
    and tool calls stay. An encoder-decoder loses all, as in transformers' pipelines.
    """
    framing = {settings.special_tokens.get(f"{role}_token") for role in ("bos", "eos", "pad")}
    return {
        id
        for id, text in _special_tokens(tokenizer).items()
        if settings.start_tokens or id in settings.stop_tokens or text in framing
    }


def _special_tokens(tokenizer: Tokenizer) -> dict[int, str]:
    added = tokenizer.get_added_tokens_decoder()
    return {id: token.content for id, token in added.items() if token.special}


class _Escaper:
    """Puts a random mark around special tokens that are spelled out, so that they stay text."""

    def __init__(self, special: Mapping[int, str], hidden: Collection[int]) -> None:
        self.mark = secrets.token_hex(16)
        self._special = _any_of(special.values())
        self._hidden = _any_of(special[id] for id in hidden)

    def message(self, turn: Message) -> Message:
        """An assistant's own words keep the markers that a reply's text keeps."""
        own = ("content", *REASONING) if turn["role"] == "assistant" else ()
        texts = texts_of(turn)
        whole, *apart = (len(self._special.findall(text)) for text in ("".join(texts), *texts))
        if whole > sum(apart):  # Two parts spell a token once the template has joined them.
            turn = with_texts_joined(turn)
        return {
            key: self.data(value, self._hidden if key in own else None)
            for key, value in turn.items()
        }

    def data(self, value: Any, tokens: re.Pattern[str] | None = None) -> Any:
        """Escapes these tokens, or else all, in every string that the value holds."""
        if isinstance(value, str):
            return (tokens or self._special).sub(rf"{self.mark}\g<0>{self.mark}", _checked(value))
        if isinstance(value, Mapping):
            return {self.data(key, tokens): self.data(item, tokens) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.data(item, tokens) for item in value]
        return value


def _any_of(texts: Iterable[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, texts)) or "(?!)")


class Codec:
    """Turns a string or a conversation into token ids, with the file's tokenizer and template."""

    def __init__(
        self,
        objects: Mapping[str, bytes],
        settings: Settings,
        origin: str,
        vision: Vision | None = None,
    ) -> None:
        if TOKENIZER not in objects:
            raise InputError(
                f"{origin} holds no tokenizer; export it with --object {TOKENIZER}=FILE"
            )
        self.tokenizer = load_tokenizer(objects[TOKENIZER], origin)
        self._objects, self._settings, self._origin = objects, settings, origin
        self._hidden, self._vision = hidden_tokens(self.tokenizer, settings), vision
        self._template_objects = templates_in(objects)
        self.has_template = bool(self._template_objects)
        self._templates: dict[str, ChatTemplate] = {}
        fitting = max(_CHARACTERS_PER_TOKEN * settings.context, _ALWAYS_ALLOWED)
        self.max_characters = min(fitting, MAX_PROMPT_CHARACTERS)

    def encode(self, text: str) -> list[int]:
        self._check_length(len(text))
        return list(self.tokenizer.encode(_checked(text)).ids)

    def decode(self, tokens: Iterable[int]) -> str:
        shown = [token for token in tokens if token not in self._hidden]
        return str(self.tokenizer.decode(shown, skip_special_tokens=False))

    def encode_chat(self, messages: Messages, variables: Mapping[str, Any] = {}) -> list[int]:
        """Only the template and the assistant write special tokens. Anyone else's stay text."""
        if not self.has_template:
            raise InputError(f"{self._origin} has no chat template; give the prompt as a string")
        if not isinstance(variables, Mapping):
            raise InputError(f"template variables must be a dict, not a {type(variables).__name__}")
        check_messages(messages, takes_images=self._vision is not None)
        messages, images = split_images(messages)
        self._check_length(length := size_of(messages))
        template = self._template_for(variables)
        special, vision = _special_tokens(self.tokenizer), self._vision
        # Not even the assistant may write the tokens that stand for an image.
        reserved = {
            id
            for id, text in special.items()
            if vision and (id == vision.token or text in vision.placeholder)
        }
        escaper = _Escaper(special, self._hidden | reserved)
        try:
            turns = [escaper.message(normalised(turn)) for turn in messages]
            escaped = {
                name: value if name in self._settings.special_tokens else escaper.data(value)
                for name, value in variables.items()
                if name != _TEMPLATE_NAME
            }
        except RecursionError:
            raise InputError("a message or a template variable is nested too deeply") from None
        text = _render(template, turns, self.max_characters + size_of(turns) - length, escaped)
        parts = _checked(text).split(escaper.mark)
        if vision is None:
            return self._encode_parts(parts)
        texts, tiles = vision.prepare(list(map(image_of, images)), self._settings.context)
        parts[::2] = self._with_images(parts[::2], vision.placeholder, texts)
        return vision.expand(self._encode_parts(parts), tiles)

    def _with_images(self, parts: list[str], placeholder: str, texts: list[str]) -> list[str]:
        if (places := sum(part.count(placeholder) for part in parts)) != len(texts):
            raise InputError(
                f"the messages have {len(texts)} images, and {self._origin}'s chat template gives "
                f"{places} places for one; put images in a user's message, and {placeholder!r} in "
                "no text"
            )
        waiting = iter(texts)
        return [re.sub(re.escape(placeholder), lambda _: next(waiting), part) for part in parts]

    def _encode_parts(self, parts: list[str]) -> list[int]:
        """Every second part is a special token's name that stays text."""
        ids: list[int] = []
        try:
            for index, part in enumerate(parts):
                self.tokenizer.encode_special_tokens = index % 2 == 1
                ids += self.tokenizer.encode(part, add_special_tokens=False).ids
        finally:
            self.tokenizer.encode_special_tokens = False
        return ids

    def close(self) -> None:
        for template in self._templates.values():
            template.close()

    def _template_for(self, variables: Mapping[str, Any]) -> ChatTemplate:
        """The template that transformers would choose."""
        stored, name = self._template_objects, variables.get(_TEMPLATE_NAME)
        if name is None:
            has_tools = variables.get("tools") is not None
            name = "tool_use" if has_tools and "tool_use" in stored else "default"
        if not isinstance(name, str) or name not in stored:
            raise InputError(
                f"{self._origin} has no chat template named {name!r:.80}; set the template "
                f"variable {_TEMPLATE_NAME!r} to one of: {', '.join(sorted(stored))}"
            )
        if name not in self._templates:
            source, special = self._objects[stored[name]], self._settings.special_tokens
            self._templates[name] = ChatTemplate(source, special, self._origin)
        return self._templates[name]

    def _check_length(self, characters: int) -> None:
        if characters > self.max_characters:
            raise InputError(
                f"the prompt is longer than the {self.max_characters:,} characters that "
                f"{self._origin} takes, with its context of {self._settings.context} tokens; "
                "shorten it"
            )


def _render(
    template: ChatTemplate, turns: Messages, limit: int, variables: Mapping[str, Any]
) -> str:
    """Some templates read only strings, and some only parts. Each gets the form that it reads."""

    def shows(text: str, turns: Messages) -> bool:
        return all(part.strip() in text for turn in turns for part in texts_of(turn))

    if any(map(has_images, turns)):
        with contextlib.suppress(VkpteError):
            if shows(text := template.render(turns, limit, variables), turns):
                return text
        return template.render([as_parts(turn) for turn in turns], limit, variables)
    if in_parts := [turn for turn in turns if isinstance(turn.get("content"), list)]:
        with contextlib.suppress(VkpteError):
            text = template.render(turns, limit, variables)
            if shows(text, in_parts) and "'type': 'text'" not in text:
                return text
    text = template.render([as_text(turn) for turn in turns], limit, variables)
    if not shows(text, turns[-1:]):
        with contextlib.suppress(VkpteError):
            other = template.render([as_parts(turn) for turn in turns], limit, variables)
            if shows(other, turns[-1:]) and "'type': 'text'" not in other:
                return other
    return text


def _checked(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise InputError("the prompt is not valid Unicode; check its encoding") from None
    return text
