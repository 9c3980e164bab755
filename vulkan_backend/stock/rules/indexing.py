"""Gathers and scatters. The runtime has no scatter, so each position searches the indices."""

import math
from typing import Any

from vulkan_backend.ir.graph import IrTensor, is_constant
from vulkan_backend.stock.rules import rule
from vulkan_backend.stock.rules.reductions import widened
from vulkan_backend.stock.writing import arithmetic as ar
from vulkan_backend.stock.writing import rows
from vulkan_backend.stock.writing.arithmetic import BOOL, F32, I32, compare, where
from vulkan_backend.stock.writing.shapes import (
    along,
    arange,
    cast,
    cat,
    column_ranges,
    gather,
    part_of,
    permute,
    rank,
    reshape,
    span,
    swap,
    take,
    with_an_axis,
    with_rank,
)
from vulkan_backend.stock.writing.writer import Dim, Refused, Writer

_MAX_PAIRS = 1 << 22


@rule("embedding")
def _embedding(w: Writer, table: IrTensor, indices: IrTensor, *_: Any) -> IrTensor:
    table = cast(w, table, w.result.dtype)
    return look_up(w, table, indices) if is_constant(table) else take(w, table, 0, indices)


def look_up(w: Writer, table: IrTensor, indices: IrTensor) -> IrTensor:
    """Rows of a constant table of any size."""
    parts = [_rows_of(w, part_of(w, table, part), indices) for part in column_ranges(w, table)]
    if len(parts) > 1 and table.dtype.itemsize == 1:
        parts = [cast(w, part, I32) for part in parts]  # It cannot join bytes.
    return cat(w, parts, -1)


def _rows_of(w: Writer, table: IrTensor, indices: IrTensor) -> IrTensor:
    if not (table.dtype.is_floating_point and rank(indices) in (1, 2, 3)):
        return take(w, table, 0, indices)
    args, dims = (table, indices, -1, False, False), [*w.dims(indices), table.shape[1]]
    return w.write("aten.embedding.default", *args, dims=dims, dtype=table.dtype)


@rule("index_select")
def _select(w: Writer, x: IrTensor, axis: int, index: IrTensor) -> IrTensor:
    return take(w, x, axis, with_rank(w, index, 1)) if rank(x) else x


@rule("gather")
def _gather(w: Writer, x: IrTensor, axis: int, index: IrTensor, _sparse: bool) -> IrTensor:
    result = gather(w, with_an_axis(w, x), axis, with_an_axis(w, index))
    return reshape(w, result, w.dims(index))


def _wrapped(w: Writer, index: IrTensor, size: Dim) -> IrTensor:
    return ar.add(w, index, ar.mul(w, cast(w, compare(w, "lt", index, 0), I32), size))


@rule("index:Tensor")
def _index(w: Writer, x: IrTensor, indices: list[Any]) -> IrTensor:
    axes, dims = [axis for axis, index in enumerate(indices) if index is not None], w.dims(x)
    flat = _wrapped(w, indices[axes[0]], dims[axes[0]])
    for axis in axes[1:]:
        flat = ar.add(w, ar.mul(w, flat, dims[axis]), _wrapped(w, indices[axis], dims[axis]))
    # As in numpy, indexed axes that are not neighbours go to the front.
    place = axes[0] if axes[-1] - axes[0] == len(axes) - 1 else 0
    others = [axis for axis in range(rank(x)) if axis not in axes]
    moved = permute(w, x, [*others[:place], *axes, *others[place:]])
    kept = [dims[axis] for axis in others]
    joined = reshape(
        w, moved, [*kept[:place], w.product(dims[axis] for axis in axes), *kept[place:]]
    )
    return take(w, joined, place, flat)


def _hits(w: Writer, index: IrTensor, size: Dim) -> IrTensor:
    """[..., place, item] is whether that item of the index's last axis names that place."""
    *batch, count = w.dims(index)
    places = reshape(w, arange(w, size), [size, 1])
    if places.numel * index.numel > _MAX_PAIRS:
        raise Refused("it has no scatter, and there are too many places to compare with each index")
    return compare(w, "eq", reshape(w, index, [*batch, 1, count]), places)


