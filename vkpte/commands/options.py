"""Options that several commands share."""

import re
from pathlib import Path
from typing import Annotated

import typer

_SIZE = re.compile(r"(\d+(?:\.\d+)?) ?(?:([KMGT])(i?))?B?", re.IGNORECASE)


def parse_size(text: str) -> int:
    """Bytes from "4096", "64MiB" or "1.5GB"."""
    if match := _SIZE.fullmatch(str(text)):
        number, prefix, binary = match.groups()
        power = "KMGT".index(prefix.upper()) + 1 if prefix else 0
        if size := int(float(number) * (1024 if binary else 1000) ** power):
            return size
    raise typer.BadParameter(f"{text!r} is not a positive size such as 64MiB or 2GB")


def size_option(text: str) -> typer.models.OptionInfo:
    option: typer.models.OptionInfo = typer.Option(parser=parse_size, metavar="SIZE", help=text)
    return option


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
Method = Annotated[str, typer.Option(help="The method to run.")]
ShardSize = Annotated[int | None, size_option("Split the .ptd into files of at most this size.")]
