"""The seal: digests, after a .pte's header, of the bytes that no SHA256 key covers.

The structure is checked when the file is opened. Constants without a SHA256 key, which may be
large, have a digest of their own that is checked when the first of them is read. The metadata also
says that there is a seal, so damage to the mark does not turn the check off.
"""

import hashlib
import io
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, BinaryIO, cast

from serialization.errors import IntegrityError
from serialization.extras.metadata import METADATA_KEY
from serialization.io.byte_range import ByteRange
from serialization.named_data import promised_digest
from serialization.pte import PteFile
from serialization.segments import Entry

MARK = b"vkpte seal 1\0\0\0\0"
SIZE = len(MARK) + 64
_MARK_AT = 40
_CONSTANTS_AT = _MARK_AT + len(MARK)
_STRUCTURE_AT = _CONSTANTS_AT + 32
_END = _MARK_AT + SIZE


def fill_in(head: bytes, segments: Sequence[Entry], program: PteFile, named_from: int) -> bytes:
    """`head` with its blank seal completed. The segments from `named_from` on are named data."""
    named = {entry.key: at for at, entry in enumerate(segments[named_from:], named_from)}
    structure, constants = _groups(len(segments), _delegate_segments(program), named)
    start = head[:_MARK_AT] + MARK + _digest(segments[at] for at in constants)
    covered = [Entry.of("", start + head[_END:]), *(segments[at] for at in structure)]
    return start + _digest(covered) + head[_END:]


@dataclass
class Seal:
    _constants: list[ByteRange]
    _constants_digest: bytes
    _constants_checked: bool = False

    @classmethod
    def open(cls, program: PteFile) -> "Seal | None":
        """Check the structure, or return None if the file has no seal."""
        table = program.table
        head = table.slice(0, min(table.size, _END)).read()
        if len(head) < _END or head[_MARK_AT:_CONSTANTS_AT] != MARK:
            return None
        segments = program.segments
        structure, constants = _groups(
            len(segments), _delegate_segments(program), program.named_segments
        )
        covered = [table.slice(0, _STRUCTURE_AT), table.slice(_END, table.size - _END)]
        _check(program.file, covered + [segments[at] for at in structure], head[_STRUCTURE_AT:])
        return cls([segments[at] for at in constants], head[_CONSTANTS_AT:_STRUCTURE_AT])

    def check_constants(self, file: ByteRange) -> None:
        if not self._constants_checked:
            _check(file, self._constants, self._constants_digest)
            self._constants_checked = True


def _delegate_segments(program: PteFile) -> set[int]:
    delegates = (item for method in program.methods.values() for item in method.delegates)
    return {item.segment for item in delegates if item.segment is not None}


def _groups(
    count: int, delegates: Collection[int], named: Mapping[str, int]
) -> tuple[list[int], list[int]]:
    """The segments that are structure, and those that are constants without a SHA256 key."""
    structure = {*delegates, *(at for key, at in named.items() if key == METADATA_KEY)}
    vouched = {at for key, at in named.items() if promised_digest(key)}
    return sorted(structure), sorted(set(range(count)) - structure - vouched)


def _check(file: ByteRange, parts: list[ByteRange], expected: bytes) -> None:
    # Parts that overlap would make the work quadratic in the file's size.
    too_much = sum(part.size for part in parts) > file.size
    if too_much or _digest(Entry.of("", part) for part in parts) != expected:
        raise IntegrityError(
            f"{file.origin}: does not match its own digest; "
            "the file is damaged, so fetch or export it again"
        )


def _digest(entries: Iterable[Entry]) -> bytes:
    sink = _Hasher()
    for entry in entries:
        entry.write(cast(BinaryIO, sink))
    return sink.digest.digest()


class _Hasher(io.RawIOBase):
    def __init__(self) -> None:
        self.digest = hashlib.sha256()

    def write(self, data: Any) -> int:
        self.digest.update(data)
        return memoryview(data).nbytes
