"""`vkpte run`."""

import dataclasses
import time
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

import runtime_shim
from runtime_shim import debugging
from vkpte.commands.options import (
    Data,
    Device,
    Inputs,
    Json,
    MemoryBudget,
    Method,
    Pte,
    Verify,
    check_writable,
)
from vkpte.files.arrays import check_destination, read_arguments, write_arrays
from vkpte.output import note, print_json, print_table, progress, say, size_text

_PREVIEW = 5


def run(
    file: Pte,
    inputs: Inputs = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="Write the outputs to this .npz or .npy.")
    ] = None,
    method: Method = "forward",
    data: Data = None,
    device: Device = None,
    memory_budget: MemoryBudget = None,
    capture: Annotated[
        Path | None, typer.Option(help="Save every call's results here, for `vkpte compare`.")
    ] = None,
    verify: Verify = True,
    as_json: Json = False,
) -> None:
    """Run a .pte file on inputs from .npy or .npz files."""
    # The inputs are read first, so --output may replace one.
    check_writable([output], [file, *(data or ())])
    check_writable([capture], [file, *(data or ()), *(inputs or ()), *filter(None, [output])])
    with runtime_shim.load(
        file, data=data or (), device=device, verify=verify, memory_budget=memory_budget
    ) as program:
        signature = program.signature(method)
        arguments = read_arguments(program, method, inputs or [], file)
        if output:
            check_destination(output, len(signature.outputs))
        # A method may write to its inputs.
        originals = [np.array(argument) for argument in arguments] if capture else []
        started = time.perf_counter()
        with progress(f"Running {file.name}"):
            results = program.run(*arguments, method=method)
        seconds = time.perf_counter() - started
        chosen, stats = program.device, program.stats
        if capture:
            with progress(f"Capturing to {capture}"):
                debugging.capture(program, originals, capture, method=method)
    outputs = {spec.name: array for spec, array in zip(signature.outputs, results, strict=True)}
    if output:
        write_arrays(output, outputs)

    if as_json:
        print_json(
            {
                "device": dataclasses.asdict(chosen) if chosen else None,
                "seconds": seconds,
                "stats": dataclasses.asdict(stats),
                "outputs": [
                    {"name": name, "dtype": a.dtype.name, "shape": a.shape, "first": _first(a)}
                    for name, a in outputs.items()
                ],
            }
        )
        return
    if chosen and chosen.kind == "software":
        note(f"{chosen.name} is a software device; a GPU is much faster")
    print_table(
        ["Output", "Type", "First values"],
        [(name, f"{a.dtype.name}{list(a.shape)}", _preview(a)) for name, a in outputs.items()],
    )
    say(
        f"{seconds:.2f} s on {chosen.name if chosen else 'the CPU'}, loading included; "
        f"{size_text(stats.peak_device_bytes)} of device memory"
    )


def _first(array: np.ndarray) -> list[Any]:
    """JSON has no infinity or NaN, so those are text."""
    return [
        str(value) if isinstance(value, float) and not np.isfinite(value) else value
        for value in array.flat[:_PREVIEW].tolist()
    ]


def _preview(array: np.ndarray) -> str:
    values = [f"{value:.5g}" if isinstance(value, float) else str(value) for value in _first(array)]
    return " ".join(values + ["..."] * (array.size > _PREVIEW))
