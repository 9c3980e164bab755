"""Rewrite a graph, call by call, into the forms that the C++ runtime gets right."""

import math
from collections.abc import Callable, Collection
from typing import Any

from serialization.errors import ExportError
from vulkan_backend.ir.graph import (
    IrCall,
    IrGraph,
    IrTensor,
    Size,
    Value,
    copy_call,
    is_constant,
    map_values,
)
from vulkan_backend.options import Options
from vulkan_backend.passes.folding import computable, fold
from vulkan_backend.stock.narrow_integers import COMPARISONS, wrapped
from vulkan_backend.stock.rules import RULES
from vulkan_backend.stock.storage import HELD, stored, unholdable
from vulkan_backend.stock.writing.shapes import cast
from vulkan_backend.stock.writing.writer import Refused, Writer


def rewrite(
    w: Writer, call: IrCall, find: Callable[[Any], Any], used: Collection[Value]
) -> list[Any]:
    """The call's results, or None for the unused ones. `find` gives an operand's new value."""
    if call.name not in RULES:
        raise Refused("it has no GPU kernel for it")
    wanted = [output in used for output in call.outputs]
    if not any(wanted):
        return [None] * len(wanted)
    computed = [value for value in call.inputs() if not is_constant(find(value))]
    for value in (*computed, *(output for output in call.outputs if output in used)):
        if isinstance(value, IrTensor) and (reason := unholdable(value, w.options)):
            raise Refused(reason)
    first = call.output
    w.origins, w.wanted = call.origins, wanted
    w.result = first.like(stored(first.dtype)) if isinstance(first, IrTensor) else first
    args = map_values(call.args, find)
    if call.name in COMPARISONS:
        # `VulkanPartitioner` cannot change the graph beforehand, as `export()` does.
        args["other"] = wrapped(args["other"], call.args["self"].dtype)
    results = RULES[call.name](w, *args.values())
    results = results if call.returns_list else [results]
    return [
        _conform(w, result, output) if output in used else None
        for result, output in zip(results, call.outputs, strict=True)
    ]


def _conform(w: Writer, result: Any, declared: Value) -> Any:
    if result is None:
        raise Refused("it gives only the first of the results")
    if isinstance(declared, Size):
        return result
    if result.shape != declared.shape:
        raise Refused("its result is not largest when its inputs are")
    w.settle(result, declared.dynamic)
    return cast(w, result, stored(declared.dtype))


def narrowed(w: Writer, value: Any) -> Any:
    """An input or a constant in the dtype in which the runtime holds it."""
    if not isinstance(value, IrTensor):
        return value
    return (
        cast(w, value, stored(value.dtype)) if value.constant else value.like(stored(value.dtype))
    )


def legalise(graph: IrGraph, options: Options) -> None:
    resized = any(isinstance(value, Size) or value.dynamic for value in graph.inputs)
    _Legaliser(graph, Writer(options, resized)).run()


class _Legaliser:
    def __init__(self, graph: IrGraph, writer: Writer) -> None:
        self.graph, self.writer = graph, writer
        self.values: dict[Value, Any] = {}
        self.used = graph.users().keys()
        self.recipes = {value: call for call in computable(graph) for value in call.outputs}

    def run(self) -> None:
        graph = self.graph
        for call in graph.calls:
            for output, result in zip(call.outputs, self._rewrite(call), strict=True):
                if isinstance(result, IrTensor) and not (result.node or result.constant):
                    result.node, result.interface = output.node, output.interface
                self.values[output] = result
        graph.calls = self.writer.calls
        graph.inputs = list(map(self._find, graph.inputs))
        graph.outputs = list(map(self._output, graph.outputs))
        for state in graph.states:
            state.initial, state.value = self._find(state.initial), self._find(state.value)
            state.update = state.update and cast(
                self.writer, self._find(state.update), state.value.dtype
            )

    def _find(self, value: Any) -> Any:
        if value not in self.values:
            self.values[value] = narrowed(self.writer, value)
        return self.values[value]

    def _rewrite(self, call: IrCall) -> list[Any]:
        try:
            return rewrite(self.writer, call, self._find, self.used)
        except Refused:
            # The partitioner assumed that whatever is computed from constants is a constant too.
            for value in (*call.inputs(), *call.outputs):
                self._fold(value)
        if is_constant(call.output):
            return [narrowed(self.writer, output) for output in call.outputs]
        try:
            return rewrite(self.writer, call, self._find, self.used)
        except Refused as reason:
            place = f" in {call.origins[0]}" if call.origins else ""
            raise ExportError(
                f"cannot write {call.name}{place} for the stock runtime: {reason}"
            ) from None

    def _fold(self, value: Value) -> None:
        if value in self.recipes and not is_constant(value):
            call = self.recipes[value]
            for source in call.inputs():
                self._fold(source)
            fold(call)
            for output in call.outputs:
                self.values.pop(output, None)

    def _output(self, declared: Value) -> Any:
        """An output is computed by a call of its own, unless one already computes just that."""
        value = self._find(declared)
        if isinstance(declared, Size):
            return value
        if value.dtype not in HELD:
            raise ExportError(f"the stock runtime cannot return '{declared.node}' as {value.dtype}")
        given = [*self.graph.inputs, *(self._find(state.value) for state in self.graph.states)]
        if value.constant or value in given or value.interface or declared.interface:
            source, value = value, value.like()
            self.writer.calls.append(copy_call(source, value))
        value.interface = declared.interface
        return value


def fuse_clamps(graph: IrGraph) -> None:
    """With `fast_math`, a convolution clamps its own result."""
    producers, users, fused = graph.producers(), graph.users(), set()
    for call in graph.calls:
        if call.name not in ("aten.relu.default", "aten.clamp.default"):
            continue
        x, *limits = call.args.values()
        layer = producers.get(x)
        if layer and layer.name == "aten.convolution.default" and users[x] == [call]:
            low, high = limits or (0.0, None)
            layer.args["low"] = -math.inf if low is None else float(low)
            layer.args["high"] = math.inf if high is None else float(high)
            layer.name, layer.outputs = "et_vk.conv_with_clamp.default", call.outputs
            layer.origins += call.origins
            fused.add(call)
    graph.calls = [call for call in graph.calls if call not in fused]
