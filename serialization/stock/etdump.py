"""Writes ETDump, the events of a run in the form that ExecuTorch's Inspector reads (schema ED00).

The elements of the tensors are not in it. They lie in a second file, the debug buffer.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

from flatbuffers import Builder

from serialization.dtypes import ScalarType
from serialization.io.flatbuffer import ONLY_FIELD, Slots, add_numbers, add_table, add_tables

IDENTIFIER = b"ED00"
NO_ID = -1


@dataclass(frozen=True)
class DumpedTensor:
    """Row-major, from `offset` in the debug buffer."""

    scalar_type: ScalarType
    sizes: tuple[int, ...]
    offset: int


@dataclass(frozen=True)
class ProfileEvent:
    """Inside a delegate, `call` is the key of its debug handle map, and the name is metadata."""

    name: str
    start_ns: int
    end_ns: int
    instruction: int = NO_ID
    call: int = NO_ID


@dataclass(frozen=True)
class DebugEvent:
    value: DumpedTensor | bool | int | float
    instruction: int = NO_ID
    call: int = NO_ID
    is_output: bool = False
    """Whether the method returns it."""


@dataclass
class DumpedRun:
    name: str
    events: list[ProfileEvent | DebugEvent] = field(default_factory=list)


class _RootSlot(Slots):
    RUNS = 1


class _RunSlot(Slots):
    NAME = 0
    EVENTS = 3


class _EventSlot(Slots):
    PROFILE = 0
    DEBUG = 2


class _ProfileSlot(Slots):
    NAME = 0
    CHAIN = 1
    INSTRUCTION = 2
    CALL = 3
    METADATA = 5
    START = 6
    END = 7


class _DebugSlot(Slots):
    INSTRUCTION = 1
    VALUE = 2
    CALL = 3


class _ValueSlot(Slots):
    KIND = 0
    TENSOR = 1
    IS_OUTPUT = 7


class _TensorSlot(Slots):
    SCALAR_TYPE = 0
    SIZES = 1
    STRIDES = 2
    OFFSET = 3


_TENSOR_KIND = 5
# A number's kind, the slot of the table around it, and its type there.
_NUMBERS = {int: (1, 3, "q"), bool: (2, 6, "?"), float: (4, 5, "d")}


def etdump_bytes(runs: Sequence[DumpedRun]) -> bytes:
    builder, tables = Builder(1024), []
    for run in runs:
        events = add_tables(builder, [_event(builder, event) for event in run.events])
        fields = {_RunSlot.NAME: builder.CreateString(run.name), _RunSlot.EVENTS: events}
        tables.append(add_table(builder, fields))
    root = add_table(builder, {_RootSlot.RUNS: add_tables(builder, tables)})
    builder.FinishSizePrefixed(root, IDENTIFIER)
    return bytes(builder.Output())


def _event(builder: Builder, event: ProfileEvent | DebugEvent) -> int:
    if isinstance(event, DebugEvent):
        ids = {_DebugSlot.INSTRUCTION: ("i", event.instruction), _DebugSlot.CALL: ("i", event.call)}
        table = add_table(builder, {_DebugSlot.VALUE: _value(builder, event)}, ids)
        return add_table(builder, {_EventSlot.DEBUG: table})
    if event.call == NO_ID:
        name = {_ProfileSlot.NAME: builder.CreateString(event.name)}
    else:
        name = {_ProfileSlot.METADATA: builder.CreateByteVector(event.name.encode())}
    scalars = {
        _ProfileSlot.CHAIN: ("i", NO_ID if event.instruction == NO_ID else 0),
        _ProfileSlot.INSTRUCTION: ("i", event.instruction),
        _ProfileSlot.CALL: ("i", event.call),
        _ProfileSlot.START: ("Q", event.start_ns),
        _ProfileSlot.END: ("Q", event.end_ns),
    }
    return add_table(builder, {_EventSlot.PROFILE: add_table(builder, name, scalars)})


def _value(builder: Builder, event: DebugEvent) -> int:
    value = event.value
    if isinstance(value, DumpedTensor):
        kind, slot, member = _TENSOR_KIND, _ValueSlot.TENSOR, _tensor(builder, value)
    else:
        kind, slot, code = _NUMBERS[type(value)]
        member = add_table(builder, {}, {ONLY_FIELD: (code, value)})
    is_output = add_table(builder, {}, {ONLY_FIELD: ("?", event.is_output)})
    fields = {slot: member, _ValueSlot.IS_OUTPUT: is_output}
    return add_table(builder, fields, {_ValueSlot.KIND: ("b", kind)})


def _tensor(builder: Builder, tensor: DumpedTensor) -> int:
    strides, step = [], 1
    for size in reversed(tensor.sizes):
        strides.append(step)
        step *= size
    vectors = {
        _TensorSlot.SIZES: add_numbers(builder, "q", tensor.sizes),
        _TensorSlot.STRIDES: add_numbers(builder, "q", strides[::-1]),
    }
    scalars = {
        _TensorSlot.SCALAR_TYPE: ("b", int(tensor.scalar_type)),
        _TensorSlot.OFFSET: ("q", tensor.offset),
    }
    return add_table(builder, vectors, scalars)
