"""`vkpte tune`."""

import dataclasses
from pathlib import Path
from typing import Annotated

import typer

import runtime_shim
from runtime_shim import tuning
from vkpte.arrays import read_inputs
from vkpte.commands.options import Data, Device, Inputs, Json, Method
from vkpte.output import note, print_json, print_table, progress, say


def tune(
    file: Annotated[Path, typer.Argument(help="The .pte file.")],
    inputs: Inputs = None,
    method: Method = "forward",
    data: Data = None,
    device: Device = None,
    as_json: Json = False,
) -> None:
    """Find this device's fastest kernels for a file, and remember them for later loads.

    It tunes for the shapes of the given inputs, or else for every method's largest shapes.
    """
    with runtime_shim.load(file, data=data or (), device=device) as program:
        if inputs:
            positional, named = read_inputs(inputs)
            program.run(*positional, method=method, **named)
        else:
            program.prepare()
        with progress(f"Tuning {file.name}") as advance:
            results = tuning.tune(program, advance)
    if as_json:
        print_json([dataclasses.asdict(result) for result in results])
        return
    rows = []
    for result in results:
        before, after = (result.seconds[name] * 1e3 for name in (result.default, result.winner))
        rows.append(
            (result.problem, result.default, f"{before:.3f}", result.winner, f"{after:.3f}")
        )
        for name in result.wrong:
            note(
                f"{name} answers {result.problem} wrongly on this device, so it is not used for it"
            )
    if rows:
        print_table(["Batch x rows x columns x depth", "Default", ">ms", "Fastest", ">ms"], rows)
    changed = sum(result.winner != result.default for result in results)
    say(f"{changed} of {len(results)} matrix products get another kernel")
