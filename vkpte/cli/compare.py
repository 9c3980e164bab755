"""`vkpte compare`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

import runtime_shim
from runtime_shim.debugging import Capture, predict_memory, profile
from runtime_shim.debugging.captures import is_capture
from runtime_shim.inputs import arrange, signature_of
from serialization import InputError
from serialization.model import Model, find_method
from vkpte import debugging
from vkpte.cli.options import (
    Data,
    Device,
    Html,
    Inputs,
    Json,
    MemoryBudget,
    Revision,
    TrustCode,
    Verify,
    check_writable,
)
from vkpte.debugging import Comparison, Error, Row
from vkpte.debugging.comparing import flat_inputs
from vkpte.files.arrays import read_inputs
from vkpte.output import note, print_json, print_table, progress, say
from vkpte.reports import Page, Section, write_page
from vkpte.reports.sentences import memory_lines, output_lines, time_lines, verdict_line
from vkpte.reports.tables import module_text, snr_text

_ALL_SHOWN, _SOME = 40, 10
_MEASURES = [">Max", ">MSE", ">SNR dB", ">Cosine", ">NaN"]


def compare(
    model: Annotated[
        str, typer.Argument(help="A .pt2 file, a Hugging Face name or folder, or a capture.")
    ],
    file: Annotated[Path, typer.Argument(help="The .pte file to run here, or a capture.")],
    inputs: Inputs = None,
    method: Annotated[str | None, typer.Option(help="Default: a capture's, or forward.")] = None,
    tolerance: Annotated[
        float | None, typer.Option(help="Each operator's relative error. Default: by precision.")
    ] = None,
    html: Html = None,
    everything: Annotated[bool, typer.Option("--all", help="List every operator.")] = False,
    data: Data = None,
    device: Device = None,
    memory_budget: MemoryBudget = None,
    verify: Verify = True,
    as_json: Json = False,
    revision: Revision = None,
    trust_code: TrustCode = False,
) -> None:
    """Name the first operator that differs from the model's. Exits with 1 if there is one."""
    check_writable([html], [model, file, *(data or ()), *(inputs or ())])
    options: dict[str, Any] = {
        "data": data or (),
        "device": device,
        "memory_budget": memory_budget,
        "verify": verify,
    }
    runs_here = file.suffix != ".npz" and not is_capture(file)
    arguments = None
    if runs_here:
        arguments = _arguments(model, file, inputs or [], method, options)
    elif inputs:
        note(f"{file} holds its own inputs, so --inputs is not used")
    with progress(f"Comparing {file.name}"):
        reference = _load(model, method, revision, trust_code) if revision or trust_code else model
        result = debugging.compare(
            reference, file, arguments, method=method, tolerance=tolerance, **options
        )
        if html:
            section = _section(result)
            if runs_here:
                _add_time_and_memory(section, file, arguments, options)
            write_page(html, Page(f"Compare {file.name} with {result.reference}", [section]))
    for line in result.notes:
        note(line)
    if as_json:
        print_json(result.to_json())
    else:
        _print(result, everything)
    if result.first_divergence:
        raise typer.Exit(1)


def _load(name: str, method: str | None, revision: str | None, trust_code: bool) -> Any:
    """The module or the program that the method should compute."""
    from vkpte.sources import load_source
    from vkpte.tasks.record import TASK_METHODS

    inputs: Any = None if name.endswith(".pt2") else {}
    task = method in TASK_METHODS
    source = load_source(name, inputs=inputs, task=task, revision=revision, trust_code=trust_code)
    for line in source.notes:
        note(line)
    return source.module(method or "forward")


def _arguments(
    reference: str, file: Path, items: list[str], method: str | None, options: dict[str, Any]
) -> Any:
    if not items and is_capture(reference):
        with Capture(reference) as capture:
            return capture.inputs
    positional, named = read_inputs(items)
    with Model(file, options["data"], options["verify"]) as opened:
        found = find_method(opened, method or "forward")
        specs = signature_of(found, opened.metadata.methods.get(found.name)).inputs
    if specs and not items:
        raise InputError(f"give --inputs; {file} takes {', '.join(s.name for s in specs)}")
    if named and not positional:
        return named
    return list(arrange(specs, positional, named, f"{file}: {found.name!r}"))


def _section(result: Comparison) -> Section:
    lines = [f"Device: {result.device}", *output_lines(result), *result.notes]
    if result.first_divergence:
        return Section(result.table, lines, result, alert=verdict_line(result))
    return Section(result.table, [verdict_line(result), *lines], result)


def _add_time_and_memory(
    section: Section, file: Path, arguments: Any, options: dict[str, Any]
) -> None:
    method = section.table.method
    with runtime_shim.load(file, **options) as program:
        flat = flat_inputs(arguments, program, method)
        section.profile = profile(program, flat, method=method, runs=3)
    with Model(file, options["data"], options["verify"]) as opened:
        section.footprint = predict_memory(opened, method)
    # The comparison has compiled everything already, so the set-up's times would mislead.
    times = time_lines(section.profile)[:2]
    section.lines = [*section.lines, *times, *memory_lines(section.footprint)]


def _print(result: Comparison, everything: bool) -> None:
    rows = result.operators
    if len(rows) <= _ALL_SHOWN or everything:
        _print_rows(rows, "Operators")
    elif any(row.diverges for row in rows):
        first = next(at for at, row in enumerate(rows) if row.diverges)
        around = rows[max(first - _SOME // 2, 0) : first + _SOME // 2]
        _print_rows(around, f"Around the first divergence; --all lists all {len(rows)} operators")
    else:
        worst = sorted(rows, key=_relative_error, reverse=True)[:_SOME]
        _print_rows(worst, f"The largest errors; --all lists all {len(rows)} operators")
    if losses := result.quantisation_losses[: None if everything else _SOME]:
        ranked = [(module_text(r.module), r.precision, *_cells(r.own)) for r in losses]
        print_table(
            ["Module", "Weights", *_MEASURES], ranked, "Layers that lose most to quantisation"
        )
    say()
    for line in (*output_lines(result), verdict_line(result)):
        say(line)


def _relative_error(row: Row) -> float:
    error = row.own or row.accumulated
    return error.relative if error else 0.0


def _print_rows(rows: Sequence[Row], title: str) -> None:
    lines = []
    for row in rows:
        names = ["!" * row.diverges, module_text(row.module), row.operator]
        for kind, error in (("own", row.own), ("accumulated", row.accumulated)):
            if error:
                lines.append((*names, kind, *_cells(error)))
                names = [""] * len(names)
    if lines:
        print_table(["", "Module", "Operator", "Error", *_MEASURES], lines, title)


def _cells(error: Error | None) -> list[str]:
    assert error is not None
    sizes = [f"{error.max_error:.2g}", f"{error.mse:.2g}", snr_text(error.snr_db)]
    return [*sizes, f"{error.cosine:.5f}", str(error.nans)]
