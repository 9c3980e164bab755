"""Casts, reshapes, slices and other moves of elements. Those of a constant happen at export."""

from collections.abc import Sequence
from typing import Any

import torch

from serialization.errors import ExportError
from serialization.rounding import round_up
from vulkan_backend.fx.nodes import dtype_name
from vulkan_backend.ir.graph import IrTensor, Size
from vulkan_backend.stock.storage import most_elements, oversize
from vulkan_backend.stock.writing.writer import Dim, Refused, Writer, bound

_TILE = 8  # The runtime pads a weight's rows and columns to at most this multiple.


def rank(x: IrTensor) -> int:
    return len(x.shape)


def fixed(x: IrTensor, axis: int) -> int:
    """The size of an axis that a rule must know at export."""
    if axis % rank(x) in x.dynamic:
        raise Refused("it cannot do this along a dynamic axis")
    return x.shape[axis]


def replaced(dims: Sequence[Dim], axis: int, *sizes: Dim) -> list[Dim]:
    axis %= len(dims)
    return [*dims[:axis], *sizes, *dims[axis + 1 :]]


def cast(w: Writer, x: IrTensor, dtype: torch.dtype) -> IrTensor:
    if x.dtype == dtype:
        return x
    if x.constant is not None:
        return w.derive(_convert, x, dtype, dtype=dtype, shape=x.shape)
    if dtype == torch.bool:
        if x.dtype == torch.uint8:
            x = cast(w, x, torch.int32)
        return w.write("aten.ne.Scalar", x, 0, dims=w.dims(x), dtype=dtype)
    options = None, None, None, None, False, None
    name = "dim_order_ops._to_dim_order_copy.default"
    return w.write(name, x, *options, dims=w.dims(x), dtype=dtype)


