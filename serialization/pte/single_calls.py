"""Writes a .pte in which each method is one call of a delegate from another file."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import BinaryIO

from flatbuffers import Builder

from serialization import pte, segments
from serialization.io.flatbuffer import UnionSlot, add_numbers, add_table, add_tables
from serialization.pte.reader import HEADER, HEADER_MAGIC, IDENTIFIER
from serialization.pte.schema import (
    AllocationSlot,
    BlobSlot,
    ChainSlot,
    DelegateSlot,
    Dynamism,
    InstructionKind,
    InstructionSlot,
    MethodSlot,
    OffsetsSlot,
    ProgramSlot,
    SpecSlot,
    TensorSlot,
    ValueKind,
)
from serialization.segments import Entry

_ARENA = 1  # The first is reserved.
_SLACK = 64  # XNNPACK's kernels read a little past the end of a tensor.


@dataclass(frozen=True)
class SingleCall:
    """`args`, `inputs` and `outputs` are indices into `tensors`."""

    delegate: pte.PteDelegate
    tensors: Sequence[pte.PteTensor]
    args: Sequence[int]
    inputs: Sequence[int]
    outputs: Sequence[int]


def write_single_calls(
    file: BinaryIO, methods: Mapping[str, SingleCall], named_data: Sequence[Entry]
) -> None:
    blobs = list(dict.fromkeys(call.delegate.blob for call in methods.values()))
    # The first segment holds the constants, of which there are none.
    entries = [Entry.of("constants", b""), *(Entry.of("delegate", blob) for blob in blobs)]
    places = {blob: at for at, blob in enumerate(blobs, 1)}
    builder = Builder(1024)
    plans = [_method(builder, n, call, places[call.delegate.blob]) for n, call in methods.items()]
    keys = [segments.add_key(builder, e.key, at) for at, e in enumerate(named_data, len(entries))]
    entries += named_data
    segment_tables, data_size = segments.add_segments(builder, entries)
    constants = add_table(builder, {OffsetsSlot.OFFSETS: add_numbers(builder, "Q", [0])})
    root = {
        ProgramSlot.METHODS: add_tables(builder, plans),
        ProgramSlot.SEGMENTS: segment_tables,
        ProgramSlot.CONSTANT_OFFSETS: constants,
        ProgramSlot.NAMED_DATA: add_tables(builder, keys),
    }
    builder.Finish(add_table(builder, root), IDENTIFIER)
    table = bytes(builder.Output())
    size = HEADER.size + len(table)
    base = segments.align(size, segments.SEGMENT_ALIGNMENT)
    header = HEADER.pack(HEADER_MAGIC, HEADER.size, size, base, data_size)
    segments.write_file(file, segments.with_header(table, header), entries)


def _method(builder: Builder, name: str, call: SingleCall, segment: int) -> int:
    values, end = [], 0
    for tensor in call.tensors:
        values.append(_union(builder, ValueKind.TENSOR, _tensor(builder, tensor, end)))
        end = segments.align(end + tensor.layout.nbytes + _SLACK, _SLACK)
    step = add_table(builder, {InstructionSlot.OPERAND: add_numbers(builder, "i", call.args)})
    steps = add_tables(builder, [_union(builder, InstructionKind.DELEGATE_CALL, step)])
    method = {
        MethodSlot.NAME: builder.CreateString(name),
        MethodSlot.VALUES: add_tables(builder, values),
        MethodSlot.INPUTS: add_numbers(builder, "i", call.inputs),
        MethodSlot.OUTPUTS: add_numbers(builder, "i", call.outputs),
        MethodSlot.CHAINS: add_tables(
            builder, [add_table(builder, {ChainSlot.INSTRUCTIONS: steps})]
        ),
        MethodSlot.OPERATORS: add_tables(builder, []),
        MethodSlot.DELEGATES: add_tables(builder, [_delegate(builder, call.delegate, segment)]),
        MethodSlot.ARENA_SIZES: add_numbers(builder, "q", [0, end]),
    }
    return add_table(builder, method)


def _tensor(builder: Builder, tensor: pte.PteTensor, offset: int) -> int:
    high, low = divmod(offset, 1 << 32)
    place = {
        AllocationSlot.ARENA: ("I", _ARENA),
        AllocationSlot.OFFSET_LOW: ("I", low),
        AllocationSlot.OFFSET_HIGH: ("I", high),
    }
    offsets = {
        TensorSlot.SIZES: add_numbers(builder, "i", tensor.layout.sizes),
        TensorSlot.DIM_ORDER: add_numbers(builder, "B", tensor.layout.dim_order),
        TensorSlot.ALLOCATION: add_table(builder, {}, place),
    }
    scalars = {
        TensorSlot.SCALAR_TYPE: ("b", int(tensor.layout.scalar_type)),
        TensorSlot.DYNAMISM: ("b", Dynamism.BOUNDED if tensor.dynamic else Dynamism.STATIC),
    }
    return add_table(builder, offsets, scalars)


def _delegate(builder: Builder, delegate: pte.PteDelegate, segment: int) -> int:
    specs = [
        add_table(
            builder,
            {SpecSlot.KEY: builder.CreateString(key), SpecSlot.VALUE: builder.CreateByteVector(v)},
        )
        for key, v in delegate.read_specs()
    ]
    place = {BlobSlot.IN_SEGMENT: ("b", 1), BlobSlot.INDEX: ("I", segment)}
    fields = {
        DelegateSlot.BACKEND: builder.CreateString(delegate.backend),
        DelegateSlot.BLOB: add_table(builder, {}, place),
        DelegateSlot.SPECS: add_tables(builder, specs),
    }
    return add_table(builder, fields)


def _union(builder: Builder, kind: int, member: int) -> int:
    return add_table(builder, {UnionSlot.MEMBER: member}, {UnionSlot.TAG: ("B", kind)})
