"""The formats in which a response template's fields hold their values, such as tool calls.

The formats and their options are those of transformers' `response_template`. Text that does not
suit its format is a ValueError.
"""

import contextlib
import json
import math
import re
from collections.abc import Callable, Mapping
from typing import Any

MAX_MATCH_SECONDS = 1.0
_MAX_REPEATS = 10_000

Options = Mapping[str, Any]

_QUOTED = r'"(?:[^"\\]|\\.)*"'
_PYTHON_PIECE = re.compile(
    rf"(?P<text>{_QUOTED}|'(?:[^'\\]|\\.)*')|(?P<name>[A-Za-z_][\w.-]*)\s*(?P<mark>[(=])"
    r"|\)|\b(?:True|False|None)\b",
    re.DOTALL,
)
_PYTHON_WORDS = {")": "}}", "True": "true", "False": "false", "None": "null"}
_WORDS = {"true": True, "1": True, "false": False, "0": False}


def compile_pattern(pattern: str) -> Any:
    """A pattern from a file. The `regex` package can stop a match that takes too long."""
    import regex

    # It unrolls counted repeats as it compiles, which no time limit covers.
    if math.prod(max(int(n), 1) for n in re.findall(r"\{\s*(\d{1,12})", pattern)) > _MAX_REPEATS:
        raise ValueError(f"the pattern {pattern!r:.60} repeats too often")
    try:
        return regex.compile(pattern, regex.DOTALL)
    except regex.error as error:
        raise ValueError(f"the pattern {pattern!r:.60} is malformed: {error}") from None


def _plain(text: str, options: Options) -> str:
    return text.strip() if options.get("strip", True) else text


def _json(text: str, options: Options) -> Any:
    """A dialect may have its own marks around strings, and keys without quotes."""
    marks = options.get("string_delims", ())
    own_strings = [f"{re.escape(start)}(.*?){re.escape(end)}" for start, end in marks]
    bare_key = [r"(?<=[{,])\s*(\w+)(?=\s*:)"] * bool(options.get("unquoted_keys"))

    def quoted(match: re.Match[str]) -> str:
        return json.dumps(match[match.lastindex]) if match.lastindex else match[0]

    pieces = "|".join([*own_strings, _QUOTED, *bare_key])
    try:
        return json.loads(re.sub(pieces, quoted, text, flags=re.DOTALL))
    except ValueError:
        if not options.get("allow_non_json"):
            raise
    return _plain(text, options)


def _inner(text: str, kind: Options | None) -> Any:
    return text if kind is None else FORMATS[kind.get("name", "text")](text, kind.get("args", {}))


def _tags(text: str, options: Options) -> dict[str, Any]:
    found: dict[str, list[Any]] = {}
    usual, choice = options.get("value_parser"), options.get("value_parser_by")
    for match in compile_pattern(options["tag_pattern"]).finditer(text, timeout=MAX_MATCH_SECONDS):
        kind = choice["parsers"].get(match[choice["group"]], usual) if choice else usual
        value = _inner(match.groupdict().get("value", ""), kind)
        found.setdefault(match["key"], []).append(value)
    merges = options.get("merge_duplicates")
    return {key: all_ if merges and len(all_) > 1 else all_[-1] for key, all_ in found.items()}


def _lines(text: str, options: Options) -> dict[str, Any]:
    lines = (_plain(line, options) for line in text.split(options.get("line_sep", "\n")))
    parts = (line.partition(options.get("kv_sep", ":")) for line in lines)
    return {
        _plain(key, options): _inner(_plain(value, options), options.get("value_parser"))
        for key, separator, value in parts
        if separator
    }


def _python_calls(text: str, _: Options) -> list[Any]:
    """`[f(x=1), g(y='a')]`, read by respelling it as JSON."""

    def as_json(match: re.Match[str]) -> str:
        if match["text"]:
            respelled = {"\\'": "'", '"': '\\"'}
            inside = re.sub(r'\\.|"', lambda m: respelled.get(m[0], m[0]), match["text"][1:-1])
            return f'"{inside}"'
        if match["mark"] == "(":
            return f'{{"name": "{match["name"]}", "arguments": {{'
        return f'"{match["name"]}":' if match["mark"] else _PYTHON_WORDS[match[0]]

    calls = json.loads(_PYTHON_PIECE.sub(as_json, text), strict=False)
    if not isinstance(calls, list) or not all(isinstance(c, dict) and "name" in c for c in calls):
        raise ValueError("it is no list of calls")
    return calls


FORMATS: dict[str, Callable[[str, Options], Any]] = {
    "text": _plain,
    "int": lambda text, _: int(text),
    "float": lambda text, _: float(text),
    "bool": lambda text, options: _WORDS.get(_plain(text, options).lower(), False),
    "json": _json,
    "xml-inline": _tags,
    "kv-lines": _lines,
    "python-call-list": _python_calls,
}
TYPED_FORMATS = "json", "python-call-list"
"""In these, a string was written as one."""


def cast_argument(value: Any, schema: Any, is_typed: bool) -> Any:
    """A tool's argument in the type that its schema declares, where its text spells one."""
    types = _declared_types(schema)
    if is_typed and "string" in types:
        return value
    if isinstance(value, list) and "array" not in types:
        return [cast_argument(x, schema, is_typed) if isinstance(x, str) else x for x in value]
    for name in types if isinstance(value, str) else ():
        with contextlib.suppress(ValueError, KeyError):
            return _as_type(value, name)
    return value


def _declared_types(schema: Any) -> list[str]:
    if not isinstance(schema, Mapping):
        return []
    own = schema.get("type")
    choices = [*(schema.get("anyOf") or ()), *(schema.get("oneOf") or ())]
    types = [each for each in (own if isinstance(own, list) else [own]) if isinstance(each, str)]
    types += [each for choice in choices for each in _declared_types(choice)]
    return types + ["null"] * bool(schema.get("nullable"))


def _as_type(text: str, name: str) -> Any:
    if name == "boolean":
        return _WORDS[text.strip().lower()]
    if name == "null":
        return {"null": None, "None": None}[text.strip()]
    if name in ("integer", "number") and math.isfinite(number := float(text)):
        if number.is_integer() and (name == "integer" or "." not in text):
            return int(text) if text.strip().lstrip("+-").isdigit() else int(number)
        if name == "number":
            return number
    if name in ("object", "array"):
        value = json.loads(text)
        if isinstance(value, dict if name == "object" else list):
            return value
    raise ValueError(f"{text!r} is no {name}")
