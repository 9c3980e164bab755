"""Pooling and resampling: the runtime's texture kernels, else a table of positions per axis."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch.nn import functional

from vulkan_backend.ir.graph import IrTensor, Size
from vulkan_backend.stock.rules import rule
from vulkan_backend.stock.writing import arithmetic as ar
from vulkan_backend.stock.writing.arithmetic import F32, I32, compare, where, working
from vulkan_backend.stock.writing.rows import place_of
from vulkan_backend.stock.writing.shapes import (
    along,
    arange,
    cast,
    fixed,
    gather,
    pad,
    rank,
    reshape,
    take,
)
from vulkan_backend.stock.writing.writer import Dim, Refused, Writer

Windows = list[Sequence[int]]
"""For each output along one axis, the positions that it reads. Padding lies outside the axis."""


def _each(values: list[int], axes: int) -> list[int]:
    if any(isinstance(value, Size) for value in values):
        raise Refused("a pool's window cannot be dynamic")
    return (values * axes)[:axes]


def _geometry(axes: int, kernel: Any, stride: Any, padding: Any, dilation: Any) -> list[list[int]]:
    return [_each(values, axes) for values in (kernel, stride or kernel, padding, dilation)]


def _sliding(w: Writer, geometry: list[list[int]]) -> list[Windows]:
    counts = [fixed(w.result, axis) for axis in range(-len(geometry[0]), 0)]
    return [
        [range(first := at * stride - margin, first + kernel * gap, gap) for at in range(count)]
        for count, kernel, stride, margin, gap in zip(counts, *geometry, strict=True)
    ]


def _adaptive(w: Writer, x: IrTensor, axes: int) -> list[Windows]:
    sizes = [(fixed(x, axis), fixed(w.result, axis)) for axis in range(-axes, 0)]
    return [[range(at * n // m, -(-(at + 1) * n // m)) for at in range(m)] for n, m in sizes]


def _pooled_dims(w: Writer, x: IrTensor, geometry: list[list[int]], ceil_mode: bool) -> list[Dim]:
    dims = w.dims(x)
    for axis, kernel, stride, margin, gap in zip((-2, -1), *geometry, strict=True):
        if ceil_mode or isinstance(dims[axis], int):
            dims[axis] = fixed(w.result, axis)
        else:
            room = w.size("add", dims[axis], 2 * margin - gap * (kernel - 1) - 1)
            dims[axis] = w.size("add", w.size("floordiv", room, stride), 1)
    return dims


def _largest(w: Writer, x: IrTensor, windows: list[Windows]) -> list[IrTensor]:
    """The maxima and their flat positions. A short window repeats its last position."""
    leading, x = rank(x) - len(windows), cast(w, x, working(w, x.dtype))
    batch, positions = w.dims(x)[:leading], torch.zeros(1, 1, dtype=torch.int64)
    for axis, each in enumerate(windows, leading):
        inside = [[at for at in window if 0 <= at < fixed(x, axis)] for window in each]
        width = max(map(len, inside))
        table = torch.tensor([row + row[-1:] * (width - len(row)) for row in inside])
        positions = positions[:, None, :, None] * x.shape[axis] + table[None, :, None, :]
        positions = positions.flatten(2).flatten(0, 1)
    table = w.constant(positions, I32)
    rows = take(w, reshape(w, x, [*batch, math.prod(x.shape[leading:])]), -1, table)
    winners = place_of(w, "max", rows)
    starts = ar.mul(
        w, reshape(w, arange(w, len(positions)), [len(positions), 1]), positions.shape[1]
    )
    found = take(w, reshape(w, table, [table.numel]), 0, ar.add(w, winners, starts))
    dims = [*batch, *map(len, windows)]
    return [reshape(w, gather(w, rows, -1, winners), dims), reshape(w, found, dims)]


def _max_pool(axes: int, w: Writer, x: IrTensor, *args: Any) -> list[IrTensor | None]:
    geometry = _geometry(axes, *args[:4])
    if (
        axes == 2
        and not any(w.wanted[1:])
        and (result := _max_in_textures(w, x, geometry, args[4]))
    ):
        return [result, None]
    return [*_largest(w, x, _sliding(w, geometry))]


def _max_in_textures(w: Writer, x: IrTensor, geometry: Any, ceil_mode: bool) -> IrTensor | None:
    def pooled(source: IrTensor) -> IrTensor:
        dims = _pooled_dims(w, x, geometry, ceil_mode)
        name = "aten.max_pool2d.default"
        return w.write(name, source, *geometry, ceil_mode, dims=dims, dtype=source.dtype)

    x = cast(w, x, working(w, x.dtype))
    try:
        result = pooled(x)
    except Refused:
        return None
    if not w.exact:
        return result
    # The kernel skips NaN and minus infinity. Pooling a mark for each shows where they should win.
    marks = where(
        w, compare(w, "le", x, math.inf), where(w, compare(w, "gt", x, -math.inf), 1, 0, F32), 2
    )
    marks = pooled(marks)
    result = where(w, compare(w, "lt", marks, 1), -math.inf, result)
    return where(w, compare(w, "gt", marks, 1), math.nan, result)


rule("max_pool2d")(lambda w, *args: _max_pool(2, w, *args)[0])
rule("max_pool2d_with_indices")(partial(_max_pool, 2))
rule("max_pool3d_with_indices")(partial(_max_pool, 3))
rule("adaptive_max_pool2d")(lambda w, x, _: _largest(w, x, _adaptive(w, x, 2)))
rule("adaptive_max_pool3d")(lambda w, x, _: _largest(w, x, _adaptive(w, x, 3)))


def _averaged(
    w: Writer, x: IrTensor, windows: list[Windows], margins: Sequence[int] | None
) -> IrTensor:
    """The padding within `margins` counts towards the divisor. With None, nothing is divided."""
    x = cast(w, x, F32)
    for axis, each in zip(range(-len(windows), 0), windows, strict=True):
        size, width = fixed(x, axis), max(map(len, each))
        # One more position holds a zero, which stands for all that lies outside.
        table = [
            [at if 0 <= at < size else size for at in (*row, *[-1] * width)][:width] for row in each
        ]
        padded = pad(w, x, [*[0, 0] * (-1 - axis), 0, 1])
        taps = [take(w, padded, axis, column) for column in zip(*table, strict=True)]
        x = taps[0]
        for tap in taps[1:]:
            x = ar.add(w, x, tap)
        if margins is not None:
            reach = range(-margins[axis], size + margins[axis])
            counts = w.constant([sum(at in reach for at in row) for row in each], F32)
            x = ar.div(w, x, along(w, counts, axis, rank(x)))
    return x


def _average_pool(axes: int, w: Writer, x: IrTensor, *args: Any) -> IrTensor:
    kernel, stride, padding, ceil_mode, counts_padding, divisor = args
    geometry = _geometry(axes, kernel, stride, padding, [1])
    if not x.dtype.is_floating_point:
        raise Refused("it averages only floats")
    if axes == 2 and (divisor or 1) > 0:
        x, dims = cast(w, x, working(w, x.dtype)), _pooled_dims(w, x, geometry, ceil_mode)
        call = x, *geometry[:3], *args[3:]
        if result := w.attempt("aten.avg_pool2d.default", *call, dims=dims, dtype=x.dtype):
            return result
    if divisor:
        return ar.div(w, _averaged(w, x, _sliding(w, geometry), None), divisor)
    return _averaged(w, x, _sliding(w, geometry), geometry[2] if counts_padding else [0] * axes)


rule("avg_pool2d")(partial(_average_pool, 2))
rule("avg_pool3d")(partial(_average_pool, 3))
rule("_adaptive_avg_pool2d")(lambda w, x, _: _averaged(w, x, _adaptive(w, x, 2), [0, 0]))
rule("_adaptive_avg_pool3d")(lambda w, x, _: _averaged(w, x, _adaptive(w, x, 3), [0, 0, 0]))


def _upsample(name: str, w: Writer, x: IrTensor, size: Any, *args: Any) -> IrTensor:
    """`args` are `align_corners`, if it is bilinear, and the scale factors."""
    *corners, factors = args
    if not x.dtype.is_floating_point:
        raise Refused("it resamples only floats")
    x = cast(w, x, working(w, x.dtype))
    dims = w.dims(x)
    for axis in (2, 3):
        whole = factors and factors[axis - 2] % 1 == 0
        dims[axis] = (
            w.size("mul", dims[axis], int(factors[axis - 2])) if whole else fixed(w.result, axis)
        )
    if result := w.attempt(f"aten.upsample_{name}2d.vec", x, size, *args, dims=dims, dtype=x.dtype):
        return result
    for axis in (2, 3):
        # Resampling the positions themselves says where PyTorch reads.
        steps = torch.arange(fixed(x, axis), dtype=torch.float64 if corners else F32)[None, None]
        scale: dict[str, Any] = (
            {"scale_factor": factors[axis - 2]} if factors else {"size": dims[axis]}
        )
        mode = {"mode": "linear", "align_corners": corners[0]} if corners else {}
        places = functional.interpolate(steps, **scale, **mode)[0, 0]
        low = take(w, x, axis, places.floor())
        if corners:
            rise = ar.sub(w, take(w, x, axis, places.ceil().clamp(max=x.shape[axis] - 1)), low)
            low = ar.add(w, low, ar.mul(w, rise, along(w, w.constant(places.frac(), F32), axis, 4)))
        x = low
    return x


rule("upsample_nearest2d:vec")(partial(_upsample, "nearest"))
rule("upsample_bilinear2d:vec")(partial(_upsample, "bilinear"))
