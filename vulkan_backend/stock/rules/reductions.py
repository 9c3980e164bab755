"""Reductions, scans and sorting. The runtime reduces a buffer only along its last axis."""

from collections.abc import Callable
from functools import partial
from typing import Any

from vulkan_backend.ir.graph import IrTensor, Size
from vulkan_backend.stock.rules import rule
from vulkan_backend.stock.writing import arithmetic as ar
from vulkan_backend.stock.writing import rows
from vulkan_backend.stock.writing.arithmetic import BOOL, F32, I32, compare
from vulkan_backend.stock.writing.shapes import (
    arange,
    as_tensor,
    cast,
    gather,
    rank,
    reshape,
    swap,
    with_an_axis,
)
from vulkan_backend.stock.writing.writer import Refused, Writer

_MAX_SORTED = 1024


def widened(w: Writer, x: IrTensor, like: IrTensor | None = None) -> IrTensor:
    """`x` as float32 or int32, whatever the options say, because sums in half lose too much."""
    return cast(w, x, F32 if (like or x).dtype.is_floating_point else I32)


def _over(
    w: Writer, x: IrTensor, axes: Any, keep: bool, reduce: Callable[..., IrTensor]
) -> IrTensor:
    axes = [axes] if isinstance(axes, int) else axes or range(rank(x))
    axes = {axis % rank(x) for axis in axes} if rank(x) else set()
    dims = [1 if at in axes else d for at, d in enumerate(w.dims(x)) if keep or at not in axes]
    return reshape(w, reduce(rows.as_rows(w, x, axes)), dims)


@rule("sum:dim_IntList")
def _sum(w: Writer, x: IrTensor, axes: Any, keep: bool, _dtype: Any) -> IrTensor:
    if x.dtype == BOOL:
        return _over(w, x, axes, keep, partial(rows.count, w))
    return _over(w, widened(w, x, w.result), axes, keep, partial(rows.total, w))


@rule("mean:dim")
def _mean(w: Writer, x: IrTensor, axes: Any, keep: bool = False, *_: Any) -> IrTensor:
    return _over(w, cast(w, x, F32), axes, keep, partial(rows.mean, w))


rule("mean")(lambda w, x, _: _mean(w, x, None))


def _extreme(side: str, w: Writer, x: IrTensor, axes: Any = None, keep: bool = False) -> IrTensor:
    return _over(w, widened(w, x), axes, keep, partial(rows.extreme, w, side))


def _place(side: str, w: Writer, x: IrTensor, axis: int | None, keep: bool) -> IrTensor:
    return _over(w, widened(w, x), axis, keep, partial(rows.place_of, w, side))


def _extreme_and_place(side: str, w: Writer, *args: Any) -> list[IrTensor]:
    return [_extreme(side, w, *args), _place(side, w, *args)]


for _side in ("max", "min"):
    rule(f"a{_side} {_side}")(partial(_extreme, _side))
    rule(f"arg{_side}")(partial(_place, _side))
    rule(f"{_side}:dim")(partial(_extreme_and_place, _side))


@rule("any:default,dim,dims")
def _any(w: Writer, x: IrTensor, axes: Any = None, keep: bool = False) -> IrTensor:
    x = cast(w, x, BOOL)
    return x if axes == [] else _over(w, x, axes, keep, partial(rows.any_of, w))


@rule("prod:dim_int")
def _product(w: Writer, x: IrTensor, axis: int | None, keep: bool, *_: Any) -> IrTensor:
    x = widened(w, x, w.result)
    return _over(w, x, axis, keep, lambda lines: rows.in_halves(w, lines, ar.mul, 1))


rule("prod")(lambda w, x, _: _product(w, x, None, False))


@rule("var:correction,dim")
def _variance(w: Writer, x: IrTensor, axes: Any, correction: Any, keep: bool) -> IrTensor:
    def of_rows(lines: IrTensor) -> IrTensor:
        centred = ar.sub(w, lines, rows.mean(w, lines))
        count, lost = w.dims(lines)[-1], 1 if correction is None else correction
        if isinstance(count, Size):
            freedom: Any = ar.unary(w, "relu", ar.sub(w, as_tensor(w, count, F32), lost))
        else:
            freedom = max(count - lost, 0)
        return ar.div(w, rows.total(w, ar.mul(w, centred, centred)), freedom)

    return _over(w, widened(w, x), axes, keep, of_rows)


@rule("cumsum")
def _running_sum(w: Writer, x: IrTensor, axis: int, _dtype: Any) -> IrTensor:
    return rows.running_total(w, widened(w, x, w.result), axis) if rank(x) else x


@rule("sort")
def _sort(w: Writer, x: IrTensor, axis: int, descending: bool) -> list[IrTensor]:
    """Sort by counting the elements that precede each one. The runtime's CPU cannot sort."""
    lines = swap(w, with_an_axis(w, x), axis, -1)
    *batch, length = w.dims(lines)
    if lines.shape[-1] > _MAX_SORTED:
        raise Refused(f"it sorts at most {_MAX_SORTED} elements")
    steps, keys = arange(w, length), widened(w, lines)
    own, others = reshape(w, keys, [*batch, length, 1]), reshape(w, keys, [*batch, 1, length])
    column = reshape(w, steps, [length, 1])

    def below(low: IrTensor, high: IrTensor) -> IrTensor:
        less = compare(w, "lt", low, high)
        if low.dtype == I32:
            return less
        return ar.either(w, less, ar.both(w, ar.is_nan(w, high), ar.negate(w, ar.is_nan(w, low))))

    ahead, behind = below(others, own), below(own, others)
    if descending:
        ahead, behind = behind, ahead
    first = ar.both(w, ar.negate(w, behind), compare(w, "lt", steps, column))
    places = rows.count(w, ar.either(w, ahead, first))
    hits = compare(w, "eq", reshape(w, places, [*batch, 1, length]), column)
    order = reshape(w, rows.place_of(w, "max", hits), [*batch, length])
    results = gather(w, lines, -1, order), order
    return [reshape(w, swap(w, result, axis, -1), w.dims(x)) for result in results]
