"""A Vulkan delegate's blob: the VH00 header, the VK00 graph, then any inline constants."""

import struct

from serialization.errors import FormatError
from serialization.io.byte_range import ByteRange
from serialization.segments import ALIGNMENT, align
from serialization.vk.graph import VkGraph
from serialization.vk.reader import read_graph
from serialization.vk.writer import write_graph

BACKEND_ID = "VulkanBackend"

# Magic, header size, graph offset and size, inline offset and size.
_HEADER = struct.Struct("<4x4sHIIIQ")
_MAGIC = b"VH00"


def write_delegate(graph: VkGraph, inline: bytes = b"") -> bytes:
    return write_delegate_head(graph, len(inline)) + inline + bytes(-len(inline) % ALIGNMENT)


def write_delegate_head(graph: VkGraph, inline_size: int) -> bytes:
    """All of the blob that comes before its inline constants."""
    table = write_graph(graph)
    start = align(_HEADER.size)
    end = align(start + len(table))
    header = _HEADER.pack(_MAGIC, _HEADER.size, start, len(table), end, inline_size)
    return (header.ljust(start, b"\0") + table).ljust(end, b"\0")


def read_delegate(blob: ByteRange) -> tuple[VkGraph, ByteRange]:
    """The graph, and the range of its inline constants, which is not read."""
    header = blob.slice(0, _HEADER.size, "a Vulkan delegate's header").read()
    magic, size, graph_offset, graph_size, inline_offset, inline_size = _HEADER.unpack(header)
    if magic != _MAGIC or size != _HEADER.size:
        raise FormatError(
            f"{blob.origin}: a Vulkan delegate has a {size}-byte {magic!r} header, not a "
            f"{_HEADER.size}-byte {_MAGIC!r} one; the file is damaged or needs a newer vkpte"
        )
    inline = blob.slice(inline_offset, inline_size, "a Vulkan delegate's constants")
    return read_graph(blob.slice(graph_offset, graph_size, "a Vulkan graph"), inline.size), inline
