"""Judge one delegated call against the table of ExecuTorch's C++ runtime."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from serialization.stock.kernels import KERNELS
from serialization.stock.operators import GPU_OPERATORS
from serialization.stock.rules import BYTE, CHANNELS_PACKED, StockKernel, is_buffer
from serialization.vk.graph import (
    BoolList,
    DoubleList,
    IntList,
    OperatorCall,
    SymInt,
    ValueList,
    VkDataType,
    VkGraph,
    VkTensor,
)

GUARDED = "vkpte.guarded"
"""A graph whose last value is this string has calls that correct the runtime's inexact kernels."""


@dataclass(frozen=True)
class Fault:
    reason: str
    stops: bool = True
    """False if the call runs, and differs only in precision or on unusual values."""


def operands(graph: VkGraph, call: OperatorCall) -> list[Any]:
    """The call's arguments and then its output, with every kind of list as a Python list."""

    def resolve(index: int) -> Any:
        value = graph.values[index]
        if isinstance(value, ValueList):
            return [graph.values[item] for item in value.items]
        return list(value.items) if isinstance(value, IntList | DoubleList | BoolList) else value

    return [resolve(index) for index in call.args]


def judge(name: str, args: Sequence[Any], resized: bool) -> Fault | None:
    """The worst that the runtime does with this call. `resized`: its sizes may change."""
    if name not in GPU_OPERATORS:
        return Fault("the runtime has no such operator")
    if name not in KERNELS:
        return None
    kernel = KERNELS[name]
    try:
        if reason := next(_operand_faults(name, kernel, args), None):
            return Fault(reason)
        rules = [rule for rule in kernel.rules if resized or not rule.when_resized]
        rules.sort(key=lambda rule: not rule.stops)
        return next((Fault(r.reason, r.stops) for r in rules if r.applies(*args)), None)
    except (AttributeError, LookupError, TypeError, ValueError, ZeroDivisionError):
        # The file is not trusted, so an argument may have any type.
        return Fault("its arguments do not fit the operator's schema")


def _operand_faults(name: str, kernel: StockKernel, args: Sequence[Any]) -> Iterator[str]:
    result = _items(args[-1])[0]
    typed, computed = [], [result]
    for number, (slot, arg) in enumerate(zip(kernel.slots, args[:-1], strict=True), 1):
        if slot == "." and any(isinstance(item, SymInt) for item in _items(arg)):
            yield f"it reads argument {number} only once, so that cannot be a dynamic size"
        if slot in ".n" or (slot.islower() and arg is None):
            continue
        for tensor in _items(arg):
            if not isinstance(tensor, VkTensor):
                yield f"argument {number} must be a tensor"
            elif slot in "CcQ" and tensor.constant_id < 0:
                yield f"argument {number} must be a constant"
            elif slot in "TtLMI" and tensor.constant_id >= 0:
                yield f"argument {number} is a constant that was not prepacked"
            elif slot == "I" and tensor.datatype != VkDataType.INT32:
                yield "its indices must be int32"
            elif slot == "M" and tensor.datatype not in BYTE:
                yield "its mask must be bool"
            if slot not in "MIQ":
                typed.append(tensor)
            if slot != "I" and tensor.constant_id < 0:
                computed.append(tensor)

    dtype = (typed or [result])[0].datatype
    if dtype not in kernel.dtypes:
        yield f"it has no kernel for {dtype.name.lower()}"
    if any(tensor.datatype != dtype for tensor in typed):
        yield "its operands must have one dtype"
    gives = dtype if kernel.gives is None else kernel.gives
    if gives not in (VkDataType.UNSET, result.datatype):
        yield f"it gives {gives.name.lower()}, not {result.datatype.name.lower()}"
    # Batch norm's other results are always empty.
    given = [item for arg in args[:-1] for item in _items(arg) if isinstance(item, VkTensor)]
    for tensor in (*given, result):
        if 0 in tensor.dims:
            yield "it takes no empty tensor"
        if len(tensor.dims) > kernel.rank:
            yield f"it takes at most {kernel.rank} axes"
    if kernel.slots.startswith("EE") and not result.dims:
        yield "it cannot broadcast two tensors that have no axes"
    if name != "aten.clone.default" and len(set(map(is_buffer, computed))) > 1:
        yield "it cannot mix buffers and textures"
    if kernel.channels_packed and (is_buffer(result) or result.memory_layout != CHANNELS_PACKED):
        yield "it needs a channels-packed texture"


def _items(arg: Any) -> list[Any]:
    return arg if isinstance(arg, list) else [arg]
