"""`vkpte inspect`."""

import dataclasses
from collections import Counter
from pathlib import Path
from typing import Annotated, Any

import typer

from runtime_shim.inputs import signature_of
from runtime_shim.interpreter import torch_operators
from serialization import pte
from serialization.model import Model
from serialization.vk_graph import (
    BoolList,
    DoubleList,
    IntList,
    SymInt,
    ValueList,
    VkGraph,
    VkTensor,
)
from vkpte.commands.options import Data, Json
from vkpte.commands.weights import list_weights
from vkpte.output import print_json, print_table, say, size_text
from vkpte.weight_files import is_ptd, weights_of


def inspect(
    file: Annotated[Path, typer.Argument(help="A .pte or .ptd file.")],
    data: Data = None,
    graph: Annotated[bool, typer.Option("--graph", help="List every delegated call.")] = False,
    as_json: Json = False,
) -> None:
    """Show a file's methods, operators, weights and objects. Needs no device."""
    if is_ptd(file):
        list_weights(file, data, as_json)
        return
    with Model(file, data or ()) as model:
        weights = weights_of(model)
        summary: dict[str, Any] = {
            "file": str(file),
            "bytes": model.program.file.size,
            "methods": [_method(model, m, graph) for m in model.program.methods.values()],
            "weights": {
                "count": len(weights),
                "bytes": sum(weight.size for weight in weights),
                "files": list(dict.fromkeys(w.blob.origin for w in weights if w.blob)),
                "missing": [weight.key for weight in weights if not weight.blob],
                "inline_bytes": sum(source.inline.size for source in model.graphs.values()),
            },
            "objects": [
                {
                    "name": name,
                    "kind": info.kind,
                    "bytes": model.data[info.key].size if info.key in model.data else None,
                }
                for name, info in model.metadata.objects.items()
            ],
        }
    if as_json:
        print_json(summary)
    else:
        _print(summary)


def _method(model: Model, method: pte.Method, with_calls: bool) -> dict[str, Any]:
    signature = signature_of(method, model.metadata.methods.get(method.name))
    graphs = [model.graphs[d.blob].graph for d in method.delegates if d.blob in model.graphs]
    steps = [step for step in method.instructions if isinstance(step, pte.KernelCall)]
    summary = {
        "name": method.name,
        "inputs": [dataclasses.asdict(s) | {"type": str(s)} for s in signature.inputs],
        "outputs": [dataclasses.asdict(s) | {"type": str(s)} for s in signature.outputs],
        "delegates": [delegate.backend for delegate in method.delegates],
        "gpu_operators": dict(Counter(c.name for g in graphs for c in g.chain).most_common()),
        "cpu_operators": dict(Counter(method.operators[s.operator] for s in steps).most_common()),
        "needs_torch": torch_operators(method),
        "cpu_reasons": [
            dataclasses.asdict(item)
            for item in model.metadata.cpu_operators
            if item.method == method.name
        ],
    }
    if with_calls:
        summary["calls"] = [
            [f"{c.name}({', '.join(_value(g, arg) for arg in c.args)})" for c in g.chain]
            for g in graphs
        ]
    return summary


def _value(graph: VkGraph, index: int) -> str:
    value = graph.values[index]
    if isinstance(value, VkTensor):
        sigil = "%" if value.constant_id < 0 else "const%"
        return f"{sigil}{index}:{value.datatype.name.lower()}{list(value.dims)}"
    if isinstance(value, ValueList):
        return f"[{', '.join(_value(graph, item) for item in value.items)}]"
    if isinstance(value, IntList | DoubleList | BoolList):
        return str(list(value.items))
    return f"%{index}:size" if isinstance(value, SymInt) else repr(value)


def _print(summary: dict[str, Any]) -> None:
    weights = summary["weights"]
    say(f"{summary['file']}: {size_text(summary['bytes'])}")
    places = f", in {', '.join(weights['files'])}" if weights["files"] else ""
    say(f"Weights: {weights['count']}, {size_text(weights['bytes'])}{places}")
    if weights["inline_bytes"]:
        say(f"Constants inside the delegates: {size_text(weights['inline_bytes'])}")
    if weights["missing"]:
        say(f"Missing weights: {len(weights['missing'])}; give their .ptd file with --data")
    for item in summary["objects"]:
        size = "missing" if item["bytes"] is None else size_text(item["bytes"])
        say(f"Object {item['name']!r}: {item['kind']}, {size}")
    for method in summary["methods"]:
        delegates = ", ".join(f"{n} x {name}" for name, n in Counter(method["delegates"]).items())
        print_table(
            ["", "Name", "Type"],
            [
                (side[:-1], s["name"], s["type"])
                for side in ("inputs", "outputs")
                for s in method[side]
            ],
            f"Method {method['name']!r}: {delegates or 'no delegate'}",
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
