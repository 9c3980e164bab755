"""16-bit storage: for bfloat16, for caches, and for all that precision="fp16" would not spoil.

A value is *wide* if it may leave half's range: a square, a sum, a mask made of the lowest float, a
position. It stays float32, and so does whatever is computed from it, up to the next call that
brings the range back.

A value is *exact* if a reader would magnify its rounding: the argument of a logarithm or a sine, a
divisor. It stays float32, and so does what it is computed from, back to the last product or norm.

The example inputs show some values to be either. The rules here cover what other inputs could do.
"""

import math
from collections.abc import Iterable
from typing import Any

import torch

from serialization.operator_table import Trait, base_name, family, has_trait
from serialization.vk.graph import CHECKS_HALVES
from serialization.vk.operator_names import BFLOAT16_BITS, REPLACEABLE
from vulkan_backend.frontend.half_ranges import (
    HALF_MAX,
    HALF_TINY,
    KEPT_ELEMENTS,
    Float32Values,
    peak,
)
from vulkan_backend.ir.constant import SMALL_BYTES
from vulkan_backend.ir.graph import IrCall, IrGraph, IrState, IrTensor, Size, is_constant

_ATTENTION = "attention", "cached_attention", "scaled_dot_product_attention"


def narrow_to_half(graph: IrGraph, seen: Float32Values) -> None:
    for state in graph.states:
        # This depends only on what all methods share, so they agree on the buffer's dtype.
        initial = state.initial
        narrows = initial.numel > KEPT_ELEMENTS and state.name not in seen.states
        if state.value.dtype == torch.float32 and narrows and fits_half(initial):
            initial.dtype = torch.float16
            store_as_half(state.value)

    exact = _exact_values(graph, seen)
    wide: set[IrTensor] = set()
    for value in graph.users():
        if isinstance(value, IrTensor) and is_constant(value) and value.dtype == torch.float32:
            assert value.constant is not None
            if not fits_half(value):
                wide.add(value)
            elif value in exact or not seen.weights.isdisjoint(value.constant.names):
                continue
            elif value.numel > KEPT_ELEMENTS:
                value.dtype = torch.float16

    for call in graph.calls:
        results = _floats(call.outputs)
        if not results:
            continue
        # An intermediate result has no name, and is judged by the node that it leads to.
        names = {result.node or origin.node for result in results for origin in call.origins[-1:]}
        if not seen.wide.isdisjoint(names) or _is_wide(call, wide):
            wide.update(results)
            continue
        for result in results:
            if (
                call.args["self"].dtype == torch.float16
                if _follows_input(call)
                else result not in exact
            ):
                store_as_half(result)
    graph.remarks.append(CHECKS_HALVES)


def store_as_half(tensor: IrTensor) -> None:
    tensor.dtype, tensor.interface = torch.float16, torch.float32


def _floats(values: Iterable[Any]) -> list[IrTensor]:
    return [v for v in values if isinstance(v, IrTensor) and v.dtype == torch.float32]


def _follows_input(call: IrCall) -> bool:
    return family(call.name) == "View" or has_trait(call.name, Trait.UPDATES)


def _exact_values(graph: IrGraph, seen: Float32Values) -> set[IrTensor]:
    exact = {value for value in _floats(graph.users()) if value.node in seen.exact}
    exact.update(_floats(s.update for s in graph.states if s.value.dtype == torch.float32))
    for call in reversed(graph.calls):
        operands = _floats(call.inputs())
        if call.name == REPLACEABLE:  # Nothing is known of the values that it will hold.
            exact.update(_floats([*operands, call.output]))
        elif _magnifies(call):
            exact.update(operands)
        elif not exact.isdisjoint(call.outputs):
            # Every fused call is a product or a norm, and has no family.
            averages = has_trait(call.name, Trait.AVERAGES) or not family(call.name)
            small = [v for v in operands if is_constant(v) and v.nbytes <= SMALL_BYTES]
            exact.update(small if averages else operands)
    return exact


