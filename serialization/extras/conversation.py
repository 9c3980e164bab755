"""A saved conversation: the state of a language model after some text.

The file is `MAGIC`, the record's size, the record as JSON, each buffer's bytes in the record's
order, and the SHA256 of all that.
"""

import hashlib
import struct
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Annotated, Any, BinaryIO

from msgspec import Meta

from serialization.errors import FormatError, IntegrityError
from serialization.io.byte_range import ByteRange
from serialization.io.records import JsonRecord

MAGIC = b"VKPTECNV"
_HEADER = struct.Struct("<8sI")
_DIGEST_BYTES = 32

_Count = Annotated[int, Meta(ge=0, lt=2**31)]


@dataclass
class SavedConversation(JsonRecord):
    NOUN = "record of a conversation"
    OLDEST_VERSION = 1

    model: str
    """The SHA256 of the model's structure, which names each of its weights by its own."""
    weights: str
    """The SHA256 of the weights that were replaced, as by an adapter."""
    source: str
    """The SHA256 of the encoder's input, if there was one."""
    tokens: list[_Count]
    furthest: _Count
    """The most tokens that the cache has held, which limits how far it may rewind."""
    buffers: dict[str, Annotated[int, Meta(ge=0)]] = field(default_factory=dict)
    """Each one's size in bytes. Of a key-value cache, only the filled slots are stored."""
    tiles: list[tuple[_Count, _Count, str]] = field(default_factory=list)
    """For each tile of an image: its first position, its count of tokens and its pixels' SHA256."""

    def validate(self) -> None:
        if self.furthest < len(self.tokens):
            raise ValueError("it has more tokens than its cache has held")


def write_conversation(file: BinaryIO, record: SavedConversation, pieces: Iterable[Any]) -> None:
    """`pieces` are the buffers' bytes."""
    digest, encoded = hashlib.sha256(), record.to_bytes()
    for part in [_HEADER.pack(MAGIC, len(encoded)), encoded], pieces:
        for piece in part:
            digest.update(piece)
            file.write(piece)
    file.write(digest.digest())


def read_conversation(file: ByteRange) -> tuple[SavedConversation, dict[str, ByteRange]]:
    """The record, and where each buffer lies. All of the file is checked first."""
    end = file.size - _DIGEST_BYTES
    if end < _HEADER.size or file.slice(0, len(MAGIC)).read() != MAGIC:
        raise FormatError(f"{file.origin} is not a saved conversation")
    if file.slice(0, end).sha256() != file.slice(end, _DIGEST_BYTES).read().hex():
        raise IntegrityError(f"{file.origin}: the saved conversation is damaged or cut short")
    _, size = _HEADER.unpack(file.slice(0, _HEADER.size).read())
    content = file.slice(_HEADER.size, size, "its record").read()
    record, offset = SavedConversation.from_bytes(content, file.origin), _HEADER.size + size
    buffers = {}
    for name, nbytes in record.buffers.items():
        buffers[name] = file.slice(0, end).slice(offset, nbytes, f"the buffer {name!r}")
        offset += nbytes
    return record, buffers
