"""ExecuTorch's flat tensor format (.ptd): named blobs, optionally with tensor layouts."""

import contextlib
import struct
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from flatbuffers import Builder

from serialization import segments
from serialization.dtypes import TensorLayout, checked_layout
from serialization.errors import FormatError, UnsupportedError
from serialization.io.byte_range import ByteRange
from serialization.io.flatbuffer import Reader, Slots, add_numbers, add_tables
from serialization.segments import Entry, KeySlot

__all__ = ["Entry", "PtdFile", "is_ptd", "read_ptd", "shard", "write_ptd"]

IDENTIFIER = b"FT01"
_VERSION = 0
# Magic, header size, flatbuffer offset and size, segments' offset and size.
_HEADER = struct.Struct("<4sIQQQQ")
_MAGIC = b"FH01"


class _RootSlot(Slots):
    VERSION = 0
    SEGMENTS = 1
    NAMED_DATA = 2


class _LayoutSlot(Slots):
    SCALAR_TYPE = 0
    SIZES = 1
    DIM_ORDER = 2


@dataclass(frozen=True, slots=True)
class PtdFile:
    file: ByteRange
    named_data: dict[str, ByteRange]
    layouts: dict[str, TensorLayout]


def is_ptd(path: Path) -> bool:
    """Whether the file is a .ptd by its identifier, or by its name if that is unknown."""
    with contextlib.closing(ByteRange.open(path)) as file:
        identifier = file.slice(0, min(file.size, 8)).read()[4:6]
    return identifier == b"FT" or (identifier != b"ET" and path.suffix == ".ptd")


def read_ptd(file: ByteRange) -> PtdFile:
    """Read the index. No blob is read."""
    head = segments.read_head(file, IDENTIFIER)
    magic, size, table_offset, table_size, base, _ = _HEADER.unpack_from(head, 8)
    if magic != _MAGIC or size < _HEADER.size:
        raise FormatError(f"{file.origin}: damaged .ptd: it has a {size}-byte {magic!r} header")
    reader = Reader(file.slice(0, table_offset + table_size, "the index"), IDENTIFIER, ".ptd")
    root = reader.root
    if (version := root.scalar(_RootSlot.VERSION, "I")) > _VERSION:
        raise UnsupportedError(
            f"{file.origin}: .ptd version {version} is newer than {_VERSION}; upgrade vkpte"
        )
    ranges = segments.read_segments(root, _RootSlot.SEGMENTS, file, base)
    result = PtdFile(file, {}, {})
    for key, (index, table) in segments.read_keys(root, _RootSlot.NAMED_DATA, len(ranges)).items():
        result.named_data[key] = ranges[index]
        if (stored := table.table(KeySlot.LAYOUT)) is not None:
            layout = checked_layout(
                reader,
                stored.scalar(_LayoutSlot.SCALAR_TYPE, "b"),
                stored.vector(_LayoutSlot.SIZES, "i"),
                stored.vector(_LayoutSlot.DIM_ORDER, "B"),
            )
            if layout.nbytes > ranges[index].size:
                raise reader.error(
                    f"tensor {key!r} needs {layout.nbytes} bytes but has {ranges[index].size}"
                )
            result.layouts[key] = layout
    return result


def write_ptd(file: BinaryIO, entries: Iterable[Entry]) -> None:
    """Write the entries in order, one at a time. A repeated key is written once."""
    unique: dict[str, Entry] = {}
    for entry in entries:
        if unique.setdefault(entry.key, entry).size != entry.size:
            raise FormatError(f"the key {entry.key!r} is given to two blobs of different sizes")
    blobs = list(unique.values())
    builder = Builder(1024)
    segment_tables, data_size = segments.add_segments(builder, blobs)
    keys = add_tables(
        builder,
        [
            segments.add_key(builder, blob.key, index, _add_layout(builder, blob.layout))
            for index, blob in enumerate(blobs)
        ],
    )
    builder.StartObject(_RootSlot.count())
    builder.PrependUint32Slot(_RootSlot.VERSION, _VERSION, 0)
    builder.PrependUOffsetTRelativeSlot(_RootSlot.SEGMENTS, segment_tables, 0)
    builder.PrependUOffsetTRelativeSlot(_RootSlot.NAMED_DATA, keys, 0)
    builder.Finish(builder.EndObject(), IDENTIFIER)
    table = bytes(builder.Output())
    room = segments.align(_HEADER.size)
    base = segments.align(room + len(table), segments.SEGMENT_ALIGNMENT)
    header = _HEADER.pack(_MAGIC, _HEADER.size, room, len(table), base, data_size)
    segments.write_file(file, segments.with_header(table, header.ljust(room, b"\0")), blobs)


def shard(entries: Iterable[Entry], max_bytes: int | None) -> list[list[Entry]]:
    """Group entries, in order, into files of at most `max_bytes`. A larger blob goes alone."""
    fixed = 3 * segments.SEGMENT_ALIGNMENT
    shards: list[list[Entry]] = [[]]
    used = fixed
    for entry in entries:
        # An upper bound on the entry's share of the index, and on its padding.
        cost = entry.size + len(entry.key.encode()) + 3 * segments.SEGMENT_ALIGNMENT
        if max_bytes is not None and shards[-1] and used + cost > max_bytes:
            shards.append([])
            used = fixed
        shards[-1].append(entry)
        used += cost
    return shards


def _add_layout(builder: Builder, layout: TensorLayout | None) -> int:
    if layout is None:
        return 0
    sizes = add_numbers(builder, "i", layout.sizes)
    dim_order = add_numbers(builder, "B", layout.dim_order)
    builder.StartObject(_LayoutSlot.count())
    builder.PrependUOffsetTRelativeSlot(_LayoutSlot.SIZES, sizes, 0)
    builder.PrependUOffsetTRelativeSlot(_LayoutSlot.DIM_ORDER, dim_order, 0)
    builder.PrependInt8Slot(_LayoutSlot.SCALAR_TYPE, int(layout.scalar_type), 0)
    return int(builder.EndObject())
