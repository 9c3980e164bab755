"""Reads a .pte's structure, with every index and size checked. No weight is read."""

import struct

from serialization import pte, segments
from serialization.dtypes import checked_layout
from serialization.errors import FormatError, UnsupportedError
from serialization.io.byte_range import ByteRange
from serialization.io.flatbuffer import Reader, Table
from serialization.limits import MAX_CALLS, MAX_METHODS, MAX_NAMED_DATA, MAX_VALUES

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
    if (version := root.scalar(0, "I")) > _VERSION:
        raise UnsupportedError(
            f"{file.origin}: .pte version {version} is newer than {_VERSION}; upgrade vkpte"
        )
    ranges = segments.read_segments(root, 4, file, base)
    if base < table_size and any(segment.size for segment in ranges):
        raise root.reader.error(f"its segments start at offset {base}, inside the program")
    return root, ranges


def read_pte(file: ByteRange) -> pte.PteFile:
    root, ranges = open_program(file)
    parser = _MethodParser(root, ranges)
    methods: dict[str, pte.PteMethod] = {}
    for table in root.tables(1, MAX_METHODS, "methods"):
        method = parser.method(table)
        if methods.setdefault(method.name, method) is not method:
            raise root.reader.error(f"two methods are named {method.name!r}")
    named = {key: at for key, (at, _) in segments.read_keys(root, 7, len(ranges)).items()}
    named_data = {key: ranges[at] for key, at in named.items()}
    return pte.PteFile(file, methods, named_data, ranges, root.reader.source, named)


class _MethodParser:
    def __init__(self, root: Table, ranges: list[ByteRange]) -> None:
        self._reader = root.reader
        self._segments = ranges
        self._inline_constants = root.tables(2, MAX_VALUES, "constants")
        self._inline_blobs = root.tables(3, MAX_CALLS, "delegates")
        self._constants = _subsegments(root.table(5))
        self._initial = [_subsegments(t) for t in root.tables(6, MAX_NAMED_DATA, "segments")]

    def method(self, table: Table) -> pte.PteMethod:
        chains = table.tables(5, 1, "instruction chains in one method")
        steps = chains[0].tables(2, MAX_CALLS, "instructions") if chains else []
        method = pte.PteMethod(
            name=table.string(0),
            values=[self._value(value) for value in table.tables(2, MAX_VALUES, "values")],
            inputs=table.vector(3, "i"),
            outputs=table.vector(4, "i"),
            instructions=[self._instruction(step) for step in steps],
            operators=[
                f"{operator.string(0)[:200]}.{operator.string(1)[:200] or 'default'}"
                for operator in table.tables(6, MAX_CALLS, "operators")
            ],
            delegates=[self._delegate(item) for item in table.tables(7, MAX_CALLS, "delegates")],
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
        kind = holder.scalar(0, "B")
        if kind == 1:
            return None
        table = holder.required(1, "a value")
        match kind:
            case 5:
                return self._tensor(table)
            case 2:
                return int(table.scalar(0, "q"))
            case 3:
                return bool(table.scalar(0, "?"))
            case 4:
                return float(table.scalar(0, "d"))
            case 6:
                return table.string(0)
            case 7:
                return pte.References(table.vector(0, "q"))
            case 8:
                return table.vector(0, "d")
            case 9:
                return table.vector(0, "?")
            case 10 | 11:
                return pte.References(table.vector(0, "i"))
        raise self._reader.error(f"a value has the unknown kind {kind}")

    def _tensor(self, table: Table) -> pte.PteTensor:
        layout = checked_layout(
            self._reader, table.scalar(0, "b"), table.vector(2, "i"), table.vector(3, "B")
        )
        if offset := table.scalar(1, "i"):
            raise self._reader.error(f"a tensor has the storage offset {offset}, not 0")
        allocation = None
        if (planned := table.table(6)) is not None:
            low, high = planned.scalar(1, "I"), planned.scalar(2, "I")
            allocation = planned.scalar(0, "I"), high << 32 | low
        extra = table.table(9)
        external = extra is not None and extra.scalar(2, "b") == 1
        data = None
        if (index := table.scalar(5, "I")) and not external:
            group = None if allocation is None else extra.scalar(0, "Q") if extra else 0
            data = self._tensor_data(index, group, layout.nbytes)
        dynamism = table.scalar(8, "b")
        name = extra.string(1) if extra else ""
        return pte.PteTensor(layout, dynamism != 0, dynamism != 2, allocation, data, name, external)

    def _tensor_data(self, index: int, mutable_group: int | None, size: int) -> ByteRange:
        check = self._reader.check_indices
        if mutable_group is not None:
            check((mutable_group,), len(self._initial), "a buffer's initial value")
            segment, offsets = self._initial[mutable_group]
        elif self._inline_constants:
            check((index,), len(self._inline_constants), "a constant")
            return self._inline_constants[index].byte_range(0).slice(0, size, "a constant")
        else:
            segment, offsets = self._constants
        check((index,), len(offsets), "a constant")
        check((segment,), len(self._segments), "a constant's segment")
        return self._segments[segment].slice(offsets[index], size, "a constant")

    def _instruction(self, holder: Table) -> pte.Instruction:
        table = holder.required(1, "an instruction")
        first = table.scalar(0, "i")
        match kind := holder.scalar(0, "B"):
            case 1:
                return pte.KernelCall(first, table.vector(1, "i"))
            case 2:
                return pte.DelegateCall(first, table.vector(1, "i"))
            case 3:
                return pte.Move(first, table.scalar(1, "i"))
            case 4:
                return pte.JumpFalse(first, table.scalar(1, "i"))
            case 5:
                return pte.Free(first)
        raise self._reader.error(f"an instruction has the unknown kind {kind}")

    def _delegate(self, table: Table) -> pte.PteDelegate:
        reference = table.required(1, "a delegate's blob")
        index = reference.scalar(1, "I")
        if reference.scalar(0, "b"):
            self._reader.check_indices((index,), len(self._segments), "a delegate")
            return pte.PteDelegate(table.string(0), self._segments[index], index)
        self._reader.check_indices((index,), len(self._inline_blobs), "a delegate")
        return pte.PteDelegate(table.string(0), self._inline_blobs[index].byte_range(0), None)


def _subsegments(table: Table | None) -> tuple[int, tuple[int, ...]]:
    """A segment's index, and the offsets of the tensors in it."""
    return (table.scalar(0, "I"), table.vector(1, "Q")) if table else (0, ())
