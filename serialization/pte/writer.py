"""Rewrites a .pte with other named data or delegate blobs, streaming one blob at a time.

The methods are not encoded again. Their part of the flatbuffer is kept byte for byte, under a new
root table, so fields that this package does not know survive.
"""

import io
import struct
from collections.abc import Iterable, Mapping
from typing import BinaryIO

from flatbuffers import Builder

from serialization import segments
from serialization.errors import UnsupportedError
from serialization.extras.metadata import METADATA_KEY, Metadata
from serialization.io.flatbuffer import Table, add_numbers, add_tables
from serialization.limits import MAX_CALLS, MAX_METHODS, MAX_NAMED_DATA
from serialization.pte import PteFile, seal
from serialization.pte.reader import HEADER, HEADER_MAGIC, IDENTIFIER, open_program
from serialization.pte.schema import DelegateSlot, MethodSlot, OffsetsSlot, ProgramSlot
from serialization.segments import Entry

# These fields of the root table are kept byte for byte.
_KEPT_SLOTS = (ProgramSlot.METHODS, ProgramSlot.INLINE_CONSTANTS, ProgramSlot.INLINE_DELEGATES)


def rewrite_pte(
    file: BinaryIO,
    program: PteFile,
    named_data: Iterable[Entry],
    replaced_segments: Mapping[int, Entry] | None = None,
    backends: Mapping[str, str] | None = None,
) -> None:
    """Write `program` with exactly this named data, and with some of its segments replaced.

    The file is sealed if the metadata among the named data says so. `backends` gives new ids
    for delegates. Each is written over the old one, so it may not be longer.
    """
    root, _ = open_program(program.file)
    if any(root.reader.fields(root.reader.number("I", 0))[ProgramSlot.count() :]):
        raise UnsupportedError(
            f"{program.file.origin}: it has fields that rewriting would lose; upgrade vkpte"
        )
    constants = root.table(ProgramSlot.CONSTANT_OFFSETS)
    initial_values = root.tables(ProgramSlot.MUTABLE_OFFSETS, MAX_NAMED_DATA, "segments")
    blobs = _unnamed_segments(program, [constants, *initial_values], replaced_segments or {})
    named = list({entry.key: entry for entry in named_data}.values())

    builder = Builder(1024)
    fields = _graft(builder, root, backends or {})
    fields[ProgramSlot.SEGMENTS], data_size = segments.add_segments(builder, blobs + named)
    if constants:
        fields[ProgramSlot.CONSTANT_OFFSETS] = _copy_offsets(builder, constants)
    if initial_values:
        fields[ProgramSlot.MUTABLE_OFFSETS] = add_tables(
            builder, [_copy_offsets(builder, t) for t in initial_values]
        )
    keys = [segments.add_key(builder, blob.key, at) for at, blob in enumerate(named, len(blobs))]
    fields[ProgramSlot.NAMED_DATA] = add_tables(builder, keys)
    builder.StartObject(ProgramSlot.count())
    builder.PrependUint32Slot(ProgramSlot.VERSION, root.scalar(ProgramSlot.VERSION, "I"), 0)
    for slot, field in fields.items():
        builder.PrependUOffsetTRelativeSlot(slot, field, 0)
    builder.Finish(builder.EndObject(), IDENTIFIER)

    table = bytes(builder.Output())
    blank_seal = bytes(seal.SIZE if _promises_a_seal(named) else 0)
    size = HEADER.size + len(blank_seal) + len(table)
    base = segments.align(size, segments.SEGMENT_ALIGNMENT)
    header = HEADER.pack(HEADER_MAGIC, HEADER.size, size, base, data_size)
    head = segments.with_header(table, header + blank_seal)
    if blank_seal:
        head = seal.fill_in(head, blobs + named, program, named_from=len(blobs))
    segments.write_file(file, head, blobs + named)


def _promises_a_seal(named: list[Entry]) -> bool:
    for entry in named:
        if entry.key == METADATA_KEY:
            entry.write(content := io.BytesIO())
            return Metadata.from_bytes(content.getvalue()).sealed
    return False


def _unnamed_segments(
    program: PteFile, groups: list[Table | None], replaced: Mapping[int, Entry]
) -> list[Entry]:
    """The segments that methods refer to by index, at those indices."""
    used = {
        group.scalar(OffsetsSlot.SEGMENT, "I")
        for group in groups
        if group and group.vector(OffsetsSlot.OFFSETS, "Q")
    }
    for method in program.methods.values():
        used |= {item.segment for item in method.delegates if item.segment is not None}
    return [
        replaced.get(index) or Entry.of(f"segment {index}", segment if index in used else b"")
        for index, segment in enumerate(program.segments[: max(used, default=-1) + 1])
    ]


def _graft(builder: Builder, root: Table, backends: Mapping[str, str]) -> dict[int, int]:
    """Copy the kept fields' bytes into the builder, and return their offsets there by slot."""
    targets = {slot: root.target(slot) for slot in _KEPT_SLOTS if root.target(slot)}
    # Flatbuffers are built back to front, so all that a field refers to lies after it. What
    # lies before is the old index, which would otherwise pile up with each rewrite.
    start = min(targets.values(), default=0) // segments.ALIGNMENT * segments.ALIGNMENT
    kept = bytearray(memoryview(root.reader.data)[start:])
    for method in root.tables(ProgramSlot.METHODS, MAX_METHODS, "methods") if backends else ():
        for delegate in method.tables(MethodSlot.DELEGATES, MAX_CALLS, "delegates"):
            if (old := delegate.string(DelegateSlot.BACKEND)) in backends:
                new, room = backends[old].encode(), len(old.encode())
                assert len(new) <= room
                at = delegate.target(DelegateSlot.BACKEND) - start
                struct.pack_into(f"<I{room}s", kept, at, len(new), new)
    kept += bytes(-len(kept) % segments.ALIGNMENT)
    builder.Prep(segments.ALIGNMENT, 0)
    first_byte = builder.CreateByteVector(kept) - 4
    return {slot: first_byte - (target - start) for slot, target in targets.items()}


def _copy_offsets(builder: Builder, table: Table) -> int:
    offsets = add_numbers(builder, "Q", table.vector(OffsetsSlot.OFFSETS, "Q"))
    builder.StartObject(OffsetsSlot.count())
    builder.PrependUint32Slot(OffsetsSlot.SEGMENT, table.scalar(OffsetsSlot.SEGMENT, "I"), 0)
    builder.PrependUOffsetTRelativeSlot(OffsetsSlot.OFFSETS, offsets, 0)
    return int(builder.EndObject())
