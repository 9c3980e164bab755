"""`vkpte profile` and `vkpte tune`, which time a file's kernels."""

import dataclasses
from pathlib import Path
from typing import Annotated, Any

import typer

import runtime_shim
from runtime_shim import debugging, tuning
from runtime_shim.debugging.calls import CPU, call_table
from serialization.model import Model
from vkpte.cli.options import (
    Data,
    Device,
    Html,
    Inputs,
    Json,
    MemoryBudget,
    Method,
    Pte,
    check_writable,
)
from vkpte.files.arrays import made_up, read_arguments
from vkpte.output import note, print_json, print_table, progress, say, size_text, warnings_as_notes
from vkpte.reports import Page, Section, write_page, write_trace
from vkpte.reports.perfetto import rates
from vkpte.reports.sentences import memory_lines, time_lines
from vkpte.reports.tables import module_text

_SHOWN = 20


@warnings_as_notes()
def profile(
    file: Pte,
    inputs: Inputs = None,
    method: Method = "forward",
    runs: Annotated[int, typer.Option(min=1, help="Timed runs, after one to warm up.")] = 5,
    trace: Annotated[Path | None, typer.Option(help="Write a JSON trace for Perfetto.")] = None,
    html: Html = None,
    everything: Annotated[bool, typer.Option("--all", help="List every call.")] = False,
    data: Data = None,
    device: Device = None,
    memory_budget: MemoryBudget = None,
    as_json: Json = False,
) -> None:
    """Time every call on the device. Inputs are made up unless --inputs gives them."""
    check_writable([trace, html], [file, *(data or ()), *(inputs or ())])
    with runtime_shim.load(
        file, data=data or (), device=device, memory_budget=memory_budget
    ) as program:
        specs = program.signature(method).inputs
        if inputs or not specs:
            arguments = read_arguments(program, method, inputs or [], file)
        else:
            arguments = [made_up(spec) for spec in specs]
            note("the inputs are made up, at their largest shapes; give real ones with --inputs")
        with progress(f"Profiling {file.name}"):
            result = debugging.profile(program, arguments, method=method, runs=runs)
        peak = program.stats.peak_device_bytes
    lines = [*time_lines(result), f"Peak device memory: {size_text(peak)}"]
    if trace:
        write_trace(trace, result)
    if html:
        with Model(file, data or ()) as model:
            table = call_table(model, result.method)
            footprint = debugging.predict_memory(model, result.method)
        section = Section(table, lines + memory_lines(footprint), None, result, footprint)
        write_page(html, Page(f"Profile {file.name}", [section]))
    if as_json:
        print_json(_record(result) | {"peak_device_bytes": peak})
        return
    _print(result, everything)
    say()
    for line in lines:
        say(line)


def _record(result: debugging.Profile) -> dict[str, Any]:
    content: dict[str, Any] = dataclasses.asdict(result) | {"gpu_seconds": result.gpu_seconds}
    for call, record in zip(result.calls, content["calls"], strict=True):
        record |= rates(call)
        for dispatch, part in zip(call.dispatches, record["dispatches"], strict=True):
            part |= rates(dispatch)
    return content


def _print(result: debugging.Profile, everything: bool) -> None:
    calls, title = result.calls, "Calls, in running order"
    total = sum(call.seconds for call in calls) or 1.0
    if len(calls) > _SHOWN and not everything:
        title = f"The {_SHOWN} slowest of {len(calls)} calls; --all lists every one"
        calls = sorted(calls, key=lambda call: -call.seconds)[:_SHOWN]
    numbers = [">ms", ">Share", ">GFLOP/s", ">GB/s"]

    def cells(work: debugging.CallTime | debugging.DispatchTime) -> list[str]:
        time = [f"{work.seconds * 1000:.3f}", f"{work.seconds / total:.1%}"]
        return time + [f"{rate:.1f}" if work.bytes else "" for rate in (work.gflops, work.gbps)]

    def name(call: debugging.CallTime) -> str:
        return " + ".join([call.operator, *call.fused]) + " (CPU)" * (call.delegate == CPU)

    rows = [(module_text(call.module), name(call), *cells(call)) for call in calls]
    print_table(["Module", "Operator", *numbers], rows, title)
    print_table(["Shader", *numbers], [(s.shader, *cells(s)) for s in result.shaders], "By shader")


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
