"""Takes a reply apart into its content, its reasoning and its tool calls.

A checkpoint says how in its tokenizer's `response_template`: fields, each between two delimiters,
and at most one more for the text outside them. The results are those of `parse_response`.
"""

import copy
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import msgspec
from tokenizers import Tokenizer

from runtime_shim.generation.field_values import (
    FORMATS,
    MAX_MATCH_SECONDS,
    TYPED_FORMATS,
    cast_argument,
    compile_pattern,
)
from runtime_shim.generation.messages import REASONING
from runtime_shim.generation.stream import TextStream
from serialization import FormatError
from serialization.errors import first_line

_MAX_TEMPLATE_BYTES = 1 << 16
_PLACEHOLDER = re.compile(r"\{([\w.]+)\}")
_BLANK = "\ufffc"
# What a template from a file, or a model's text, can make the parsing raise.
_FAULTS = ValueError, LookupError, TypeError, AttributeError, RecursionError, TimeoutError

_Literals = str | list[str] | None


class _Field(msgspec.Struct, forbid_unknown_fields=True):
    open: _Literals = None
    open_pattern: str | None = None
    close: _Literals = None
    close_pattern: str | None = None
    content: str = "text"
    content_args: dict[str, Any] = {}
    repeats: bool = False
    join: str | None = None
    optional: bool = True
    transform: Any = None
    transform_each: bool = False


class _Template(msgspec.Struct, forbid_unknown_fields=True):
    fields: dict[str, _Field]
    version: Literal[1] = 1
    defaults: dict[str, Any] = {}
    start_anchor: _Literals = None
    start_anchor_pattern: str | None = None


class ReplyParts(NamedTuple):
    content: str
    reasoning: str = ""
    tool_calls: Sequence[dict[str, Any]] = ()
    parse_error: str = ""


class _Text(NamedTuple):
    real: str
    searched: str
    """The same, with blanks for each marker that was spelled out and not written as its token."""


def _delimiter(literals: _Literals, pattern: str | None) -> Any:
    if literals is not None:
        every = [literals] if isinstance(literals, str) else literals
        if pattern is not None or not every or not all(every):
            raise ValueError("a delimiter must be either a pattern, or texts that are not empty")
        pattern = "|".join(map(re.escape, sorted(every, key=len, reverse=True)))
    return None if pattern is None else compile_pattern(pattern)


class ResponseTemplate:
    def __init__(self, source: bytes, tokenizer: Tokenizer, origin: str) -> None:
        try:
            if len(source) > _MAX_TEMPLATE_BYTES:
                raise ValueError(f"it has over {_MAX_TEMPLATE_BYTES:,} bytes")
            self._spec = spec = msgspec.json.decode(source, type=_Template)
            fields = spec.fields.items()
            self._start = _delimiter(spec.start_anchor, spec.start_anchor_pattern)
            self._opens = {name: _delimiter(f.open, f.open_pattern) for name, f in fields}
            self._closes = {name: _delimiter(f.close, f.close_pattern) for name, f in fields}
            outside = [name for name, pattern in self._opens.items() if pattern is None]
            if self._start is None or len(outside) > 1:
                raise ValueError("it needs a start anchor, and at most one field with no opening")
            if unknown := {field.content for _, field in fields} - FORMATS.keys():
                raise ValueError(f"it has the unknown format {min(unknown)!r:.40}")
        except (*_FAULTS, msgspec.MsgspecError) as error:
            raise FormatError(f"{origin}: cannot use the response template: {error}") from None
        self._outside, self.tokenizer = next(iter(outside), None), tokenizer
        named = json.dumps(json.loads(source), ensure_ascii=False)
        self.markers = {
            id: token.content
            for id, token in tokenizer.get_added_tokens_decoder().items()
            if token.special or (token.content.strip() and token.content in named)
        }
        texts = sorted(self.markers.values(), key=len, reverse=True)
        self.spelled = re.compile("|".join(map(re.escape, texts)) or "(?!)")

    def start_of_message(self, prompt: str) -> int:
        anchors = self._start.finditer(prompt, timeout=MAX_MATCH_SECONDS)
        return max((match.end() for match in anchors), default=0)

    def message(self, text: _Text, tools: Any, is_whole: bool) -> dict[str, Any]:
        """Of a text that is still growing, only the plain text fields are read."""
        message, fields = copy.deepcopy(self._spec.defaults), self._spec.fields
        for name, body, groups in self._regions(text, is_whole):
            if not is_whole and (fields[name].content != "text" or fields[name].transform):
                continue
            field, value = fields[name], _value(fields[name], body, groups, tools)
            if field.join is not None and name in message:
                message[name] += field.join + value
            elif field.repeats and field.join is None:
                message.setdefault(name, []).append(value)
            else:
                message[name] = value
        if is_whole and (
            lacking := [n for n in fields if not (fields[n].optional or n in message)]
        ):
            raise ValueError(f"it has no {lacking[0]}")
        return message

    def _regions(self, text: _Text, is_whole: bool) -> Iterator[tuple[str, str, dict[str, str]]]:
        """Each field's name and text, and what its delimiters' named groups hold."""
        at, outside = 0, self._outside
        choices = [(pattern, name) for name, pattern in sorted(self._opens.items()) if pattern]
        if outside and self._closes[outside]:
            choices.append((self._closes[outside], outside))
        while at < len(text.real):
            before = at
            name, start, at, groups = _first_match(choices, text, at, is_whole)
            if outside and start > before:
                yield outside, text.real[before:start], groups if name == outside else {}
            if name and name != outside:
                closing = [(pattern, name)] if (pattern := self._closes[name]) else []
                _, end, after, more = _first_match(closing, text, at, is_whole)
                yield name, text.real[at:end], groups | more
                at = after
            if at == before:
                return


