"""Gathers and scatters."""

import math
from collections.abc import Sequence

from runtime_shim.compiler.kernels.elementwise import Operand, compute, copy_of, reshape
from runtime_shim.compiler.kernels.gather import (
    checked,
    gather_at,
    index_along,
    offsets_of,
    scatter_at,
)
from runtime_shim.compiler.operators.copies import writable
from runtime_shim.compiler.operators.registry import aten
from runtime_shim.compiler.planner import Planner
from runtime_shim.compiler.tensor import BOOL, F16, F32, I32, INTEGER_RANGES, Tensor, constant
from serialization.errors import UnsupportedError
from serialization.plan.packing import INT_MAX, INT_MIN, Encoding

_REDUCTIONS = {"sum": "sum", "mean": "sum", "prod": "prod", "amax": "max", "amin": "min"}
_MASKS = (BOOL, Encoding.U8)


def _indexed(
    planner: Planner, x: Tensor, indices: Sequence[Tensor | None]
) -> tuple[Tensor, Tensor]:
    """The places and offsets of x[indices]."""
    given = {axis: index for axis, index in enumerate(indices) if index is not None}
    if any(index.dtype in _MASKS for index in given.values()):
        raise UnsupportedError("a boolean mask gives a shape that depends on data")
    valid = [checked(planner, index, x.shape[axis], from_end=True) for axis, index in given.items()]
    offsets = offsets_of(planner, valid, [x.strides[axis] for axis in given])
    # The indices' axes stand where the indexed ones were if those are adjacent, and else first.
    at = min(given) if max(given) - min(given) < len(given) else 0
    rest = [axis for axis in range(x.rank) if axis not in given]
    shape, strides = [x.shape[axis] for axis in rest], [x.strides[axis] for axis in rest]
    shape[at:at], strides[at:at] = offsets.shape, [0] * offsets.rank
    return x.addresses().view(shape, strides), offsets.with_trailing(len(rest) - at)


@aten("index.Tensor")
def index(planner: Planner, x: Tensor, indices: Sequence[Tensor | None]) -> Tensor:
    places, offsets = _indexed(planner, x, indices)
    return gather_at(planner, planner.empty(places.shape, planner.dtype), x, places, offsets)


@aten("index_select")
def index_select(planner: Planner, x: Tensor, dim: int, index: Tensor) -> Tensor:
    if x.rank == 0:
        return index_select(planner, x.unsqueeze(0), 0, index).select(0, 0)
    axis = x.axis(dim)
    valid = checked(planner, reshape(planner, index, [index.count]), x.shape[axis])
    return index_along(planner, x, axis, valid)


def _along(planner: Planner, x: Tensor, dim: int, index: Tensor) -> tuple[Tensor, Tensor]:
    """The places and offsets of a gather or a scatter."""
    lines = x if x.rank else x.unsqueeze(0)
    axis, places = x.axis(dim), lines.addresses()
    for other, size in enumerate(index.shape or (1,)):
        places = (
            places.with_axis(axis, [size], [0]) if other == axis else places.narrow(other, 0, size)
        )
    valid = checked(planner, index, lines.shape[axis])
    offsets = offsets_of(planner, [valid], [lines.strides[axis]])
    return places if index.rank else places.select(0, 0), offsets


@aten("gather")
def gather(
    planner: Planner, x: Tensor, dim: int, index: Tensor, sparse_grad: bool = False
) -> Tensor:
    result = planner.empty(index.shape, planner.dtype)
    return gather_at(planner, result, x, *_along(planner, x, dim, index)) if index.count else result


def _accumulator(planner: Planner, x: Tensor) -> Tensor:
    return copy_of(planner, x, F32) if planner.dtype == F16 else writable(planner, x)


@aten("index_put")
def index_put(
    planner: Planner, x: Tensor, indices: Sequence[Tensor | None], values: Tensor, accumulate: bool
) -> Tensor:
    mask = indices[0]
    if len(indices) == 1 and mask and mask.dtype in _MASKS and values.count == 1 and not accumulate:
        mask = mask.with_trailing(x.rank - mask.rank)
        return compute(planner, "where", planner.dtype, mask, reshape(planner, values, ()), x)
    result = _accumulator(planner, x) if accumulate else writable(planner, x)
    places, offsets = _indexed(planner, result, indices)
    while values.rank > places.rank:
        values = values.select(0, 0)
    return scatter_at(planner, result, values, places, offsets, "sum" if accumulate else "last")


def _scatter(
    planner: Planner, result: Tensor, dim: int, index: Tensor, source: Operand, how: str
) -> Tensor:
    if index.count == 0:
        return result
    if not isinstance(source, Tensor):
        source = constant(source, result.dtype)
    for axis in range(source.rank):
        source = source.narrow(axis, 0, index.shape[axis] if index.rank else 1)
    source = source if index.rank else reshape(planner, source, ())
    return scatter_at(planner, result, source, *_along(planner, result, dim, index), how)


@aten("scatter.src", "scatter.value")
def scatter(planner: Planner, x: Tensor, dim: int, index: Tensor, source: Operand) -> Tensor:
    return _scatter(planner, writable(planner, x), dim, index, source, "last")


@aten("scatter_add")
def scatter_add(planner: Planner, x: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    return _scatter(planner, _accumulator(planner, x), dim, index, source, "sum")


def _identity(how: str, dtype: Encoding) -> float:
    whole = INTEGER_RANGES.get(dtype, (INT_MIN, INT_MAX))
    low, high = (-math.inf, math.inf) if dtype.is_float else whole
    return {"sum": 0, "prod": 1, "max": low, "min": high}[how]


@aten("scatter_reduce.two")
def scatter_reduce(
    planner: Planner,
    x: Tensor,
    dim: int,
    index: Tensor,
    source: Tensor,
    reduce: str,
    include_self: bool,
) -> Tensor:
    result, how = _accumulator(planner, x), _REDUCTIONS[reduce]
    if not include_self:
        _scatter(planner, result, dim, index, _identity(how, result.dtype), "last")
    _scatter(planner, result, dim, index, source, how)
    if reduce != "mean":
        return result
    counts = copy_of(planner, constant(include_self, I32, x.shape))
    counts = compute(planner, "maximum", I32, _scatter(planner, counts, dim, index, 1, "sum"), 1)
    op = "div" if result.dtype.is_float else "floor_divide"
    return compute(planner, op, planner.dtype, result, counts)
