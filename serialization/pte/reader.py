"""Reads a .pte's structure, with every index and size checked. No weight is read."""

import struct
from functools import partial

from serialization import pte, segments
from serialization.dtypes import checked_layout
from serialization.errors import FormatError, UnsupportedError
from serialization.io.byte_range import ByteRange
from serialization.io.flatbuffer import ONLY_FIELD, Reader, Table, UnionSlot
from serialization.limits import MAX_CALLS, MAX_METHODS, MAX_NAMED_DATA, MAX_VALUES
from serialization.pte.schema import (
    EXTERNAL,
    AllocationSlot,
    BlobSlot,
    ChainSlot,
    DelegateSlot,
    Dynamism,
    ExtraSlot,
    InstructionKind,
    InstructionSlot,
    MethodSlot,
    OffsetsSlot,
    OperatorSlot,
    ProgramSlot,
    SpecSlot,
    TensorSlot,
    ValueKind,
)

IDENTIFIER = b"ET12"
HEADER = struct.Struct("<4sIQQQ")
"""Magic, header size, flatbuffer size, segments' offset and size (absent from older files)."""
HEADER_MAGIC = b"eh00"
_VERSION = 0


def open_program(file: ByteRange) -> tuple[Table, list[ByteRange]]:
    """The root table, and the segments that follow it."""
    magic, size, table_size, base, _ = HEADER.unpack_from(segments.read_head(file, IDENTIFIER), 8)
    if magic != HEADER_MAGIC:
        table_size, base = file.size, 0
    elif size < HEADER.size - 8:
        raise FormatError(f"{file.origin}: damaged .pte: it has a {size}-byte header")
    root = Reader(file.slice(0, table_size, "the program"), IDENTIFIER, ".pte").root
    if (version := root.scalar(ProgramSlot.VERSION, "I")) > _VERSION:
        raise UnsupportedError(
            f"{file.origin}: .pte version {version} is newer than {_VERSION}; upgrade vkpte"
        )
    ranges = segments.read_segments(root, ProgramSlot.SEGMENTS, file, base)
    if base < table_size and any(segment.size for segment in ranges):
        raise root.reader.error(f"its segments start at offset {base}, inside the program")
    return root, ranges


def read_pte(file: ByteRange) -> pte.PteFile:
    root, ranges = open_program(file)
    parser = _MethodParser(root, ranges)
    methods: dict[str, pte.PteMethod] = {}
    for table in root.tables(ProgramSlot.METHODS, MAX_METHODS, "methods"):
        method = parser.method(table)
        if methods.setdefault(method.name, method) is not method:
            raise root.reader.error(f"two methods are named {method.name!r}")
    keys = segments.read_keys(root, ProgramSlot.NAMED_DATA, len(ranges))
    named = {key: at for key, (at, _) in keys.items()}
    named_data = {key: ranges[at] for key, at in named.items()}
    return pte.PteFile(file, methods, named_data, ranges, root.reader.source, named)


