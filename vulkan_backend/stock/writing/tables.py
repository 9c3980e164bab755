"""Cuts a constant matrix that is past the buffer limit into parts that are within it.

The cuts run between columns, so that an embedding and the head that is tied to it share the parts.
"""

import torch

from serialization.rounding import round_up
from vulkan_backend.ir.graph import IrTensor
from vulkan_backend.stock.storage import most_elements, oversize
from vulkan_backend.stock.writing.writer import Writer

_TILE = 8  # The runtime pads a weight's rows and columns to at most this multiple.


def column_ranges(w: Writer, table: IrTensor, step: int = _TILE) -> list[range]:
    """As few as fit, of nearly equal width, each starting at a multiple of `step`."""
    rows, columns = table.shape
    limit = most_elements(table.dtype, w.options)
    widest = limit // round_up(rows, _TILE) // step * step
    if not widest or not oversize(table, w.options):
        return [range(columns)]
    count = -(-columns // widest)
    width = round_up(-(-columns // count), step)
    return [range(start, min(start + width, columns)) for start in range(0, columns, width)]


def part_of(w: Writer, table: IrTensor, part: range, axis: int = 1) -> IrTensor:
    if len(part) == table.shape[axis]:
        return table
    shape = [len(part) if at == axis else size for at, size in enumerate(table.shape)]
    return w.derive(
        torch.narrow, table, axis, part.start, len(part), dtype=table.dtype, shape=shape
    )
