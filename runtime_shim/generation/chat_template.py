"""Renders a model's chat template. It comes from the file, so it runs in Jinja's sandbox."""

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import TemplateSyntaxError
from jinja2.sandbox import ImmutableSandboxedEnvironment

from serialization import FormatError, InputError


class ChatTemplate:
    """Offers the settings and helpers that templates written for transformers expect."""

    def __init__(self, source: bytes, variables: Mapping[str, str], origin: str) -> None:
        self._label = f"{origin}: the chat template"
        self._variables = {
            **variables,
            "add_generation_prompt": True,
            "raise_exception": self._refuse,
            "strftime_now": lambda form: datetime.now().strftime(form),
            "tools": None,
            "documents": None,
        }
        sandbox = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        # Jinja's own filter escapes for HTML.
        sandbox.filters["tojson"] = _to_json
        try:
            self._template = sandbox.from_string(source.decode())
        except (TemplateSyntaxError, UnicodeDecodeError, RecursionError) as error:
            raise FormatError(f"{self._label} cannot be read: {error}; try a raw prompt") from None

    def render(self, messages: Sequence[Mapping[str, Any]]) -> str:
        try:
            return self._template.render(self._variables, messages=messages)
        except InputError:
            raise
        except Exception as error:  # A template is a program, and can fail in any way.
            raise FormatError(f"{self._label} failed: {error}; try a raw prompt") from None

    def _refuse(self, reason: str) -> NoReturn:
        raise InputError(f"{self._label} refuses these messages: {reason}")


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)
