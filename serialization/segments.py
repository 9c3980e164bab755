"""What .pte and .ptd files have in common: a flatbuffer, then aligned segments that keys name."""

import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import BinaryIO

from flatbuffers import Builder

from serialization.dtypes import TensorLayout
from serialization.errors import FormatError
from serialization.io.byte_range import ByteRange
from serialization.io.flatbuffer import Slots, Table, add_tables
from serialization.limits import MAX_NAMED_DATA
from serialization.rounding import round_up

ALIGNMENT = 16
SEGMENT_ALIGNMENT = 128
_KINDS = {b"ET": ".pte program", b"FT": ".ptd weights file"}


class SegmentSlot(Slots):
    OFFSET = 0
    SIZE = 1


class KeySlot(Slots):
    """NamedData. Only a .ptd file's has a layout."""

    KEY = 0
    SEGMENT = 1
    LAYOUT = 2


@dataclass(frozen=True, slots=True)
class Entry:
    """A blob to be written. `write` must put exactly `size` bytes into the file it is given."""

    key: str
    size: int
    write: Callable[[BinaryIO], object]
    layout: TensorLayout | None = None

    @classmethod
    def of(cls, key: str, data: bytes | ByteRange, layout: TensorLayout | None = None) -> "Entry":
        source = data if isinstance(data, ByteRange) else ByteRange.from_bytes(data)
        return cls(key, source.size, source.write_to, layout)


def align(offset: int, alignment: int = ALIGNMENT) -> int:
    return round_up(offset, alignment)


def read_head(file: ByteRange, identifier: bytes) -> bytes:
    """The first 64 bytes of a file of the expected kind. Otherwise, say what it really is."""
    head = file.slice(0, min(file.size, 64)).read()
    if head[4:8] == identifier:
        return head.ljust(64, b"\0")
    if not head:
        found = "the file is empty"
    elif head.startswith(b"version https://git-lfs"):
        found = "it is a Git LFS pointer; fetch the real file with `git lfs pull`"
    elif head.startswith(b"PK\x03\x04"):
        found = "it is a zip archive, such as a .pt2, .pt or .npz file"
    elif head[4:6] == identifier[:2]:
        found = f"its format is {head[4:8]!r}, and this vkpte reads {identifier!r}"
    elif head[4:6] in _KINDS:
        found = f"it is a {_KINDS[head[4:6]]}"
    else:
        found = f"its identifier is {head[4:8]!r}, not {identifier!r}"
    raise FormatError(f"{file.origin}: not a {_KINDS[identifier[:2]]}: {found}")


def read_segments(root: Table, slot: int, file: ByteRange, base: int) -> list[ByteRange]:
    return [
        file.slice(
            base + segment.scalar(SegmentSlot.OFFSET, "Q"),
            segment.scalar(SegmentSlot.SIZE, "Q"),
            f"segment {index}",
        )
        for index, segment in enumerate(root.tables(slot, MAX_NAMED_DATA, "segments"))
    ]


def read_keys(root: Table, slot: int, segment_count: int) -> dict[str, tuple[int, Table]]:
    """Each key's segment index and table."""
    keys: dict[str, tuple[int, Table]] = {}
    for table in root.tables(slot, MAX_NAMED_DATA, "keys"):
        key, index = table.string(KeySlot.KEY), table.scalar(KeySlot.SEGMENT, "I")
        root.reader.check_indices((index,), segment_count, f"the key {key[:80]!r}")
        if keys.setdefault(key, (index, table))[0] != index:
            raise root.reader.error(f"the key {key[:80]!r} names two different blobs")
    return keys


def add_segments(builder: Builder, entries: Sequence[Entry]) -> tuple[int, int]:
    """The vector of segment tables, and the size of all the segments with their padding."""
    tables, end = [], 0
    for entry in entries:
        offset = align(end, SEGMENT_ALIGNMENT)
        end = offset + entry.size
        builder.StartObject(SegmentSlot.count())
        builder.PrependUint64Slot(SegmentSlot.OFFSET, offset, 0)
        builder.PrependUint64Slot(SegmentSlot.SIZE, entry.size, 0)
        tables.append(builder.EndObject())
    return add_tables(builder, tables), end


def add_key(builder: Builder, key: str, segment: int, layout: int = 0) -> int:
    text = builder.CreateString(key)
    builder.StartObject(KeySlot.count())
    builder.PrependUOffsetTRelativeSlot(KeySlot.KEY, text, 0)
    builder.PrependUint32Slot(KeySlot.SEGMENT, segment, 0)
    builder.PrependUOffsetTRelativeSlot(KeySlot.LAYOUT, layout, 0)
    return int(builder.EndObject())


def with_header(table: bytes, header: bytes) -> bytes:
    """The flatbuffer with `header` spliced in after its identifier."""
    (root,) = struct.unpack_from("<I", table)
    return struct.pack("<I", root + len(header)) + table[4:8] + header + table[8:]


def write_file(file: BinaryIO, head: bytes, entries: Sequence[Entry]) -> None:
    file.write(head.ljust(align(len(head), SEGMENT_ALIGNMENT), b"\0"))
    end = 0
    for entry in entries:
        file.write(bytes(-end % SEGMENT_ALIGNMENT))
        end = align(end, SEGMENT_ALIGNMENT) + entry.size
        start = file.tell()
        entry.write(file)
        if (written := file.tell() - start) != entry.size:
            raise FormatError(f"blob {entry.key!r} was to have {entry.size} bytes, not {written}")