def _magnifies(call: IrCall) -> bool:
    base = base_name(call.name)
    if base == "div":
        return isinstance(call.args["other"], IrTensor) or bool(call.args.get("rounding_mode"))
    if base == "pow":
        return isinstance(exponent := call.args["exponent"], IrTensor | Size) or exponent < 1
    return has_trait(call.name, Trait.MAGNIFIES) or (
        has_trait(call.name, Trait.CAST) and not call.output.dtype.is_floating_point
    )


def _is_wide(call: IrCall, wide: set[IrTensor]) -> bool:
    base, inputs = base_name(call.name), list(call.inputs())
    if has_trait(call.name, Trait.BOUNDED):
        return False
    if base in _ATTENTION:  # Its result averages the values, whatever the mask and the positions.
        return call.args["value"] in wide
    if has_trait(call.name, Trait.OVERFLOWS) or not wide.isdisjoint(inputs):
        return True
    if _follows_input(call) or family(call.name) == "Indexing":
        return _out_of_range(call.args.get("value"))
    if base == "mul" and call.args["self"] is call.args["other"]:
        return True
    # An integer or a size that becomes a float may be any number.
    counts = any(isinstance(v, IrTensor) and v.dtype in (torch.int32, torch.int64) for v in inputs)
    counts |= any(isinstance(call.args.get(name), Size) for name in ("other", "fill_value", "s"))
    return counts or any(map(_out_of_range, call.args.values()))


def _out_of_range(arg: Any) -> bool:
    if not isinstance(arg, int | float) or not math.isfinite(arg):
        return False
    return abs(arg) > HALF_MAX or 0 < abs(arg) < HALF_TINY


def fits_half(tensor: IrTensor) -> bool:
    assert tensor.constant is not None
    return not _out_of_range(peak(tensor.constant.load()))


def lower_bfloat16(graph: IrGraph) -> None:
    """Express bfloat16, which VK00 lacks: weights keep their 16 bits, and casts still round."""
    for state in graph.states:
        if state.initial.dtype == torch.bfloat16:
            state.initial.dtype = torch.float32

    widened = {
        value: value.like()
        for value in graph.users()
        if isinstance(value, IrTensor) and is_constant(value) and value.dtype == torch.bfloat16
    }
    graph.substitute(widened)
    calls = [IrCall(BFLOAT16_BITS, {"self": bits}, [value]) for bits, value in widened.items()]
    for call in graph.calls:
        if has_trait(call.name, Trait.CAST) and call.output.dtype == torch.bfloat16:
            source, rounded = call.args["self"], call.output
            if source.dtype != torch.float32:
                source = rounded.like(torch.float32)
                call.outputs = [source]
                calls.append(call)
            call = IrCall("vkpte.round_bfloat16.default", {"self": source}, [rounded], call.origins)
        calls.append(call)
    graph.calls = calls


def cache_write(state: IrState, write: IrCall | None) -> IrCall | None:
    """`write`, the call that updates the buffer, if it only overwrites slots by index."""
    if write is None or write.name != "aten.index_put.default":
        return None
    return write if write.args["self"] is state.value and not write.args["accumulate"] else None


def caches(graph: IrGraph) -> list[IrState]:
    """The float32 buffers that are written by index, and then read only by attention."""
    producers, users = graph.producers(), graph.users()
    found = []
    for state in graph.states:
        write = cache_write(state, producers.get(state.update) if state.update else None)
        if not write or users[state.value] != [write]:
            continue
        readers = [user for user in users[write.output] if user]
        attends = all(
            base_name(user.name) in _ATTENTION
            and write.output in (user.args["key"], user.args["value"])
            for user in readers
        )
        if readers and attends and state.value.dtype == torch.float32:
            found.append(state)
    return found


def narrow_caches(graph: IrGraph) -> None:
    """Store a decoder's keys and values as float16, whatever the precision of the rest."""
    narrowed = [state for state in caches(graph) if fits_half(state.initial)]
    for state in narrowed:
        assert state.update
        state.initial.dtype = torch.float16
        store_as_half(state.value)
        store_as_half(state.update)
    if narrowed:
        graph.remarks.append(CHECKS_HALVES)
