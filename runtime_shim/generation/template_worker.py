"""The program that renders a chat template, in a process of its own.

Jinja's sandbox keeps a template from files and Python objects, but one expression can still take
any time and memory, even as it is compiled. Only a process can be held to limits. This one reads a
request and writes an answer, a line of JSON each. It imports nothing of vkpte, to start quickly.
"""

import faulthandler
import functools
import json
import mmap
import signal
import sys
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

from jinja2 import Template, TemplateSyntaxError, nodes
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

_REASON_CHARACTERS = 500


class _Refusal(Exception):
    """The template's own `raise_exception`."""


class _Generation(Extension):
    """`{% generation %}` marks the assistant's text for training. Here it only makes a scope."""

    tags = {"generation"}  # noqa: RUF012 - Jinja declares it so.

    def parse(self, parser: Parser) -> nodes.Node:
        next(parser.stream)
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


@functools.lru_cache(maxsize=1)
def _compile(source: str) -> Template:
    """Compile with the settings and helpers that templates written for transformers expect."""
    sandbox = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols", _Generation]
    )
    sandbox.filters["tojson"] = _to_json  # Jinja's own filter escapes for HTML.
    sandbox.globals["raise_exception"] = _refuse
    sandbox.globals["strftime_now"] = lambda format: datetime.now().strftime(format)
    return sandbox.from_string(source)


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: Any = None,
    separators: Any = None,
    sort_keys: bool = False,
) -> str:
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


def _refuse(message: str) -> NoReturn:
    raise _Refusal(message)


def _answer(source: str, variables: dict[str, Any], limit: int) -> tuple[str, str]:
    """The outcome, and the text or the reason."""
    try:
        pieces, length = [], 0
        for piece in _compile(source).generate(variables):
            if (length := length + len(piece)) > limit:
                return "long", ""
            pieces.append(piece)
        return "text", "".join(pieces)
    except MemoryError:
        return "memory", ""
    except Exception as error:  # A template is a program, and can fail in any way.
        outcome = "syntax" if isinstance(error, TemplateSyntaxError) else "failed"
        return "refused" if isinstance(error, _Refusal) else outcome, str(error)[
            :_REASON_CHARACTERS
        ]


def answer_line(request: str | bytes) -> str:
    return json.dumps(_answer(*json.loads(request)))


def limit_memory(extra: int) -> None:
    if sys.platform == "linux":
        import resource

        wanted = int(Path("/proc/self/statm").read_text().split()[0]) * mmap.PAGESIZE + extra
        soft, hard = resource.getrlimit(resource.RLIMIT_AS)
        if soft == resource.RLIM_INFINITY or soft > wanted:
            resource.setrlimit(resource.RLIMIT_AS, (wanted, hard))


def main(seconds: float, memory: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent to handle.
    limit_memory(memory)
    for line in sys.stdin.buffer:
        # This timer ends the process even if the template holds the GIL, or the parent has died.
        faulthandler.dump_traceback_later(seconds, exit=True)
        answer = answer_line(line)
        faulthandler.cancel_dump_traceback_later()
        print(answer, flush=True)


if __name__ == "__main__":
    main(float(sys.argv[1]), int(sys.argv[2]))
