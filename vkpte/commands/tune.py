"""`vkpte tune`."""

import dataclasses

import runtime_shim
from runtime_shim import tuning
from vkpte.commands.options import Data, Device, Inputs, Json, Method, Pte
from vkpte.files.arrays import read_arguments
from vkpte.output import note, print_json, print_table, progress, say, warnings_as_notes


@warnings_as_notes()
def tune(
    file: Pte,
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
            program.run(*read_arguments(program, method, inputs, file), method=method)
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
