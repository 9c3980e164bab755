"""Upsampling and grid sampling, as gathers at computed positions."""

import itertools
import math
from collections.abc import Sequence

from runtime_shim.compiler.kernels.elementwise import Operand, compute, copy_of
from runtime_shim.compiler.kernels.gather import gather_at, index_along, offsets_of
from runtime_shim.compiler.operators.registry import aten
from runtime_shim.compiler.planner import Planner
from runtime_shim.compiler.symbolic import sym_max
from runtime_shim.compiler.tensor import BOOL, F32, I32, Tensor, constant, iota
from serialization.plan.packing import INT_MIN

_BILINEAR, _NEAREST, _BICUBIC = range(3)
_ZEROS, _BORDER, _REFLECTION = range(3)
_CUBIC = -0.75  # PyTorch's parameter of the cubic convolution kernel.

Taps = list[tuple[Tensor, Operand]]
"""Positions along one axis, each with its weight."""


def _resized(
    x: Tensor, output_size: Sequence[int] | None, scale_factors: Sequence[float] | None
) -> list[tuple[int, int, float]]:
    """Each spatial axis, its new size, and the step in the input for one step in the output."""
    axes = []
    for axis, size in enumerate(x.shape[2:], 2):
        if output_size:
            axes.append((axis, output_size[axis - 2], size / output_size[axis - 2]))
        else:
            assert scale_factors is not None
            axes.append(
                (axis, math.trunc(size * scale_factors[axis - 2]), 1 / scale_factors[axis - 2])
            )
    return axes


@aten("upsample_nearest2d.vec")
def upsample_nearest(
    planner: Planner,
    x: Tensor,
    output_size: Sequence[int] | None,
    scale_factors: Sequence[float] | None,
) -> Tensor:
    for axis, outputs, step in _resized(x, output_size, scale_factors):
        size = x.shape[axis]
        if outputs != size:
            position = compute(
                planner, "mul", F32, iota(outputs), 0.5 if outputs == 2 * size else step
            )
            x = index_along(planner, x, axis, compute(planner, "clamp", I32, position, 0, size - 1))
    return x


@aten("upsample_bilinear2d.vec")
def upsample_linear(
    planner: Planner,
    x: Tensor,
    output_size: Sequence[int] | None,
    align_corners: bool,
    scale_factors: Sequence[float] | None,
) -> Tensor:
    """As torch does, it multiplies both neighbours by their weights, even by a weight of zero.

    That decides where an infinity stays one, and where it becomes a NaN.
    """
    for axis, outputs, step in reversed(_resized(x, output_size, scale_factors)):
        last = x.shape[axis] - 1
        if outputs == last + 1:  # Both neighbours are the pixel itself.
            x = compute(planner, "fma", F32, x, 0.0, x)
            continue
        if align_corners:
            position = compute(planner, "mul", F32, iota(outputs), last / sym_max(outputs - 1, 1))
        else:
            centre = compute(planner, "add", F32, iota(outputs), 0.5)
            position = compute(planner, "fma", F32, centre, step, -0.5)
        below = compute(planner, "clamp", I32, position, 0, last)
        above = compute(planner, "minimum", I32, compute(planner, "add", I32, below, 1), last)
        ahead = compute(planner, "clamp", F32, compute(planner, "sub", F32, position, below), 0, 1)
        ahead = ahead.with_trailing(x.rank - 1 - axis)
        behind = compute(planner, "sub", F32, 1.0, ahead)
        first, second = (index_along(planner, x, axis, index) for index in (below, above))
        x = compute(planner, "fma", F32, second, ahead, compute(planner, "mul", F32, first, behind))
    return x if planner.dtype.is_float else compute(planner, "round", F32, x)


class _GridAxis:
    """Turns one coordinate of a sampling grid into taps."""

    def __init__(self, planner: Planner, size: int, padding_mode: int, align_corners: bool) -> None:
        self._planner = planner
        self._size = size
        self._padding_mode = padding_mode
        self._span = size - 1 if align_corners else size

    def _of(self, op: str, *operands: Operand) -> Tensor:
        return compute(self._planner, op, F32, *operands)

    def taps(self, grid: Tensor, mode: int) -> Taps:
        position = self._of("fma", grid, self._span / 2, (self._size - 1) / 2)
        if mode == _NEAREST:
            return [(self._index(self._of("round", self._padded(position))), 1.0)]
        position = position if mode == _BICUBIC else self._padded(position)
        base = self._of("floor", position)
        ahead = self._of("sub", position, base)
        behind = self._of("sub", 1.0, ahead)
        if mode == _BILINEAR:
            return [(self._index(base), behind), (self._index(self._of("add", base, 1.0)), ahead)]
        weights = self._far(ahead), self._near(ahead), self._near(behind), self._far(behind)
        return [
            (self._index(self._padded(self._of("add", base, shift))), weight)
            for shift, weight in enumerate(weights, -1)
        ]

    def _polynomial(self, t: Tensor, *coefficients: float) -> Tensor:
        total = self._of("fma", t, *coefficients[:2])
        for coefficient in coefficients[2:]:
            total = self._of("fma", total, t, coefficient)
        return total

    def _near(self, t: Tensor) -> Tensor:
        return self._polynomial(t, _CUBIC + 2, -_CUBIC - 3, 0, 1)

    def _far(self, t: Tensor) -> Tensor:
        """The kernel at distance 1 + t."""
        return self._polynomial(t, _CUBIC, -2 * _CUBIC, _CUBIC, 0)

    def _padded(self, position: Tensor) -> Tensor:
        if self._padding_mode == _ZEROS:
            return position
        if self._padding_mode == _REFLECTION and self._span:
            span, low = self._span, (self._size - 1 - self._span) / 2
            turned = self._of("remainder", self._of("sub", position, low), 2 * span)
            position = self._of("sub", span + low, self._of("abs", self._of("sub", turned, span)))
        return self._of("clamp", position, 0, self._size - 1)

    def _index(self, position: Tensor) -> Tensor:
        """Outside the image it is the index that a gather skips."""
        clipped = self._of("clamp", position, 0, self._size - 1)
        inside = compute(self._planner, "eq", BOOL, position, clipped)
        return compute(self._planner, "where", I32, inside, clipped, INT_MIN)


@aten("grid_sampler_2d", "grid_sampler_3d")
def grid_sampler(
    planner: Planner,
    x: Tensor,
    grid: Tensor,
    interpolation_mode: int,
    padding_mode: int,
    align_corners: bool,
) -> Tensor:
    pixels = grid.shape[1:-1]
    places = x.addresses().view((*x.shape[:2], *pixels), (*x.strides[:2], *[0] * len(pixels)))
    by_axis = [  # The grid lists its coordinates from the last axis.
        _GridAxis(planner, size, padding_mode, align_corners).taps(
            grid.select(-1, len(pixels) - 1 - axis).unsqueeze(1), interpolation_mode
        )
        for axis, size in enumerate(x.shape[2:])
    ]
    total: Operand = 0.0
    for corner in itertools.product(*by_axis):
        weight = corner[0][1]
        for _, factor in corner[1:]:
            weight = compute(planner, "mul", F32, weight, factor)
        offsets = offsets_of(planner, [index for index, _ in corner], x.strides[2:])
        zeros = copy_of(planner, constant(0, F32, places.shape))
        total = compute(
            planner, "fma", F32, gather_at(planner, zeros, x, places, offsets), weight, total
        )
    assert isinstance(total, Tensor)
    return total