@rule("index_put")
def _put(
    w: Writer, x: IrTensor, indices: list[Any], values: IrTensor, accumulate: bool
) -> IrTensor:
    axis, *more = (axis for axis, index in enumerate(indices) if index is not None)
    index, dims = indices[axis], w.dims(x)
    if index.dtype != I32:
        mask = reshape(w, cast(w, index, BOOL), [*w.dims(index), *[1] * (rank(x) - rank(index))])
        return where(w, mask, values, x, x.dtype)
    if more or accumulate or rank(index) != 1 or rank(values) > rank(x):
        raise Refused("it has no scatter, and can only overwrite along one axis by one vector")
    hits = _hits(w, _wrapped(w, index, dims[axis]), dims[axis])
    # Where a place is named twice, the last value stays.
    latest = rows.place_of(
        w, "max", ar.mul(w, cast(w, hits, I32), ar.add(w, arange(w, w.dims(index)[0]), 1))
    )
    source, written = (reshape(w, t, [dims[axis]]) for t in (latest, rows.any_of(w, hits)))
    values = with_rank(w, cast(w, values, x.dtype), rank(x))
    if w.dims(values)[axis] != 1:
        values = take(w, values, axis, source)
    return where(w, along(w, written, axis, rank(x)), values, x)


@rule("scatter_reduce:two")
def _scatter_reduce(
    w: Writer,
    x: IrTensor,
    axis: int,
    index: IrTensor,
    source: IrTensor,
    how: str,
    include_self: bool,
) -> IrTensor:
    """This must run on the GPU, because the runtime has no CPU kernel for it."""
    others = [at for at in range(rank(x)) if at != axis % (rank(x) or 1)]
    if not rank(x) or any(x.shape[at] != index.shape[at] for at in others):
        raise Refused("it has no scatter, and the index must cover the other axes")
    if how == "mean" and not x.dtype.is_floating_point:
        raise Refused("it rounds a quotient differently")
    for at, size in enumerate(w.dims(index)):
        source = span(w, source, at, 0, size)
    own, index, source = (swap(w, t, axis, -1) for t in (widened(w, x), index, widened(w, source)))
    dims, hits = w.dims(own), _hits(w, index, w.dims(own)[-1])
    far = math.inf if own.dtype == F32 else 2**31 - 1
    neutral = {"prod": 1, "amax": -far, "amin": far}.get(how, 0)
    counts = rows.count(w, hits)
    own, untouched = reshape(w, own, [*dims, 1]), compare(w, "eq", counts, 0)
    first = own if include_self else where(w, untouched, own, neutral)
    items = where(w, hits, reshape(w, source, [*dims[:-1], 1, w.dims(source)[-1]]), neutral)
    lines = cat(w, [first, items], -1)
    if how == "prod":
        result = rows.in_halves(w, lines, ar.mul, 1)
    elif how in ("amax", "amin"):
        result = rows.extreme(w, how[1:], lines)
    else:
        result = rows.total(w, lines)
    if how == "mean":
        result = ar.div(w, result, ar.add(w, counts, 1 if include_self else untouched))
    return swap(w, reshape(w, result, dims), axis, -1)


@rule("_embedding_bag _embedding_bag_forward_only")
def _bags(
    w: Writer, table: IrTensor, indices: IrTensor, offsets: IrTensor, *args: Any
) -> list[Any]:
    """This must run on the GPU, because the runtime has no CPU kernel for it."""
    _, mode, _, weights, has_end, padding = args
    count, width = w.dims(indices)[0], w.dims(table)[1]
    bags = w.size("sub", w.dims(offsets)[0], int(has_end))
    passed = compare(w, "le", offsets, reshape(w, arange(w, count), [count, 1]))
    owners = ar.sub(w, reshape(w, rows.count(w, passed), [count]), 1)
    hits = ar.both(w, _hits(w, owners, bags), compare(w, "ne", indices, padding))
    columns = swap(w, cast(w, _embedding(w, table, indices), F32), 0, 1)
    columns = columns if weights is None else ar.mul(w, columns, weights)
    members, counts = reshape(w, hits, [bags, 1, count]), rows.count(w, hits)
    if mode == 2:
        result = rows.extreme(w, "max", where(w, members, columns, -math.inf))
    else:
        result = rows.total(w, where(w, members, columns, 0))
    result = reshape(w, result, [bags, width])
    result = ar.div(w, result, counts) if mode == 1 else result
    return [where(w, compare(w, "gt", counts, 0), result, 0), None, None, None]
