"""Reductions, scans and sorting."""

import math
from collections.abc import Sequence

from runtime_shim.compiler.kernels.elementwise import cast, compute, reshape
from runtime_shim.compiler.kernels.reduce import float_scan, integer_scan, reduce
from runtime_shim.compiler.kernels.rows import moments
from runtime_shim.compiler.kernels.sort import first_in_order
from runtime_shim.compiler.operators.registry import aten
from runtime_shim.compiler.planner import Planner
from runtime_shim.compiler.tensor import BOOL, I32, Tensor, constant, positions
from serialization.plan.packing import INT_MAX

Dims = int | Sequence[int] | None


def _axes(x: Tensor, dim: Dims) -> list[int]:
    """No axes means all of them."""
    dims = [dim] if isinstance(dim, int) else dim or range(x.rank)
    return sorted({x.axis(d) for d in dims}) if x.rank else []


def _dropped(x: Tensor, axes: Sequence[int], keepdim: bool) -> Tensor:
    for axis in () if keepdim else reversed(axes):
        x = x.select(axis, 0)
    return x


def _register_fold(how: str, *names: str, mean: bool = False) -> None:
    @aten(*names)
    def fold(
        planner: Planner, x: Tensor, dim: Dims = None, keepdim: bool = False, dtype: None = None
    ) -> Tensor:
        axes = _axes(x, dim)
        x = cast(planner, x, BOOL) if planner.dtype == BOOL else x
        return _dropped(reduce(planner, x, axes, how, planner.dtype, mean), axes, keepdim)


_register_fold("sum", "sum.dim_IntList")
_register_fold("sum", "mean.dim", "mean", mean=True)
_register_fold("prod", "prod.dim_int", "prod")
_register_fold("max", "amax", "max")
_register_fold("min", "amin", "min")


@aten("any", "any.dim", "any.dims")
def any_(planner: Planner, x: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
    axes = [] if dim == [] else _axes(x, dim)
    return _dropped(reduce(planner, cast(planner, x, BOOL), axes, "sum", BOOL), axes, keepdim)


def _register_extreme(how: str) -> None:
    @aten(f"{how}.dim")
    def with_index(planner: Planner, x: Tensor, dim: int, keepdim: bool) -> list[Tensor]:
        axes = _axes(x, dim)
        best = reduce(planner, x, axes, how, x.dtype)
        index = constant(0, I32, best.shape)
        if axes and planner.call.wanted[-1]:  # The first position that holds the extreme, or a NaN.
            hits = compute(planner, "matches", BOOL, x, best)
            found = compute(planner, "where", I32, hits, positions(x.shape, axes[0]), INT_MAX)
            index = reduce(planner, found, axes, "min", I32)
        return [_dropped(best, axes, keepdim), _dropped(index, axes, keepdim)]

    @aten(f"arg{how}")
    def index_only(planner: Planner, x: Tensor, dim: int | None, keepdim: bool) -> Tensor:
        if dim is not None:
            return with_index(planner, x, dim, keepdim)[1]
        index = with_index(planner, reshape(planner, x, [x.count]), 0, False)[1]
        return index.expand([1] * x.rank) if keepdim else index


_register_extreme("max")
_register_extreme("min")


@aten("var.correction", "var.dim")
def variance(
    planner: Planner, x: Tensor, dim: Dims, correction: float | None, keepdim: bool
) -> Tensor:
    axes = _axes(x, dim)
    count = math.prod(x.shape[axis] for axis in axes)
    freedom = count - (1 if correction is None else correction)
    factor = count / freedom if freedom > 0 else math.inf
    biased = moments(planner, x, axes)[1]
    return _dropped(compute(planner, "mul", planner.dtype, biased, factor), axes, keepdim)


def _register_scan(how: str) -> None:
    @aten(f"cum{how}")
    def cumulative(planner: Planner, x: Tensor, dim: int, dtype: None = None) -> Tensor:
        if x.rank == 0:
            return x
        scan = float_scan if planner.dtype.is_float else integer_scan
        return scan(planner, x.move(dim, -1), how, planner.dtype).move(-1, dim)


_register_scan("sum")
_register_scan("prod")


@aten("sort")
def sort(planner: Planner, x: Tensor, dim: int, descending: bool) -> list[Tensor]:
    return topk(planner, x, x.shape[dim] if x.rank else 1, dim, descending, True)


@aten("topk")
def topk(
    planner: Planner, x: Tensor, k: int, dim: int, largest: bool, _sorted: bool
) -> list[Tensor]:
    if x.rank == 0:
        return [x, constant(0, I32)]
    return [t.move(-1, dim) for t in first_in_order(planner, x.move(dim, -1), k, largest)]
