"""The logarithm of a probability is computed from what the probability was made of.

A GPU may flush subnormal floats to zero, so `log(softmax(x))` would be minus infinity below e^-87.
torch's is finite until its float32 underflows, and the rewritten one ends at the same place.
"""

import math
from collections.abc import Iterator
from dataclasses import replace

import torch

from serialization.operator_table import base_name, family
from vulkan_backend.ir.graph import IrCall, IrGraph, IrTensor
from vulkan_backend.passes.attention.editor import Editor

_BASES = {"aten.log.default": math.e, "aten.log2.default": 2, "aten.log10.default": 10}
_UNDERFLOW = -150 * math.log(2)  # Below this, exp() rounds to zero.
_OVERFLOW = 128 * math.log(2)
_LINEAR_BELOW = -20.0  # There, softplus(x) is exp(x) to float32's precision.
# These only pick among their input's elements, so a logarithm may as well come before them.
_PICKS = ("gather", "index", "index_select", "flip", "repeat", "clone", "amax", "amin")


def stabilise_logarithms(graph: IrGraph) -> None:
    editor = Editor(graph)
    for call in editor.visit():
        if call.name not in _BASES or call.output.dtype != torch.float32:
            continue
        *picks, source = _steps_back(editor, call.args["self"])
        if source is None or (value := _logarithm(editor, source)) is None:
            continue
        for pick in reversed(picks):
            assert pick is not None
            name, args = pick.name.removeprefix("aten."), pick.args | {"self": value}
            value = editor.add(name, replace(pick.output, node=""), **args)
        factor = 1 / math.log(_BASES[call.name])
        call.name, call.evaluate = "aten.mul.Tensor", None
        call.args = {"self": value, "other": factor}


def _steps_back(editor: Editor, value: IrTensor) -> Iterator[IrCall | None]:
    """The calls that pick `value`'s elements, from the last, then the one that computes them."""
    while (call := editor.producer(value)) and _only_picks(call):
        yield call
        value = call.args["self"]
    yield call


def _only_picks(call: IrCall) -> bool:
    picks = family(call.name) == "View" or base_name(call.name) in _PICKS
    return picks and call.name.startswith("aten.") and not call.returns_list


def _logarithm(editor: Editor, call: IrCall) -> IrTensor | None:
    """The natural logarithm of the call's result, if the call is an exponential of some kind."""
    x, base = call.args.get("self"), base_name(call.name)
    if not isinstance(x, IrTensor) or x.dtype != torch.float32:
        return None

    def of(name: str, /, **args: object) -> IrTensor:
        return editor.pointwise(name, torch.float32, **args)

    def infinite(value: IrTensor, comparison: str, bound: float) -> IrTensor:
        beyond = editor.pointwise(f"{comparison}.Scalar", torch.bool, self=value, other=bound)
        fill = math.copysign(math.inf, bound)
        return of("masked_fill.Scalar", self=value, mask=beyond, value=fill)

    if base == "_softmax":
        result = editor.add("_log_softmax.default", replace(call.output, node=""), **call.args)
        return infinite(result, "lt", _UNDERFLOW)
    if base == "exp":
        return infinite(infinite(x, "lt", _UNDERFLOW), "gt", _OVERFLOW)
    if base == "sigmoid":
        # torch divides by 1 + exp(-x), so its sigmoid is zero once that overflows.
        softened = of("softplus.default", self=of("neg.default", self=x), beta=1, threshold=20)
        return infinite(of("neg.default", self=softened), "lt", -_OVERFLOW)
    if base == "softplus" and call.args["beta"] == 1:
        is_tiny = editor.pointwise("lt.Scalar", torch.bool, self=x, other=_LINEAR_BELOW)
        tiny, usual = infinite(x, "lt", _UNDERFLOW), of("log.default", self=call.output)
        return of("where.self", condition=is_tiny, self=tiny, other=usual)
    return None
