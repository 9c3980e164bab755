"""Renders docs/cli.md from the commands themselves: `python -m vkpte.cli.reference`."""

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

import typer.main

from vkpte.cli import app

_SHARED = 3  # An option that this many commands have is described once.
_HEAD = """\
# Commands

<!-- Generated: python -m vkpte.cli.reference > docs/cli.md -->

`vkpte COMMAND` and `python -m vkpte COMMAND` are the same. Results go to standard output; progress,
notes and errors go to standard error. The exit status is 0 for success, 1 for a failure and 2 for a
wrong command line. A file is replaced only once the new one is complete, and never by another kind
of file. A `.ptd` is not replaced if a model would lose a weight. Sizes are written as `4096`,
`64MiB` or `2GB`.

`vkpte --operators FILE.py` first registers [your own operators](export.md#your-own-operators).
"""


def render() -> str:
    commands = dict(_commands(typer.main.get_command(app), "vkpte"))
    counts = Counter(_row(option) for each in commands.values() for option in _options(each))
    shared = [row for row, count in counts.items() if count >= _SHARED]
    parts = [_HEAD, "## Shared options\n", _table(shared)]
    for name, command in commands.items():
        arguments = [each for each in command.params if each.param_type_name == "argument"]
        words = [each.name.upper() + "..." * (each.nargs < 0) for each in arguments]
        rows = list(map(_row, _options(command)))
        lines = [f"`{' '.join([name, *words])}`: {' '.join(command.help.split())}"]
        lines += [f"`{each.name.upper()}`: {each.help}" for each in arguments if each.help]
        if also := [row[0] for row in rows if row in shared]:
            lines.append(f"Shared options: {', '.join(also)}.")
        own = [row for row in rows if row not in shared]
        parts += [f"## {name.removeprefix('vkpte ')}\n", "\n".join(lines) + "\n"]
        parts += [_table(own)] if own else []
    return "\n".join(parts)


def _commands(command: Any, name: str) -> Iterator[tuple[str, Any]]:
    if not hasattr(command, "commands"):
        yield name, command
    for word, inner in getattr(command, "commands", {}).items():
        yield from _commands(inner, f"{name} {word}")


def _options(command: Any) -> list[Any]:
    return [each for each in command.params if each.param_type_name == "option"]


def _row(option: Any) -> tuple[str, str]:
    flags = " / ".join(f"`{flag}`" for flag in (*option.opts, *option.secondary_opts))
    text, default = option.help or "", option.default
    if option.secondary_opts and default is not None:
        default = (option.opts if default else option.secondary_opts)[0]
    if default is not None and default is not False and "efault" not in text:
        text += f" Default: `{default}`."
    return flags, text.replace("|", "\\|")


def _table(rows: Iterable[tuple[str, str]]) -> str:
    return "| Option | Meaning |\n|---|---|\n" + "".join(f"| {a} | {b} |\n" for a, b in rows)


if __name__ == "__main__":
    print(render(), end="")
