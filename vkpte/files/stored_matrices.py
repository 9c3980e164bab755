"""Reads back the quantised matrices that our exporter has written, a few rows at a time."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from serialization import ByteRange, FormatError
from serialization.model import Model
from serialization.vk.blocks import BlockFormat
from serialization.vk.graph import VK_SCALAR_TYPES, VkGraph, VkTensor
from serialization.vk.operator_names import JOINED, canonical_name

# The positions of the weight, of the bits and of the tensor whose last axes give the depth.
_BLOCKS = {
    "linear_blocks.default": (1, 2, 0),
    "routed_linear_blocks.default": (1, 4, 0),
    "embedding_blocks.default": (0, 1, -1),
}
# The positions of the codes and of the scales, and whether those have a row for each of the codes'.
_SCALED = {
    "aten._weight_int8pack_mm.default": (1, 2, False),
    "linear_quantized.default": (1, 2, False),
    "et_vk.linear_q4gsw.default": (1, 2, False),
    "routed_linear.default": (1, 4, False),
    "embedding_quantized.default": (0, 1, False),
    "et_vk.embedding_q4gsw.default": (0, 1, True),
}
_PROBES = 5


@dataclass(frozen=True)
class StoredMatrix:
    keys: tuple[str, ...]
    """Of its codes or their parts, and then of its scales if they are apart."""
    names: tuple[str, ...]
    rows: int
    depth: int
    bits: int
    read: Callable[[int, int], np.ndarray]
    """The float32 values of the rows from the first number up to the second."""

    def at(self, rows: Sequence[int]) -> np.ndarray:
        return np.concatenate([self.read(row, row + 1) for row in rows])

    def part(self, start: int, count: int) -> "StoredMatrix":
        def read(first: int, last: int) -> np.ndarray:
            return self.read(start + first, start + last)

        return StoredMatrix(self.keys, self.names, count, self.depth, self.bits, read)


@dataclass(frozen=True)
class _Stored:
    keys: Sequence[str]
    parts: Sequence[ByteRange]
    """All but the last have one size."""
    dtype: np.dtype
    dims: tuple[int, ...]

    def read(self, start: int, count: int) -> np.ndarray:
        start, end = (at * self.dtype.itemsize for at in (start, start + count))
        step, pieces = self.parts[0].size, []
        while start < end:
            part, at = self.parts[start // step], start % step
            pieces.append(part.slice(at, min(end - start, step - at)).read())
            start += len(pieces[-1])
        return np.frombuffer(b"".join(pieces), self.dtype)

    def rows(self, first: int, last: int) -> np.ndarray:
        width = self.dims[1] if len(self.dims) > 1 else 1
        return self.read(first * width, (last - first) * width).reshape(-1, width)


def stored_matrices(model: Model) -> list[StoredMatrix]:
    """Each once, in the order of the calls. They can be read while `model` is open."""
    try:
        found = [each for source in model.graphs.values() for each in _of(model, source.graph)]
    except (ValueError, IndexError, TypeError, AttributeError, ZeroDivisionError) as error:
        raise FormatError(f"{model.origin}: a quantised layer is malformed: {error}") from None
    return list({matrix.keys: matrix for matrix in found}.values())


def closest_rows(
    matrices: Sequence[StoredMatrix], shape: Sequence[int], at: Callable[[list[int]], np.ndarray]
) -> StoredMatrix | None:
    """The stored rows that are most like a model's matrix, whose rows `at` gives.

    Export may have stacked it with other experts, padded it, or cut it into parts.
    """
    rows, depth = shape
    fitting = [matrix for matrix in matrices if matrix.depth == depth]
    wholes = [_joined(fitting[at:], rows) for at in range(len(fitting))]
    candidates = [
        whole.part(start, rows)
        for whole in wholes
        for start in range(0, whole.rows - rows + 1, rows)
    ]
    probes = sorted({at * (rows - 1) // (_PROBES - 1) for at in range(_PROBES)})
    wanted = at(probes)
    return min(candidates, key=lambda c: np.abs(c.at(probes) - wanted).sum(), default=None)


def _joined(parts: Sequence[StoredMatrix], rows: int) -> StoredMatrix:
    """The first, with as many of the next parts of its weight as it takes to have these rows."""
    head = parts[0]
    if head.rows >= rows or len(parts) == 1 or parts[1].names != head.names:
        return head
    tail, edge = _joined(parts[1:], rows - head.rows), head.rows

    def read(first: int, last: int) -> np.ndarray:
        before = [head.read(first, min(last, edge))] if first < edge else []
        after = [tail.read(max(first - edge, 0), last - edge)] if last > edge else []
        return np.concatenate(before + after)

    return StoredMatrix(head.keys, head.names, edge + tail.rows, head.depth, head.bits, read)


def _of(model: Model, graph: VkGraph) -> Iterator[StoredMatrix]:
    def stored(value: Any) -> _Stored | None:
        parts: list[Any] = joined.get(id(value), [value])
        if not all(isinstance(part, VkTensor) and part.constant_id >= 0 for part in parts):
            return None
        keys = [graph.constants[part.constant_id].named_key for part in parts]
        if not all(key in model.data for key in keys):
            return None
        dtype = VK_SCALAR_TYPES[value.datatype].numpy()
        return _Stored(keys, [model.data[key] for key in keys], dtype, value.dims)

    joined = {
        id(graph.values[call.args[-1]]): [graph.values[at] for at in graph.leaves(call.args[:-1])]
        for call in graph.chain
        if call.name == JOINED
    }
    keys: tuple[str, ...]
    for call in graph.chain:
        name, args = canonical_name(call.name), list[Any](graph.values[at] for at in call.args)
        if name in _BLOCKS and (codes := stored(args[_BLOCKS[name][0]])):
            _, at, sized = _BLOCKS[name]
            form, dims = BlockFormat(args[at], args[at + 1]), args[sized].dims
            depth = dims[-1] * (dims[-2] if name.startswith("routed") else 1)
            if codes.dims[1:] != (form.row_bytes(depth),) or codes.dtype != np.uint8:
                raise ValueError(f"{codes.dims} does not hold rows of {depth} weights")
            keys, bits = tuple(codes.keys), form.bits
            read = partial(_block_rows, codes, form, depth)
        elif name in _SCALED and (codes := stored(args[_SCALED[name][0]])):
            _, at, by_row = _SCALED[name]
            if (scales := stored(args[at])) is None:
                continue
            bits = 4 if codes.dtype == np.uint8 else 8
            keys, depth = (*codes.keys, *scales.keys), codes.dims[1] * 8 // bits
            read = partial(_scaled_rows, codes, scales, by_row)
        else:
            continue
        names = tuple(model.metadata.weights.get(codes.keys[0], ()))
        yield StoredMatrix(keys, names, codes.dims[0], depth, bits, read)


def _block_rows(codes: _Stored, form: BlockFormat, depth: int, first: int, last: int) -> np.ndarray:
    return form.unpack(codes.rows(first, last), depth)


def _scaled_rows(
    codes: _Stored, scales: _Stored, by_row: bool, first: int, last: int
) -> np.ndarray:
    values, count = codes.rows(first, last), last - first
    if codes.dtype == np.uint8:
        values = np.stack([values & 15, values >> 4], -1).astype(np.int8) - 8
    if by_row or len(scales.dims) == 1:
        factors = scales.rows(first, last)
    else:
        groups, columns = scales.dims
        factors = np.stack([scales.read(g * columns + first, count) for g in range(groups)], 1)
    grouped = values.reshape(count, factors.shape[1], -1) * factors[..., None].astype(np.float32)
    return grouped.reshape(count, -1)
