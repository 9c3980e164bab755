"""Rewrites a .pte with other named data or delegate blobs, streaming one blob at a time.

The methods are not encoded again. Their part of the flatbuffer is kept byte for byte, under a new
root table, so fields that this package does not know survive.
"""

import io
from collections.abc import Iterable, Mapping
from typing import BinaryIO

from flatbuffers import Builder

from serialization import segments
from serialization.errors import UnsupportedError
from serialization.extras.metadata import METADATA_KEY, Metadata
from serialization.io.flatbuffer import Table, add_numbers, add_tables
from serialization.limits import MAX_NAMED_DATA
from serialization.pte import PteFile, seal
from serialization.pte.reader import HEADER, HEADER_MAGIC, IDENTIFIER, open_program
from serialization.segments import Entry

# Root fields that are kept as they are: methods, inline constants, inline delegate blobs.
_KEPT_SLOTS = (1, 2, 3)
_ROOT_SLOTS = 8


def rewrite_pte(
    file: BinaryIO,
    program: PteFile,
    named_data: Iterable[Entry],
    replaced_segments: Mapping[int, Entry] | None = None,
) -> None:
    """Write `program` with exactly this named data, and with some of its segments replaced.

    The file is sealed if the metadata among the named data says so.
    """
    root, _ = open_program(program.file)
    if any(root.reader.fields(root.reader.number("I", 0))[_ROOT_SLOTS:]):
        raise UnsupportedError(
            f"{program.file.origin}: it has fields that rewriting would lose; upgrade vkpte"
        )
    constants = root.table(5)
    initial_values = root.tables(6, MAX_NAMED_DATA, "segments")
    blobs = _unnamed_segments(program, [constants, *initial_values], replaced_segments or {})
    named = list({entry.key: entry for entry in named_data}.values())

    builder = Builder(1024)
    fields = _graft(builder, root)
    fields[4], data_size = segments.add_segments(builder, blobs + named)
    if constants:
        fields[5] = _copy_offsets(builder, constants)
    if initial_values:
        fields[6] = add_tables(builder, [_copy_offsets(builder, t) for t in initial_values])
    keys = [segments.add_key(builder, blob.key, at) for at, blob in enumerate(named, len(blobs))]
    fields[7] = add_tables(builder, keys)
    builder.StartObject(_ROOT_SLOTS)
    builder.PrependUint32Slot(0, root.scalar(0, "I"), 0)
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
    used = {group.scalar(0, "I") for group in groups if group and group.vector(1, "Q")}
    for method in program.methods.values():
        used |= {item.segment for item in method.delegates if item.segment is not None}
    return [
        replaced.get(index) or Entry.of(f"segment {index}", segment if index in used else b"")
        for index, segment in enumerate(program.segments[: max(used, default=-1) + 1])
    ]


def _graft(builder: Builder, root: Table) -> dict[int, int]:
    """Copy the kept fields' bytes into the builder, and return their offsets there by slot."""
    targets = {slot: root.target(slot) for slot in _KEPT_SLOTS if root.target(slot)}
    # Flatbuffers are built back to front, so all that a field refers to lies after it. What
    # lies before is the old index, which would otherwise pile up with each rewrite.
    start = min(targets.values(), default=0) // segments.ALIGNMENT * segments.ALIGNMENT
    kept = root.reader.data[start:]
    kept += bytes(-len(kept) % segments.ALIGNMENT)
    builder.Prep(segments.ALIGNMENT, 0)
    first_byte = builder.CreateByteVector(kept) - 4
    return {slot: first_byte - (target - start) for slot, target in targets.items()}


def _copy_offsets(builder: Builder, table: Table) -> int:
    offsets = add_numbers(builder, "Q", table.vector(1, "Q"))
    builder.StartObject(2)
    builder.PrependUint32Slot(0, table.scalar(0, "I"), 0)
    builder.PrependUOffsetTRelativeSlot(1, offsets, 0)
    return int(builder.EndObject())
