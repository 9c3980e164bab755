"""Options that several commands share."""

import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any

import typer

from serialization import InputError
from vkpte.files.overwriting import check_kind

_SIZE = re.compile(r"(\d+(?:\.\d+)?) ?(?:([KMGT])(i?))?B?", re.IGNORECASE)


def parse_size(text: str) -> int:
    """Bytes from "4096", "64MiB" or "1.5GB"."""
    if match := _SIZE.fullmatch(str(text)):
        number, prefix, binary = match.groups()
        power = "KMGT".index(prefix.upper()) + 1 if prefix else 0
        if size := int(float(number) * (1024 if binary else 1000) ** power):
            return size
    raise typer.BadParameter(f"{text!r} is not a positive size such as 64MiB or 2GB")


def parse_limit(text: str) -> Any:
    """`--memory-limit` as `load()` takes it."""
    return text if text == "auto" else None if text == "none" else parse_size(text)


def size_option(text: str) -> typer.models.OptionInfo:
    option: typer.models.OptionInfo = typer.Option(parser=parse_size, metavar="SIZE", help=text)
    return option


def check_writable(targets: Iterable[Path | None], sources: Iterable[Path | str]) -> None:
    """Raise, before the work starts, if a target cannot be written or is another file in use."""
    taken = {os.path.realpath(file) for source in sources for file in _files_of(source)}
    for path in filter(None, targets):
        if os.path.realpath(path) in taken:
            raise InputError(f"{path} is named twice; give each result a file of its own")
        check_kind(path, None)
        taken.add(os.path.realpath(path))


def _files_of(source: Path | str) -> list[Path | str]:
    """A source is a file, NAME=FILE, or a checkpoint's folder, where a report may also lie."""
    if os.path.isdir(source):
        return [file for file in Path(source).glob("*") if file.suffix != ".html"]
    return [source, str(source).partition("=")[2] or source]


Pte = Annotated[Path, typer.Argument(help="The .pte file.")]
PteOrPtd = Annotated[Path, typer.Argument(help="A .pte or .ptd file.")]
Verify = Annotated[bool, typer.Option(help="Check the file's digest, and each weight's SHA256.")]
Json = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
Data = Annotated[
    list[Path] | None,
    typer.Option("--data", "-d", help="A .ptd file that is not beside the .pte. Repeatable."),
]
Device = Annotated[
    str | None, typer.Option(help="An index or part of a name, from `vkpte devices`.")
]
Inputs = Annotated[
    list[str] | None,
    typer.Option("--inputs", "-i", help="FILE.npz, FILE.npy or NAME=FILE.npy. Repeatable."),
]
Revision = Annotated[
    str | None, typer.Option(help="A branch, a tag or a commit of a model on Hugging Face.")
]
TrustCode = Annotated[
    bool, typer.Option("--trust-code", help="Load a .pt2 even if that can run code of its own.")
]
Exact = Annotated[
    bool, typer.Option("--exact", help="Never round the inputs of quantised layers to int8.")
]
Method = Annotated[str, typer.Option(help="The method to run.")]
MemoryBudget = Annotated[int | None, size_option("Stream weights through this much.")]
MemoryLimit = Annotated[
    str,
    typer.Option(
        metavar="SIZE",
        help="Of weights, state and activations together: a size, auto for what is free, or none.",
    ),
]
Html = Annotated[Path | None, typer.Option(help="Also write a self-contained page to this file.")]
ShardSize = Annotated[int | None, size_option("Split the .ptd into files of at most this size.")]