def _convert(data: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    converted = data.to(dtype)
    if (data.dtype, dtype) == (torch.int64, torch.int32) and not torch.equal(
        converted.long(), data
    ):
        raise ExportError("an int64 constant does not fit int32, in which the GPU holds it")
    return converted


def reshape(w: Writer, x: IrTensor, dims: Sequence[Dim]) -> IrTensor:
    """Every view is a copy in this runtime, so a view of a view reads the first tensor."""
    dims = list(dims)
    for known in (x, source := w.views.get(x, x)):
        if w.dims(known) == dims:
            return known
    if x.constant is not None:
        shape = list(map(bound, dims))
        return w.derive(torch.reshape, x, shape, dtype=x.dtype, shape=shape)
    result = w.write("aten.view_copy.default", source, dims, dims=dims, dtype=x.dtype)
    if result.numel != x.numel:
        raise Refused("its result is not largest when its input is")
    w.views[result] = source
    return result


def with_rank(w: Writer, x: IrTensor, wanted: int) -> IrTensor:
    return reshape(w, x, [*[1] * (wanted - rank(x)), *w.dims(x)])


def with_an_axis(w: Writer, x: IrTensor) -> IrTensor:
    return with_rank(w, x, rank(x) or 1)


def along(w: Writer, x: IrTensor, axis: int, wanted: int) -> IrTensor:
    """A vector, shaped to broadcast along `axis` of a tensor of rank `wanted`."""
    return reshape(w, x, replaced([1] * wanted, axis, *w.dims(x)))


def permute(w: Writer, x: IrTensor, order: Sequence[int]) -> IrTensor:
    order, before = [axis % rank(x) for axis in order], w.dims(x)
    dims = [before[axis] for axis in order]
    long_axes = [axis for axis in order if before[axis] != 1]
    if long_axes == sorted(long_axes):
        return reshape(w, x, dims)
    if x.constant is not None:
        return w.derive(torch.permute, x, order, dtype=x.dtype, shape=dims)
    return w.write("aten.permute_copy.default", x, order, dims=dims, dtype=x.dtype)


def swap(w: Writer, x: IrTensor, first: int, second: int) -> IrTensor:
    order = list(range(rank(x)))
    order[first], order[second] = order[second], order[first]
    return permute(w, x, order)


def span(w: Writer, x: IrTensor, axis: int, start: Dim, end: Dim, step: int = 1) -> IrTensor:
    """`start` and `end` lie within the axis, and are not negative."""
    axis, before = axis % rank(x), w.dims(x)
    if start == 0 and end == before[axis] and step == 1:
        return x
    length = w.size("floordiv", w.size("add", w.size("sub", end, start), step - 1), step)
    dims = replaced(before, axis, length)
    return w.write("aten.slice_copy.Tensor", x, axis, start, end, step, dims=dims, dtype=x.dtype)


def expand(w: Writer, x: IrTensor, dims: Sequence[Dim]) -> IrTensor:
    dims = list(dims)
    if w.dims(with_rank(w, x, len(dims))) == dims:
        return with_rank(w, x, len(dims))
    return w.write("aten.expand_copy.default", x, dims, False, dims=dims, dtype=x.dtype)


def cat(w: Writer, parts: Sequence[IrTensor], axis: int) -> IrTensor:
    if len(parts) == 1:
        return parts[0]
    first = parts[0]
    if first.dtype == torch.bool:
        return cast(w, cat(w, [cast(w, part, torch.int32) for part in parts], axis), torch.bool)
    axis, before = axis % rank(first), w.dims(first)
    length: Dim = 0
    for part in parts:
        length = w.size("add", length, w.dims(part)[axis])
    dims = replaced(before, axis, length)
    if rank(first) <= 4:
        return w.write("aten.cat.default", list(parts), axis, dims=dims, dtype=first.dtype)
    return reshape(w, cat(w, [_around(w, part, axis) for part in parts], 1), dims)


def _around(w: Writer, x: IrTensor, axis: int) -> IrTensor:
    dims = w.dims(x)
    return reshape(w, x, [w.product(dims[:axis]), dims[axis], w.product(dims[axis + 1 :])])


def pad(w: Writer, x: IrTensor, amounts: Sequence[int], value: Any = 0) -> IrTensor:
    """As `torch.nn.functional.pad`: a pair for each axis, from the last one."""
    if not any(amounts):
        return x
    dims = w.dims(x)
    for back, (before, after) in enumerate(zip(amounts[::2], amounts[1::2], strict=True), 1):
        dims[-back] = w.size("add", dims[-back], w.size("add", before, after))
    name = "aten.constant_pad_nd.default"
    return w.write(name, x, list(amounts), value, dims=dims, dtype=x.dtype)


def unfold(w: Writer, x: IrTensor, axis: int, size: int, step: int) -> IrTensor:
    dims = w.dims(x)
    count = w.size("add", w.size("floordiv", w.size("sub", dims[axis], size), step), 1)
    dims = [*replaced(dims, axis, count), size]
    return w.write("aten.unfold_copy.default", x, axis, size, step, dims=dims, dtype=x.dtype)


def gather(w: Writer, x: IrTensor, axis: int, index: IrTensor) -> IrTensor:
    args = x, axis % rank(x), index, False
    return w.write("aten.gather.default", *args, dims=w.dims(index), dtype=x.dtype)


def take(w: Writer, x: IrTensor, axis: int, index: Any) -> IrTensor:
    """`x[..., index, ...]`, for a tensor or a nested list of indices that are not negative."""
    index = index if isinstance(index, IrTensor) else w.constant(index, torch.int32)
    axis, dims = axis % rank(x), w.dims(x)
    flat = reshape(w, index, [count := w.product(w.dims(index))])
    spread = expand(w, along(w, flat, axis, rank(x)), replaced(dims, axis, count))
    return reshape(w, gather(w, x, axis, spread), replaced(dims, axis, *w.dims(index)))


def arange(w: Writer, count: Dim) -> IrTensor:
    if bound(count) > 2**24:
        raise Refused("it counts in floats, which are rounded past 2**24")
    args = 0, count, 1, None, None, None, None
    return w.write("aten.arange.start_step", *args, dims=[count], dtype=torch.int32)


def as_tensor(w: Writer, value: Any, dtype: torch.dtype) -> IrTensor:
    """A tensor, a number or a size, as a tensor of `dtype`."""
    if isinstance(value, Size):
        # No operator reads a size as a number, but a slice can start there.
        value = reshape(
            w, span(w, arange(w, value.bound + 1), 0, value, w.size("add", value, 1)), []
        )
    if isinstance(value, IrTensor):
        return cast(w, value, dtype)
    if dtype.is_floating_point:
        return w.constant(torch.tensor(value, dtype=torch.float64).to(dtype), dtype)
    if dtype != torch.bool and not torch.iinfo(dtype).min <= value <= torch.iinfo(dtype).max:
        raise Refused(f"{value} does not fit {dtype_name(dtype)}")
    return w.constant(value, dtype)


def column_ranges(w: Writer, table: IrTensor, step: int = _TILE) -> list[range]:
    """Cuts a constant matrix that is past the buffer limit into parts that are within it.

    The cuts run between columns, so that an embedding and the head that is tied to it share the
    parts.

    As few as fit, of nearly equal width, each starting at a multiple of `step`.
    """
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
