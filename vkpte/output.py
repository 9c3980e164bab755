"""What the commands print. Results go to standard output; progress and notes to standard error."""

import contextlib
import json
import sys
import warnings
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TextIO

from rich import box
from rich.console import Console
from rich.progress import BarColumn, DownloadColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Table
from rich.text import Text

from runtime_shim.notes import InputNote
from serialization import FileError


class _CheckedStream:
    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        with self._reporting():
            return self._stream.write(text)

    def flush(self) -> None:
        with self._reporting():
            self._stream.flush()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    @contextlib.contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
        except BrokenPipeError:
            raise
        except OSError as error:
            raise FileError(f"standard output: cannot write: {error.strerror or error}") from None


@contextlib.contextmanager
def checked_stdout() -> Iterator[None]:
    """A result that cannot be written is an error, even if it was still in the buffer."""
    with contextlib.redirect_stdout(stream := _CheckedStream(sys.stdout)):
        try:
            yield
        except SystemExit:
            stream.flush()
            raise


def printable(text: object) -> str:
    """Names come from files, so their control characters must not reach the terminal."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in str(text))


def size_text(size: float) -> str:
    for unit, scale in (("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        if abs(size) >= scale:
            return f"{size / scale:.{2 if unit == 'GiB' else 1}f} {unit}"
    return f"{size:.0f} B"


def say(line: str = "") -> None:
    print(printable(line))


def note(line: str) -> None:
    print(f"note: {printable(line)}", file=sys.stderr)


@contextlib.contextmanager
def warnings_as_notes() -> Iterator[None]:
    """Prints what is warned of, such as an `InputNote`, as a note and without a source line."""
    with warnings.catch_warnings():
        warnings.simplefilter("always", InputNote)
        warnings.showwarning = lambda message, *_, **__: note(str(message))
        yield


def print_json(content: Any) -> None:
    print(json.dumps(content, indent=2, default=str, allow_nan=False))


def print_table(columns: Sequence[str], rows: Iterable[Sequence[object]], title: str = "") -> None:
    """A column whose name starts with ">" is aligned to the right."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for column in columns:
        side: Any = "right" if column.startswith(">") else "left"
        table.add_column(Text(column.removeprefix(">")), justify=side, overflow="fold")
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    if title:
        say()
        say(title)
    # A pipe has no width, and whoever reads it wants whole cells.
    Console(width=None if sys.stdout.isatty() else 10_000).print(table)


class Bar:
    def __init__(self, bar: Progress, label: str) -> None:
        self._bar, self._label = bar, label
        self._task = bar.add_task(printable(label), total=None)

    def __call__(self, done: int, total: int) -> None:
        self._bar.update(self._task, completed=done, total=total)

    def start(self, stage: str) -> None:
        """Name the stage after the label, and pulse again."""
        self._bar.remove_task(self._task)
        self._task = self._bar.add_task(printable(f"{self._label}: {stage}"), total=None)


@contextlib.contextmanager
def progress(label: str, *, in_bytes: bool = False) -> Iterator[Bar]:
    """A bar on a terminal, which pulses until it is called with (done, total)."""
    console = Console(stderr=True)
    columns = [TextColumn("{task.description}", markup=False), BarColumn(), TimeElapsedColumn()]
    with Progress(
        *columns,
        *([DownloadColumn(binary_units=True)] if in_bytes else []),
        console=console,
        transient=True,
        disable=not console.is_terminal,
        refresh_per_second=4,
    ) as bar:
        yield Bar(bar, label)
