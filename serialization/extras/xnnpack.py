"""The named data that an XNNPACK delegate reads. Nothing else of its blob is understood here."""

import struct

from serialization.io.byte_range import ByteRange
from serialization.io.flatbuffer import Reader
from serialization.limits import MAX_VALUES

XNNPACK = "XnnpackBackend"

# Magic, header size, and the graph's offset and size.
_HEADER = struct.Struct("<4x4sHII")
_MAGIC, _IDENTIFIER = b"XH00", b"XN01"
_CONSTANTS_SLOT, _SIZE_SLOT, _KEY_SLOT = 8, 1, 2


def xnnpack_keys(blob: ByteRange) -> list[tuple[str, int]] | None:
    """Each key with its size, or None for another version of the format."""
    header = blob.slice(0, _HEADER.size, "an XNNPACK delegate's header").read()
    magic, _, offset, size = _HEADER.unpack(header)
    if magic != _MAGIC:
        return None
    graph = blob.slice(offset, size, "an XNNPACK graph")
    if graph.slice(4, len(_IDENTIFIER), "an XNNPACK graph").read() != _IDENTIFIER:
        return None
    root = Reader(graph, _IDENTIFIER, "XNNPACK graph").root
    constants = root.tables(_CONSTANTS_SLOT, MAX_VALUES, "constants")
    return [(key, c.scalar(_SIZE_SLOT, "Q")) for c in constants if (key := c.string(_KEY_SLOT))]
