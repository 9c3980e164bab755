"""Renders a model's chat template.

The template is untrusted code from the file, so it runs in a separate process with limited time and
memory.
"""

import json
import time
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from runtime_shim.generation.template_processes import Renderer, start_renderer
from serialization import FormatError, InputError, UnsupportedError

MAX_TEMPLATE_BYTES = 1 << 20
MAX_TEMPLATE_SECONDS = 3.0
MAX_TEMPLATE_MEMORY = 256 << 20
MAX_PROMPT_CHARACTERS = 1 << 23


class ChatTemplate:
    """The worker process starts with the first call, and runs until `close()`. Not thread-safe."""

    def __init__(self, source: bytes, variables: Mapping[str, str], origin: str) -> None:
        self._label = f"{origin}: the chat template"
        if len(source) > MAX_TEMPLATE_BYTES:
            raise self._fault(f"has {len(source):,} bytes, and the limit is {MAX_TEMPLATE_BYTES:,}")
        try:
            self._source = source.decode("utf-8-sig")
        except UnicodeDecodeError as error:
            raise self._fault(f"cannot be read: {error}") from None
        self._variables = dict(variables, add_generation_prompt=True, tools=None, documents=None)
        self._worker: Renderer | None = None

    def render(
        self,
        messages: Sequence[Mapping[str, Any]],
        limit: int = MAX_PROMPT_CHARACTERS,
        variables: Mapping[str, Any] = {},
    ) -> str:
        """The prompt, of at most `limit` characters. `variables` are the caller's own."""
        if "messages" in variables:
            raise InputError("no template variable may be named 'messages'")
        for name, value in variables.items():
            if value is not None and str(name) not in self._source:
                warnings.warn(f"{self._label} makes no use of {name!r}", stacklevel=1)
        try:
            given = {**self._variables, **variables, "messages": messages}
            request = json.dumps([self._source, given, limit])
        except (TypeError, ValueError, RecursionError) as error:
            raise InputError(
                f"a message or a template variable may hold only what JSON can: {error}"
            ) from None
        started = time.monotonic()
        match self._ask(request):
            case ["text", text]:
                return str(text)
            case ["refused", reason]:
                raise InputError(f"{self._label} refuses these messages: {reason}")
            case ["long", _]:
                raise InputError(
                    f"{self._label} writes more than the {limit:,} characters that a prompt may "
                    "have; shorten the messages, or try a raw prompt"
                )
            case ["memory", _]:
                raise self._fault(f"needs more than its {MAX_TEMPLATE_MEMORY >> 20} MiB of memory")
            case [outcome, reason]:
                verb = "cannot be read" if outcome == "syntax" else "failed"
                raise self._fault(f"{verb}: {reason}")
        if time.monotonic() - started >= MAX_TEMPLATE_SECONDS:
            raise self._fault(f"takes longer than its {MAX_TEMPLATE_SECONDS:g} seconds")
        raise self._fault("failed: the process that renders it has ended")

    def close(self) -> None:
        if self._worker:
            self._worker.stop()
        self._worker = None

    def _ask(self, request: str) -> list[str] | None:
        """The worker's answer, or None if it ended without one."""
        answer = None
        try:
            if not (self._worker and self._worker.is_running()):
                self._worker = start_renderer(MAX_TEMPLATE_SECONDS, MAX_TEMPLATE_MEMORY)
            answer = self._worker.ask(request)
        except OSError as error:
            raise UnsupportedError(
                f"{self._label} needs a process of its own, which does not start: {error}; try a "
                "raw prompt"
            ) from None
        finally:
            # Stop the worker after Ctrl-C too, or the next call would get this call's answer.
            if answer is None:
                self.close()
        return answer

    def _fault(self, problem: str) -> FormatError:
        return FormatError(f"{self._label} {problem}; try a raw prompt")
