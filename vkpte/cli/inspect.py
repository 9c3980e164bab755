"""`vkpte inspect`."""

from collections import Counter
from typing import Annotated, Any

import typer

from runtime_shim.debugging import predict_memory
from runtime_shim.debugging.calls import call_table
from runtime_shim.host.foreign import REMEDY, has_executorch
from serialization import InputError
from serialization.model import Model
from serialization.pte.ptd import is_ptd
from serialization.stock.verdict import stock_verdict
from vkpte.cli.options import Data, Html, Json, PteOrPtd, check_writable
from vkpte.cli.weights import list_weights
from vkpte.files.inspection import summarise
from vkpte.output import print_json, print_table, say, size_text
from vkpte.reports import Page, Section, write_page
from vkpte.reports.sentences import memory_lines

_WEIGHTS_SHOWN = 20


def inspect(
    file: PteOrPtd,
    data: Data = None,
    graph: Annotated[bool, typer.Option("--graph", help="List every delegated call.")] = False,
    everything: Annotated[bool, typer.Option("--all", help="List every weight.")] = False,
    html: Html = None,
    as_json: Json = False,
) -> None:
    """Show a file's methods, operators, weights and predicted memory. Needs no device."""
    check_writable([html], [file, *(data or ())])
    if is_ptd(file):
        if html:
            raise InputError(f"{file} holds only weights; --html needs a .pte file")
        list_weights(file, data, as_json)
        return
    with Model(file, data or ()) as model:
        tables = {name: call_table(model, name) for name in model.program.methods}
        footprints = {name: predict_memory(model, name) for name in tables}
        verdict = stock_verdict(model.program.methods.values())
        summary = summarise(model, tables, footprints, verdict, graph)
    lines, weights = _file_lines(summary), summary["weights"]["items"]
    if html:
        sections = [
            Section(
                tables[name := method["name"]],
                [*_method_lines(method), *memory_lines(footprints[name])],
                footprint=footprints[name],
            )
            for method in summary["methods"]
        ]
        write_page(html, Page(f"Inspect {file.name}", sections, lines, weights, verdict.lines()))
    if as_json:
        print_json(summary)
        return
    for line in (*lines, *verdict.lines()):
        say(line)
    for method in summary["methods"]:
        _print_method(method)
        say()
        for line in memory_lines(footprints[method["name"]]):
            say(line)
    _print_weights(weights, everything)


def _file_lines(summary: dict[str, Any]) -> list[str]:
    weights, debug = summary["weights"], summary["debug_info_bytes"]
    places = f", in {', '.join(weights['files'])}" if weights["files"] else ""
    lines = [
        f"{summary['file']}: {size_text(summary['bytes'])}",
        f"Weights: {weights['count']}, {size_text(weights['bytes'])}{places}",
    ]
    if weights["inline_bytes"]:
        lines.append(f"Constants inside the delegates: {size_text(weights['inline_bytes'])}")
    if missing := weights["missing"]:
        lines.append(f"Missing weights: {len(missing)}; give their .ptd file with --data")
    if backends := summary["needs_executorch"]:
        state = "which is installed" if has_executorch() else f"so `{REMEDY}`"
        lines.append(f"Its delegates for {', '.join(backends)} need ExecuTorch's runtime, {state}")
    for item in summary["objects"]:
        size = "missing" if item["bytes"] is None else size_text(item["bytes"])
        lines.append(f"Object {item['name']!r}: {item['kind']}, {size}")
    return [*lines, f"Debug information: {size_text(debug) if debug else 'none'}"]


def _type(spec: dict[str, Any]) -> str:
    default = spec["default"]
    return f"{spec['type']}" + (f" (optional, default {default['fill']:g})" if default else "")


def _method_lines(method: dict[str, Any]) -> list[str]:
    sides = (
        f"{side.title()}: " + ", ".join(f"{s['name']}: {_type(s)}" for s in method[side])
        for side in ("inputs", "outputs")
    )
    gpu, cpu = (sum(method[f"{side}_operators"].values()) for side in ("gpu", "cpu"))
    reasons = (
        f"Left on the CPU: {item['operator']} in {item['layer']!r}: {item['reason']}"
        for item in method["cpu_reasons"]
    )
    calls = f"Partitions: {len(method['partitions'])}, with {gpu} calls; CPU operators: {cpu}"
    return [*sides, calls, *dict.fromkeys(reasons)]


def _print_method(method: dict[str, Any]) -> None:
    delegates = ", ".join(f"{n} x {name}" for name, n in Counter(method["delegates"]).items())
    print_table(
        ["", "Name", "Type"],
        [(side[:-1], s["name"], _type(s)) for side in ("inputs", "outputs") for s in method[side]],
        f"Method {method['name']!r}: {delegates or 'no delegate'}",
    )
    if method["partitions"]:
        say()
        print_table(
            [">Partition", ">Calls", ">Weights", "From", "To"],
            [
                (
                    number,
                    part["calls"],
                    size_text(part["weight_bytes"]),
                    part["first_module"] or "",
                    part["last_module"] or "",
                )
                for number, part in enumerate(method["partitions"])
            ],
        )
    rows = [(name, count, "GPU") for name, count in method["gpu_operators"].items()]
    rows += [
        (name, count, "CPU, needs torch" if name in method["needs_torch"] else "CPU")
        for name, count in method["cpu_operators"].items()
    ]
    say()
    print_table(["Operator", ">Calls", "Runs on"], rows)
    if reasons := method["cpu_reasons"]:
        explained = [(item["operator"], item["layer"], item["reason"]) for item in reasons]
        print_table(["Operator", "Layer", "Reason"], explained, "Left on the CPU")
    for number, calls in enumerate(method.get("calls", [])):
        say()
        say(f"Delegate {number}")
        for position, call in enumerate(calls):
            say(f"{position:5} {call}")


def _print_weights(weights: list[dict[str, Any]], everything: bool) -> None:
    shown, title = weights, "Weights"
    if len(weights) > _WEIGHTS_SHOWN and not everything:
        shown = sorted(weights, key=lambda weight: -weight["bytes"])[:_WEIGHTS_SHOWN]
        title = f"The {len(shown)} largest of {len(weights)} weights; --all lists every one"
    rows = [
        (
            ", ".join(weight["names"]) or weight["key"][:12],
            weight["type"],
            size_text(weight["bytes"]),
            weight["calls"],
            ", ".join(weight["methods"]),
        )
        for weight in shown
    ]
    if rows:
        print_table(["Names", "Type", ">Size", ">Calls", "Methods"], rows, title)