class _MethodParser:
    def __init__(self, root: Table, ranges: list[ByteRange]) -> None:
        self._reader = root.reader
        self._segments = ranges
        self._inline_constants = root.tables(ProgramSlot.INLINE_CONSTANTS, MAX_VALUES, "constants")
        self._inline_blobs = root.tables(ProgramSlot.INLINE_DELEGATES, MAX_CALLS, "delegates")
        self._constants = _subsegments(root.table(ProgramSlot.CONSTANT_OFFSETS))
        self._initial = [
            _subsegments(t)
            for t in root.tables(ProgramSlot.MUTABLE_OFFSETS, MAX_NAMED_DATA, "segments")
        ]

    def method(self, table: Table) -> pte.PteMethod:
        chains = table.tables(MethodSlot.CHAINS, 1, "instruction chains in one method")
        steps = (
            chains[0].tables(ChainSlot.INSTRUCTIONS, MAX_CALLS, "instructions") if chains else []
        )
        method = pte.PteMethod(
            name=table.string(MethodSlot.NAME),
            values=[
                self._value(value)
                for value in table.tables(MethodSlot.VALUES, MAX_VALUES, "values")
            ],
            inputs=table.vector(MethodSlot.INPUTS, "i"),
            outputs=table.vector(MethodSlot.OUTPUTS, "i"),
            instructions=[self._instruction(step) for step in steps],
            operators=list(
                map(_operator, table.tables(MethodSlot.OPERATORS, MAX_CALLS, "operators"))
            ),
            delegates=[
                self._delegate(item)
                for item in table.tables(MethodSlot.DELEGATES, MAX_CALLS, "delegates")
            ],
        )
        self._check(method)
        return method

    def _check(self, method: pte.PteMethod) -> None:
        check, count = self._reader.check_indices, len(method.values)
        check(method.inputs, count, "an input")
        check(method.outputs, count, "an output")
        for value in method.values:
            if isinstance(value, pte.References):
                items = [item for item in value.items if item != -1]
                check(items, count, "a list")
                if any(isinstance(method.values[item], pte.References) for item in items):
                    raise self._reader.error("a list holds another list")
        for step in method.instructions:
            match step:
                case pte.KernelCall():
                    check((step.operator,), len(method.operators), "a kernel call")
                    check(step.args, count, "a kernel's argument")
                case pte.DelegateCall():
                    check((step.delegate,), len(method.delegates), "a delegate call")
                    check(step.args, count, "a delegate's argument")
                case pte.Move():
                    check((step.source, step.target), count, "a move")
                case pte.JumpFalse():
                    check((step.condition,), count, "a jump's condition")
                    check((step.destination,), len(method.instructions) + 1, "a jump")
                case pte.Free():
                    check((step.value,), count, "a free")

    def _value(self, holder: Table) -> pte.Value:
        kind = holder.scalar(UnionSlot.TAG, "B")
        if kind == ValueKind.NULL:
            return None
        table = holder.required(UnionSlot.MEMBER, "a value")
        match kind:
            case ValueKind.TENSOR:
                return self._tensor(table)
            case ValueKind.INT:
                return int(table.scalar(ONLY_FIELD, "q"))
            case ValueKind.BOOL:
                return bool(table.scalar(ONLY_FIELD, "?"))
            case ValueKind.DOUBLE:
                return float(table.scalar(ONLY_FIELD, "d"))
            case ValueKind.STRING:
                return table.string(ONLY_FIELD)
            case ValueKind.INT_LIST:
                return pte.References(table.vector(ONLY_FIELD, "q"))
            case ValueKind.DOUBLE_LIST:
                return table.vector(ONLY_FIELD, "d")
            case ValueKind.BOOL_LIST:
                return table.vector(ONLY_FIELD, "?")
            case ValueKind.TENSOR_LIST | ValueKind.OPTIONAL_TENSOR_LIST:
                return pte.References(table.vector(ONLY_FIELD, "i"))
        raise self._reader.error(f"a value has the unknown kind {kind}")

    def _tensor(self, table: Table) -> pte.PteTensor:
        layout = checked_layout(
            self._reader,
            table.scalar(TensorSlot.SCALAR_TYPE, "b"),
            table.vector(TensorSlot.SIZES, "i"),
            table.vector(TensorSlot.DIM_ORDER, "B"),
        )
        if offset := table.scalar(TensorSlot.STORAGE_OFFSET, "i"):
            raise self._reader.error(f"a tensor has the storage offset {offset}, not 0")
        allocation = None
        if (planned := table.table(TensorSlot.ALLOCATION)) is not None:
            low, high = (
                planned.scalar(AllocationSlot.OFFSET_LOW, "I"),
                planned.scalar(AllocationSlot.OFFSET_HIGH, "I"),
            )
            allocation = planned.scalar(AllocationSlot.ARENA, "I"), high << 32 | low
        extra = table.table(TensorSlot.EXTRA)
        external = extra is not None and extra.scalar(ExtraSlot.LOCATION, "b") == EXTERNAL
        data = None
        if (index := table.scalar(TensorSlot.DATA_INDEX, "I")) and not external:
            group = extra.scalar(ExtraSlot.MUTABLE_GROUP, "Q") if extra else 0
            data = self._tensor_data(index, None if allocation is None else group, layout.nbytes)
        dynamism = table.scalar(TensorSlot.DYNAMISM, "b")
        name = extra.string(ExtraSlot.NAME) if extra else ""
        return pte.PteTensor(
            layout,
            dynamism != Dynamism.STATIC,
            dynamism != Dynamism.UNBOUNDED,
            allocation,
            data,
            name,
            external,
        )

    def _tensor_data(self, index: int, mutable_group: int | None, size: int) -> ByteRange:
        check = self._reader.check_indices
        if mutable_group is not None:
            check((mutable_group,), len(self._initial), "a buffer's initial value")
            segment, offsets = self._initial[mutable_group]
        elif self._inline_constants:
            check((index,), len(self._inline_constants), "a constant")
            return self._inline_constants[index].byte_range(ONLY_FIELD).slice(0, size, "a constant")
        else:
            segment, offsets = self._constants
        check((index,), len(offsets), "a constant")
        check((segment,), len(self._segments), "a constant's segment")
        return self._segments[segment].slice(offsets[index], size, "a constant")

    def _instruction(self, holder: Table) -> pte.Instruction:
        table = holder.required(UnionSlot.MEMBER, "an instruction")
        first = table.scalar(InstructionSlot.INDEX, "i")
        match kind := holder.scalar(UnionSlot.TAG, "B"):
            case InstructionKind.KERNEL_CALL:
                return pte.KernelCall(first, table.vector(InstructionSlot.OPERAND, "i"))
            case InstructionKind.DELEGATE_CALL:
                return pte.DelegateCall(first, table.vector(InstructionSlot.OPERAND, "i"))
            case InstructionKind.MOVE:
                return pte.Move(first, table.scalar(InstructionSlot.OPERAND, "i"))
            case InstructionKind.JUMP_FALSE:
                return pte.JumpFalse(first, table.scalar(InstructionSlot.OPERAND, "i"))
            case InstructionKind.FREE:
                return pte.Free(first)
        raise self._reader.error(f"an instruction has the unknown kind {kind}")

    def _delegate(self, table: Table) -> pte.PteDelegate:
        reference = table.required(DelegateSlot.BLOB, "a delegate's blob")
        index = reference.scalar(BlobSlot.INDEX, "I")
        backend, specs = table.string(DelegateSlot.BACKEND), partial(_specs, table)
        if reference.scalar(BlobSlot.IN_SEGMENT, "b"):
            self._reader.check_indices((index,), len(self._segments), "a delegate")
            return pte.PteDelegate(backend, self._segments[index], index, specs)
        self._reader.check_indices((index,), len(self._inline_blobs), "a delegate")
        blob = self._inline_blobs[index].byte_range(ONLY_FIELD)
        return pte.PteDelegate(backend, blob, None, specs)


def _specs(delegate: Table) -> list[tuple[str, bytes]]:
    specs = delegate.tables(DelegateSlot.SPECS, MAX_VALUES, "compile specs")
    return [(spec.string(SpecSlot.KEY), bytes(spec.vector(SpecSlot.VALUE, "B"))) for spec in specs]


def _operator(table: Table) -> str:
    name, overload = table.string(OperatorSlot.NAME), table.string(OperatorSlot.OVERLOAD)
    return f"{name[:200]}.{overload[:200] or 'default'}"


def _subsegments(table: Table | None) -> tuple[int, tuple[int, ...]]:
    """A segment's index, and the offsets of the tensors in it."""
    if table is None:
        return 0, ()
    return table.scalar(OffsetsSlot.SEGMENT, "I"), table.vector(OffsetsSlot.OFFSETS, "Q")
