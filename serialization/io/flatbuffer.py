"""Checked reading of flatbuffers, and helpers for writing them.

The Python `flatbuffers` library has a builder but no verifier: its reader follows any offset.
"""

import struct
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import flatbuffers

from serialization.errors import FormatError
from serialization.io.byte_range import ByteRange
from serialization.limits import MAX_TABLE_BYTES

_STRUCTS = {code: struct.Struct("<" + code) for code in "?bBHiIqQd"}

_PREPEND = {
    "?": flatbuffers.Builder.PrependBool,
    "b": flatbuffers.Builder.PrependInt8,
    "B": flatbuffers.Builder.PrependUint8,
    "i": flatbuffers.Builder.PrependInt32,
    "I": flatbuffers.Builder.PrependUint32,
    "q": flatbuffers.Builder.PrependInt64,
    "Q": flatbuffers.Builder.PrependUint64,
    "d": flatbuffers.Builder.PrependFloat64,
}

ONLY_FIELD = 0
"""The slot in a table that has a single field, such as the table around a union's number."""


class Slots:
    """Names for the slots of a table's fields. An IntEnum would make parsing a third slower."""

    @classmethod
    @cache
    def count(cls) -> int:
        return 1 + max(int(slot) for name, slot in vars(cls).items() if name.isupper())


class UnionSlot(Slots):
    """The slots in a table whose single field is a union."""

    TAG = 0
    MEMBER = 1


class Reader:
    """One flatbuffer. Types are named by their `struct` codes, and fields by their slot."""

    def __init__(self, source: ByteRange, identifier: bytes, what: str) -> None:
        self.source = source
        self._what = what
        if source.size > MAX_TABLE_BYTES:
            raise self.error(f"it has {source.size} bytes; the limit is {MAX_TABLE_BYTES}")
        self.data = source.read()
        if self.data[4:8] != identifier:
            raise self.error(f"its identifier is {self.data[4:8]!r}, not {identifier!r}")
        self._vtables: dict[int, tuple[int, ...]] = {}
        self._strings: dict[int, str] = {}
        # Many tables may point at one long vector, so a small file could decode to a huge
        # program. Decoding is therefore paid for from a budget that is linear in the size.
        self._budget = 4 * source.size + 2**16

    def error(self, problem: str) -> FormatError:
        return FormatError(f"{self.source.origin}: damaged {self._what}: {problem}")

    def check_indices(self, indices: Sequence[int], count: int, what: str) -> None:
        if indices and (min(indices) < 0 or max(indices) >= count):
            bad = next(index for index in indices if not 0 <= index < count)
            raise self.error(f"{what} refers to item {bad} of {count}")

    @property
    def root(self) -> "Table":
        return Table(self, self.number("I", 0))

    def number(self, code: str, position: int) -> Any:
        unpacker = _STRUCTS[code]
        if not 0 <= position <= len(self.data) - unpacker.size:
            raise self.error(f"offset {position} is outside its {len(self.data)} bytes")
        return unpacker.unpack_from(self.data, position)[0]

    def length(self, position: int, item_size: int) -> int:
        """The item count of the vector at `position`, all of whose items are in bounds."""
        count: int = self.number("I", position)
        if position + 4 + count * item_size > len(self.data):
            raise self.error(f"{count} items at offset {position} overrun {len(self.data)} bytes")
        return count

    def numbers(self, code: str, position: int) -> tuple[Any, ...]:
        item_size = _STRUCTS[code].size
        count = self.length(position, item_size)
        self._spend(count * item_size)
        return struct.unpack_from(f"<{count}{code}", self.data, position + 4)

    def string(self, position: int) -> str:
        if position not in self._strings:
            size = self.length(position, 1)
            self._spend(size)
            try:
                self._strings[position] = self.data[position + 4 : position + 4 + size].decode()
            except UnicodeDecodeError:
                raise self.error(f"the text at offset {position} is not UTF-8") from None
        return self._strings[position]

    def fields(self, table: int) -> tuple[int, ...]:
        position = table - self.number("i", table)
        fields = self._vtables.get(position)
        if fields is None:
            size = self.number("H", position)
            if size < 4 or position + size > len(self.data):
                raise self.error(f"the table at offset {table} has a field list of {size} bytes")
            self._spend(size)
            fields = struct.unpack_from(f"<{size // 2 - 2}H", self.data, position + 4)
            self._vtables[position] = fields
        return fields

    def _spend(self, size: int) -> None:
        self._budget -= size
        if self._budget < 0:
            raise self.error("its tables overlap, and describe more data than it holds")


