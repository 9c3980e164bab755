"""`vkpte export`."""

import dataclasses
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from serialization import ByteRange, InputError
from serialization.atomic import check_target
from serialization.generation import TOKENIZER
from vkpte.arrays import read_inputs
from vkpte.commands.options import Inputs, Json, ShardSize
from vkpte.output import note, print_json, progress, say

Writer = Callable[..., Any]


def export(
    source: Annotated[str, typer.Argument(help="A Hugging Face name or folder, or a .pt2 file.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="The .pte file to write.")],
    inputs: Inputs = None,
    batch: Annotated[int | None, typer.Option(help="Batch size of made-up inputs.")] = None,
    length: Annotated[int | None, typer.Option(help="Tokens or samples in made-up inputs.")] = None,
    max_batch: Annotated[int | None, typer.Option(help="Allow any batch up to this.")] = None,
    max_length: Annotated[int | None, typer.Option(help="Allow any length up to this.")] = None,
    precision: Annotated[str, typer.Option(help="fp32, or fp16 for half storage.")] = "fp32",
    quantize: Annotated[
        str | None, typer.Option(help="int8 or int4, for linear layers and embeddings.")
    ] = None,
    group_size: Annotated[
        int | None, typer.Option(help="How many int4 weights share a scale. Default: 32.")
    ] = None,
    target: Annotated[
        str, typer.Option(help="shim, or stock for a file that ExecuTorch's C++ runtime runs too.")
    ] = "shim",
    fast_math: Annotated[
        bool, typer.Option("--fast-math", help="With --target stock, allow its inexact kernels.")
    ] = False,
    max_context: Annotated[
        int | None, typer.Option(help="Tokens in a language model's cache. Default: up to 2048.")
    ] = None,
    cache: Annotated[bool, typer.Option(help="Give a language model a key-value cache.")] = True,
    weights: Annotated[Path | None, typer.Option(help="Put the weights in this .ptd.")] = None,
    shard_size: ShardSize = None,
    objects: Annotated[
        list[str] | None,
        typer.Option("--object", metavar="NAME=FILE", help="Store a file by name. Repeatable."),
    ] = None,
    debug_info: Annotated[
        bool, typer.Option(help="Store each call's module and source line, for `vkpte compare`.")
    ] = True,
    as_json: Json = False,
) -> None:
    """Export a model to a .pte file. Example inputs are made up unless --inputs gives them."""
    # Loading a model takes a while, so the cheap mistakes are caught first.
    for path in filter(None, (output, weights)):
        check_target(path)
    positional, named = read_inputs(inputs or [])
    if positional and named:
        raise InputError("give the example inputs all by position or all by name")
    stored = dict(map(_read_object, objects or []))

    shapes: dict[str, Any] = {
        "inputs": named or positional or None,
        "batch": batch,
        "length": length,
        "max_batch": max_batch,
        "max_length": max_length,
    }
    plain = ["--no-cache"] * (not cache)
    plain += [f"--{name.replace('_', '-')}" for name, value in shapes.items() if value is not None]
    if plain and max_context is not None:
        raise InputError(f"--max-context sizes a cache, and {plain[0]} exports without one")
    options: dict[str, Any] = {
        "precision": precision,
        "quantize": quantize,
        "group_size": group_size,
        "target": target,
        "fast_math": fast_math,
        "debug_info": debug_info,
    }
    with progress(f"Loading {source}"):
        from vulkan_backend.options import Options

        Options(**options)
        write = None if plain else _load_causal(source, max_context, stored)
        write = write or _load_plain(source, shapes)
    with progress(f"Exporting to {output}"):
        report = write(output, weights=weights, shard_bytes=shard_size, objects=stored, **options)
    if as_json:
        print_json(dataclasses.asdict(report))
        return
    for line in str(report).splitlines():
        say(line)


def _load_causal(source: str, context: int | None, stored: dict[str, bytes]) -> Writer | None:
    """None if the source is no language model that can be given a cache."""
    from vkpte.causal import checkpoint, exporter

    if (config := checkpoint.causal_config(source)) is None:
        if context is not None:
            known = ", ".join(checkpoint.ARCHITECTURES)
            raise InputError(
                f"--max-context needs a language model, and {source} is none of {known}"
            )
        return None
    context = exporter.choose_context(config, context)
    model, tokenizer = checkpoint.load_model(source), checkpoint.load_tokenizer(source)
    if tokenizer is None and TOKENIZER not in stored:
        note(f"{source} has no usable tokenizer; to generate text, add --object {TOKENIZER}=FILE")
    return partial(exporter.export_causal, model, tokenizer, max_context=context)


def _load_plain(source: str, shapes: dict[str, Any]) -> Writer:
    import vulkan_backend
    from vkpte.sources import load_source

    loaded = load_source(source, **shapes)
    for line in loaded.notes:
        note(line)
    return partial(
        vulkan_backend.export, loaded.model, loaded.inputs, dynamic_shapes=loaded.dynamic_shapes
    )


def _read_object(item: str) -> tuple[str, bytes]:
    name, _, path = item.partition("=")
    if not (name and path):
        raise InputError(f"--object is {item!r}; give NAME=FILE")
    return name, ByteRange.open(path).read()