def _first_match(
    choices: Sequence[tuple[Any, str]], text: _Text, at: int, is_whole: bool
) -> tuple[str | None, int, int, dict[str, str]]:
    """The name, the span and the groups of the earliest and then longest delimiter.

    With none, the span is the end of the text, and covers what may yet become a delimiter.
    """
    options = {"partial": not is_whole, "timeout": MAX_MATCH_SECONDS}
    found = [
        (m, name) for each, name in choices if (m := each.search(text.searched, at, **options))
    ]
    if not found:
        return None, len(text.real), len(text.real), {}
    match, name = min(found, key=lambda pair: (pair[0].start(), -pair[0].end()))
    if match.partial:
        return None, match.start(), len(text.real), {}
    keys = [key for key, value in match.groupdict().items() if value is not None]
    return name, match.start(), match.end(), {k: text.real[slice(*match.span(k))] for k in keys}


def _value(field: _Field, body: str, groups: dict[str, str], tools: Any) -> Any:
    value = FORMATS[field.content](body, field.content_args)
    if field.transform_each:
        value = [_filled(field.transform, groups | item) for item in value]
    elif field.transform is not None:
        value = _filled(field.transform, groups | {"content": value})
    if "value_parser_by" not in field.content_args:
        for call in value if isinstance(value, list) else [value]:
            _cast_arguments(call, tools, field.content in TYPED_FORMATS)
    return value


def _filled(form: Any, values: Mapping[str, Any]) -> Any:
    """`form` with a value in the place of each string such as "{content.name}"."""
    if isinstance(form, dict):
        return {key: _filled(item, values) for key, item in form.items()}
    if isinstance(form, list):
        return [_filled(item, values) for item in form]
    if isinstance(form, str) and (match := _PLACEHOLDER.fullmatch(form)):
        form = values
        for key in match[1].split("."):
            form = form[key]
    return form


def _cast_arguments(call: Any, tools: Any, is_typed: bool) -> None:
    match call:
        case {"function": {"name": str(name), "arguments": dict(arguments)}}:
            for tool in tools if isinstance(tools, list | tuple) else ():
                match tool.get("function", tool) if isinstance(tool, Mapping) else None:
                    case {"name": own, "parameters": {"properties": {**schemas}}} if own == name:
                        for key in arguments.keys() & schemas.keys():
                            arguments[key] = cast_argument(arguments[key], schemas[key], is_typed)


class ResponseReader:
    """Follows one reply. A chat template may have begun it, as with an opening `<think>`."""

    def __init__(
        self, template: ResponseTemplate, prompt: Sequence[int], tools: Any, stop: Sequence[str]
    ) -> None:
        self._template, self._tools, self._stop = template, tools, stop
        self._runs = [""]
        """Plain text and markers, by turns."""
        self._stream = TextStream(template.tokenizer, [])
        for token in prompt:
            self.push(token)
        self._runs[-1] += self._stream.flush()
        self._prompt, self._runs = self._text(), [""]
        self._stream = TextStream(template.tokenizer, [])

    def push(self, token: int) -> None:
        piece = self._stream.push(token)
        if (marker := self._template.markers.get(token)) and piece.endswith(marker):
            self._runs[-1] += piece.removesuffix(marker)
            self._runs += marker, ""
        else:
            self._runs[-1] += piece

    def parts(self, text: str, is_whole: bool) -> ReplyParts:
        """A whole reply that does not suit the template has all of `text` as its content."""
        if is_whole:
            self._runs[-1] += self._stream.flush()
        reply, template = self._text(), self._template
        end = len(reply.real) - (0 if is_whole else max(map(len, self._stop), default=0))
        end = max(min([end, *(at for s in self._stop if (at := reply.real.find(s)) >= 0)]), 0)
        try:
            start = template.start_of_message(self._prompt.searched)
            joined = _Text(*(a[start:] + b[:end] for a, b in zip(self._prompt, reply, strict=True)))
            message = template.message(joined, self._tools, is_whole)
            reasoning = next((message[key] for key in REASONING if message.get(key)), "")
            calls = message.get("tool_calls") or []
            return ReplyParts(
                _as_text(message.get("content") or ""), _as_text(reasoning), _flat(calls)
            )
        except _FAULTS as error:
            problem = f"the reply does not suit the model's response template: {first_line(error)}"
            return ReplyParts(text if is_whole else "", parse_error=problem)

    def _text(self) -> _Text:
        searched, spelled = list(self._runs), self._template.spelled
        searched[::2] = [spelled.sub(lambda m: _BLANK * len(m[0]), run) for run in searched[::2]]
        return _Text("".join(self._runs), "".join(searched))


def _as_text(value: Any) -> str:
    if isinstance(value, list) and all(isinstance(item, str) for item in value):
        return "".join(value)
    return value if isinstance(value, str) else json.dumps(value)


def _flat(calls: Any) -> list[dict[str, Any]]:
    if isinstance(calls, dict):
        return [calls]
    if not isinstance(calls, list):
        raise ValueError("a tool call is no object")
    return [call for each in calls for call in _flat(each)]
