"""Recognise the rotary embedding, `x * cos + cat(-x[half:], x[:half]) * sin`, as one call."""

from collections.abc import Mapping
from typing import Any

from vulkan_backend.ir.graph import IrCall, IrGraph, IrTensor

_MUL = "aten.mul.Tensor"


def fuse_rotary(graph: IrGraph) -> None:
    producers = graph.producers()
    for call in graph.calls:
        if call.name != "aten.add.Tensor" or call.args["alpha"] != 1:
            continue
        straight, turned = producers.get(call.args["self"]), producers.get(call.args["other"])
        if not (straight and turned and straight.name == turned.name == _MUL):
            continue
        x, cos, sin = straight.args["self"], straight.args["other"], turned.args["other"]
        result = call.output
        if not all(isinstance(v, IrTensor) and v.dtype == result.dtype for v in (x, cos, sin)):
            continue
        if not result.dtype.is_floating_point or x.shape != result.shape or len(x.shape) < 2:
            continue
        if steps := _rotated_halves(turned.args["self"], x, producers):
            steps += [straight, turned, call]
            call.origins = tuple(origin for step in steps for origin in step.origins)
            call.name, call.evaluate = "vkpte.rotary.default", None
            call.args = {"input": x, "cos": cos, "sin": sin}


def _rotated_halves(value: Any, x: IrTensor, producers: Mapping[Any, IrCall]) -> list[IrCall]:
    """The calls that make `value` from `x`, if that is what it is."""
    last_axis, width = (-1, len(x.shape) - 1), x.shape[-1]

    def is_part(call: IrCall, start: int, end: int) -> bool:
        if call.name != "aten.slice_copy.Tensor" or call.args["self"] is not x:
            return False
        span = [call.args[name] for name in ("start", "end", "step")]
        if call.args["dim"] not in last_axis or not all(isinstance(n, int | None) for n in span):
            return False
        return slice(*span).indices(width) == (start, end, 1)

    cat = producers.get(value)
    if cat is None or cat.name != "aten.cat.default" or cat.args["dim"] not in last_axis:
        return []
    if width % 2 or len(cat.args["tensors"]) != 2:
        return []
    negation, first = map(producers.get, cat.args["tensors"])
    if first is None or negation is None or negation.name != "aten.neg.default":
        return []
    second = producers.get(negation.args["self"])
    if second and is_part(first, 0, width // 2) and is_part(second, width // 2, width):
        return [first, second, negation, cat]
    return []