class Table:
    """One table. An absent field reads as its default, or as empty."""

    __slots__ = ("_fields", "_position", "reader")

    def __init__(self, reader: Reader, position: int) -> None:
        self.reader = reader
        self._position = position
        self._fields = reader.fields(position)

    def scalar(self, slot: int, code: str, default: Any = 0) -> Any:
        if slot < len(self._fields) and (offset := self._fields[slot]):
            return self.reader.number(code, self._position + offset)
        return default

    def target(self, slot: int) -> int:
        """Where the field's table, vector or string is, or 0 if it is absent."""
        if slot < len(self._fields) and (offset := self._fields[slot]):
            position = self._position + offset
            return position + int(self.reader.number("I", position))
        return 0

    def string(self, slot: int) -> str:
        position = self.target(slot)
        return self.reader.string(position) if position else ""

    def vector(self, slot: int, code: str) -> tuple[Any, ...]:
        position = self.target(slot)
        return self.reader.numbers(code, position) if position else ()

    def byte_range(self, slot: int) -> ByteRange:
        position = self.target(slot)
        size = self.reader.length(position, 1) if position else 0
        return self.reader.source.slice(position + 4, size)

    def table(self, slot: int) -> "Table | None":
        position = self.target(slot)
        return Table(self.reader, position) if position else None

    def required(self, slot: int, what: str) -> "Table":
        table = self.table(slot)
        if table is None:
            raise self.reader.error(f"{what} is absent")
        return table

    def tables(self, slot: int, limit: int, what: str) -> list["Table"]:
        position = self.target(slot)
        if not position:
            return []
        count = self.reader.length(position, 4)
        if count > limit:
            raise self.reader.error(f"it has {count} {what}; the limit is {limit}")
        offsets = self.reader.numbers("I", position)
        return [Table(self.reader, position + 4 * i + step) for i, step in enumerate(offsets, 1)]


def add_numbers(builder: flatbuffers.Builder, code: str, items: Sequence[Any]) -> int:
    """Add a vector of scalars in one copy, which is far quicker than prepending each."""
    data = struct.pack(f"<{len(items)}{code}", *items)
    size = _STRUCTS[code].size
    builder.StartVector(size, len(items), size)
    builder.head -= len(data)
    builder.Bytes[builder.head : builder.head + len(data)] = data
    return int(builder.EndVector())


def add_tables(builder: flatbuffers.Builder, tables: Sequence[int]) -> int:
    builder.StartVector(4, len(tables), 4)
    for table in reversed(tables):
        builder.PrependUOffsetTRelative(table)
    return int(builder.EndVector())


def add_table(
    builder: flatbuffers.Builder,
    offsets: Mapping[int, int],
    scalars: Mapping[int, tuple[str, Any]] | None = None,
) -> int:
    """Both are by slot. A scalar is its `struct` code and its value, and is always written."""
    scalars = scalars or {}
    builder.StartObject(1 + max([*offsets, *scalars]))
    for slot, offset in offsets.items():
        builder.PrependUOffsetTRelativeSlot(slot, offset, 0)
    for slot, (code, value) in scalars.items():
        _PREPEND[code](builder, value)
        builder.Slot(slot)
    return int(builder.EndObject())
