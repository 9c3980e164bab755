"""precision="fp16": store float32 values as half, except those that half cannot hold.

A value is *wide* if it may pass 65504, or needs more than 11 bits: a square, a sum, a mask made
of the lowest float, a position. It stays float32, and so does whatever is computed from it, up
to the next call that brings the range back.
"""

import math
from typing import Any

import torch

from vulkan_backend.constant import chunks
from vulkan_backend.ir import Call, Graph, Tensor, is_constant
from vulkan_backend.operators import family

HALF_MAX = 65504.0

# Narrowing an epsilon or a table of frequencies saves nothing and costs accuracy.
_KEPT_ELEMENTS = 256

_WIDENS = {
    *("pow", "exp", "expm1", "sinh", "cosh", "reciprocal", "sum", "prod", "cumsum", "var"),
    *("arange", "bmm"),
}
_BOUNDS = {"sigmoid", "tanh", "erf", "sin", "cos", "hardsigmoid", "rms_norm"}
_BOUNDS |= {"scaled_dot_product_attention"}
# The result is the first argument again, with a part replaced: the runtime may update in place.
_UPDATES = {"index_put", "slice_scatter", "select_scatter", "scatter", "clone"}


def narrow_to_half(graph: Graph) -> None:
    wide: set[Tensor] = set()
    for value in graph.users():
        if isinstance(value, Tensor) and is_constant(value) and value.dtype == torch.float32:
            if not _fits(value):
                wide.add(value)
            elif value.numel > _KEPT_ELEMENTS:
                value.dtype = torch.float16
    for state in graph.states:
        # Decided from the buffer alone, so that every method agrees on its dtype.
        initial = state.initial
        if state.value.dtype == torch.float32 and initial.numel > _KEPT_ELEMENTS and _fits(initial):
            initial.dtype = state.value.dtype = torch.float16

    outputs = set(graph.outputs)
    for call in graph.calls:
        results = [v for v in call.outputs if isinstance(v, Tensor) and v.dtype == torch.float32]
        if not results:
            continue
        if _is_wide(call, wide):
            wide.update(results)
        elif not _follows_input(call) or call.args["self"].dtype == torch.float16:
            for result in results:
                result.dtype = torch.float16
                result.interface = torch.float32 if result in outputs else None


def _base(call: Call) -> str:
    return call.name.split(".")[1]


def _follows_input(call: Call) -> bool:
    return family(call.name) == "View" or _base(call) in _UPDATES


def _is_wide(call: Call, wide: set[Tensor]) -> bool:
    base, inputs = _base(call), list(call.inputs())
    if base in _BOUNDS or (family(call.name) == "Normalisation" and base != "_log_softmax"):
        return False
    if base in _WIDENS or not wide.isdisjoint(inputs):
        return True
    if _follows_input(call) or family(call.name) == "Indexing":
        return _too_large(call.args.get("value"))
    if base == "mul" and call.args["self"] is call.args["other"]:
        return True
    # An integer or a size that becomes a float may be any number.
    counts = any(isinstance(v, Tensor) and v.dtype in (torch.int32, torch.int64) for v in inputs)
    return counts or any(map(_too_large, call.args.values()))


def _too_large(arg: Any) -> bool:
    return isinstance(arg, int | float) and math.isfinite(arg) and abs(arg) > HALF_MAX


def _fits(tensor: Tensor) -> bool:
    assert tensor.constant is not None
    return not any(
        bool((chunk.nan_to_num(0, 0, 0).abs() > HALF_MAX).any())
        for chunk in chunks(tensor.constant.load())
    )
