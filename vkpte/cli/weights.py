"""`vkpte weights`."""

import contextlib
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

from serialization import InputError
from serialization.model import Model
from serialization.named_data import is_digest
from serialization.pte.ptd import is_ptd
from vkpte.cli.options import Data, Json, Pte, PteOrPtd, ShardSize
from vkpte.files import weight_files, weight_moves
from vkpte.files.overwriting import is_among
from vkpte.files.weight_files import StoredWeight, open_weights
from vkpte.output import note, print_json, print_table, progress, say, size_text

app = typer.Typer(no_args_is_help=True, help="List, split out, embed, merge and diff weights.")

PteOutput = Annotated[
    Path, typer.Option("--output", "-o", help="The .pte to write; it may be the input.")
]


@app.command("list")
def list_weights(file: PteOrPtd, data: Data = None, as_json: Json = False) -> None:
    """List the weights, with their parameter names."""
    with open_weights(file, data or ()) as weights:
        if as_json:
            print_json([_record(weight) for weight in weights])
            return
        print_table(
            ["Name", "Type", ">Size", "Key", "File"],
            [(*_cells(w), Path(w.blob.origin).name if w.blob else "missing") for w in weights],
        )
        say(_total(weights))


@app.command()
def split(
    file: Pte,
    output: PteOutput,
    weights: Annotated[
        Path | None, typer.Option(help="The .ptd to write. Default: named after the output.")
    ] = None,
    base: Annotated[
        list[Path] | None, typer.Option(help="Leave out what this .ptd holds. Repeatable.")
    ] = None,
    shard_size: ShardSize = None,
    data: Data = None,
    as_json: Json = False,
) -> None:
    """Move the weights out to a .ptd file."""
    bases = base or []
    if not output.name:
        raise InputError(f"--output is {output}; give a file name")
    destination = _ptd_name(weights or output.with_suffix(".ptd"))
    for path in bases:
        if not is_ptd(path):
            raise InputError(f"--base {path} is not a .ptd; make one with `vkpte weights split`")
    with Model(file, data or ()) as model, progress("Splitting", in_bytes=True) as advance:
        moved, paths = weight_moves.split(model, output, destination, bases, shard_size, advance)
    for path in (*paths, *bases):
        if not is_among(output.with_name(path.name), [path]):
            note(f"{output} needs {path}; put that file beside it, or give it as --data")
    _report([output, *paths], moved, as_json)


@app.command()
def embed(file: Pte, output: PteOutput, data: Data = None, as_json: Json = False) -> None:
    """Write one .pte that holds all of its weights."""
    with Model(file, data or ()) as model, progress("Embedding", in_bytes=True) as advance:
        weights = weight_moves.embed(model, output, advance)
    _report([output], weights, as_json)


@app.command()
def merge(
    files: Annotated[list[Path], typer.Argument(help=".pte or .ptd files.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="The .ptd to write.")],
    data: Data = None,
    as_json: Json = False,
) -> None:
    """Gather the weights of several files into one .ptd. Equal weights are stored once."""
    _ptd_name(output)
    with contextlib.ExitStack() as stack, progress("Merging", in_bytes=True) as advance:
        opened = [stack.enter_context(open_weights(f, data or (), complete=True)) for f in files]
        weights = [weight for each in opened for weight in each]
        written = weight_moves.write_weights(
            output, weights, _sources(weights, data), advance, stack.close
        )
    _report([output], written, as_json)


@app.command()
def diff(
    old: PteOrPtd,
    new: PteOrPtd,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="Write what only NEW has to this .ptd.")
    ] = None,
    data: Data = None,
    as_json: Json = False,
) -> None:
    """Show which weights differ between two files."""
    with contextlib.ExitStack() as stack:
        before = stack.enter_context(open_weights(old, data or ()))
        after = stack.enter_context(open_weights(new, data or (), complete=output is not None))
        rows = weight_files.compare(before, after)
        fresh = [weight for status, weight in rows if status in ("changed", "added")]
        if output:
            with progress("Writing", in_bytes=True) as advance:
                sources = _sources([*before, *after], data)
                weight_moves.write_weights(_ptd_name(output), fresh, sources, advance, stack.close)
    if as_json:
        print_json([{"status": status, **_record(weight)} for status, weight in rows])
        return
    if different := [(status, *_cells(weight)) for status, weight in rows if status != "same"]:
        print_table(["Status", "Name", "Type", ">Size", "Key"], different)
    counts = Counter(status for status, _ in rows)
    say(
        ", ".join(
            f"{counts[status]} {status}" for status in ("same", "changed", "added", "removed")
        )
    )
    say(f"Only in {new}: {_total(fresh)}" + (f", written to {output}" if output else ""))


def _sources(weights: Sequence[StoredWeight], data: Sequence[Path] | None) -> set[Path]:
    return {*(data or ()), *(Path(weight.blob.origin) for weight in weights if weight.blob)}


def _ptd_name(path: Path) -> Path:
    if path.suffix != ".ptd":
        raise InputError(f"{path}: a weights file's name must end in .ptd")
    return path


def _record(weight: StoredWeight) -> dict[str, Any]:
    return {
        "key": weight.key,
        "names": weight.names,
        "dtype": weight.layout.scalar_type.name if weight.layout else None,
        "shape": weight.layout.sizes if weight.layout else None,
        "bytes": weight.size,
        "file": weight.blob.origin if weight.blob else None,
    }


def _cells(weight: StoredWeight) -> tuple[str, ...]:
    layout, names = weight.layout, weight.names
    return (
        ", ".join(names[:2]) + (f" and {len(names) - 2} more" if len(names) > 2 else ""),
        f"{layout.scalar_type.name}{list(layout.sizes)}" if layout else "bytes",
        size_text(weight.size),
        weight.key[:12] if is_digest(weight.key) else weight.key,
    )


def _total(weights: Sequence[StoredWeight]) -> str:
    size = size_text(sum(weight.size for weight in weights))
    return f"{len(weights)} weight{'s' * (len(weights) != 1)}, {size}"


def _report(files: Sequence[Path], weights: Sequence[StoredWeight], as_json: bool) -> None:
    if as_json:
        size = sum(weight.size for weight in weights)
        print_json({"files": files, "weights": len(weights), "bytes": size})
    else:
        say(f"Wrote {', '.join(map(str, files))}: {_total(weights)}")
