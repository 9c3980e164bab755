"""`vkpte export`."""

import dataclasses
from pathlib import Path
from typing import Annotated

import typer

from serialization import ByteRange, FileError, InputError
from vkpte.arrays import read_inputs
from vkpte.commands.options import Inputs, Json, ShardSize
from vkpte.output import print_json, progress, say


def export(
    source: Annotated[str, typer.Argument(help="A Hugging Face name or folder, or a .pt2 file.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="The .pte file to write.")],
    inputs: Inputs = None,
    batch: Annotated[int | None, typer.Option(help="Batch size of made-up inputs.")] = None,
    length: Annotated[int | None, typer.Option(help="Tokens or samples in made-up inputs.")] = None,
    max_batch: Annotated[int | None, typer.Option(help="Allow any batch up to this.")] = None,
    max_length: Annotated[int | None, typer.Option(help="Allow any length up to this.")] = None,
    precision: Annotated[str, typer.Option(help="fp32, or fp16 for half storage.")] = "fp32",
    weights: Annotated[Path | None, typer.Option(help="Put the weights in this .ptd.")] = None,
    shard_size: ShardSize = None,
    objects: Annotated[
        list[str] | None,
        typer.Option("--object", metavar="NAME=FILE", help="Store a file by name. Repeatable."),
    ] = None,
    as_json: Json = False,
) -> None:
    """Export a model to a .pte file. Example inputs are made up unless --inputs gives them."""
    # Loading a model takes a while, so the cheap mistakes are caught first.
    for path in filter(None, (output, weights)):
        if not path.parent.is_dir():
            raise FileError(f"{path}: cannot write: the folder {path.parent} does not exist")
    positional, named = read_inputs(inputs or [])
    if positional and named:
        raise InputError("give the example inputs all by position or all by name")
    stored = dict(map(_read_object, objects or []))

    with progress(f"Loading {source}"):
        import vulkan_backend
        from vkpte.sources import load_source

        loaded = load_source(
            source,
            inputs=named or positional or None,
            batch=batch,
            length=length,
            max_batch=max_batch,
            max_length=max_length,
        )
    with progress(f"Exporting to {output}"):
        report = vulkan_backend.export(
            loaded.model,
            loaded.inputs,
            output,
            dynamic_shapes=loaded.dynamic_shapes,
            weights=weights,
            shard_bytes=shard_size,
            precision=precision,
            objects=stored,
        )
    if as_json:
        print_json(dataclasses.asdict(report))
        return
    for line in str(report).splitlines():
        say(line)


def _read_object(item: str) -> tuple[str, bytes]:
    name, _, path = item.partition("=")
    if not (name and path):
        raise InputError(f"--object is {item!r}; give NAME=FILE")
    return name, ByteRange.open(path).read()
