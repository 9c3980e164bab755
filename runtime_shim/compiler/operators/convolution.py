"""Convolutions of any dimension, as matrix products over a padded channels-last input."""

import dataclasses
import itertools
import math
from collections.abc import Sequence

from runtime_shim.compiler.kernels.elementwise import compute, copy_into, copy_of, pad_into, reshape
from runtime_shim.compiler.kernels.gemm import gemm, input_dtype
from runtime_shim.compiler.kernels.gemm_launches import Form
from runtime_shim.compiler.kernels.matrix import (
    Matrix,
    in_memory_as_floats,
    prepacked,
    repacked,
    stored_weight,
)
from runtime_shim.compiler.operators.quantised import packed_scales
from runtime_shim.compiler.operators.registry import aten, operator
from runtime_shim.compiler.planner import Planner
from runtime_shim.compiler.symbolic import sym_max, sym_min
from runtime_shim.compiler.tensor import F32, Tensor
from serialization.errors import UnsupportedError
from serialization.plan.packing import PANEL, Encoding, Panels
from serialization.rounding import round_up

Sizes = Sequence[int]

_ONE_GROUP = 1 << 30
"""A quantisation group that is longer than any sum, so that layers of all sizes share pipelines."""


def per_axis(values: int | Sizes, count: int) -> list[int]:
    """PyTorch lets one number stand for every spatial axis."""
    sizes = [values] if isinstance(values, int) else list(values)
    return sizes * count if len(sizes) == 1 else sizes


@aten("convolution")
def convolution(
    planner: Planner,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    transposed: bool,
    output_padding: Sizes,
    groups: int,
    *,
    scales: Tensor | None = None,
) -> Tensor:
    """With `scales`, the weight is stored int8 codes that the kernels read as they are."""
    if not planner.dtype.is_float:
        raise UnsupportedError("convolution of integers is not supported")
    spatial = weight.rank - 2
    stride, padding, dilation = (per_axis(v, spatial) for v in (stride, padding, dilation))
    if x.shape[1] != (weight.shape[0] if transposed else weight.shape[1] * groups):
        raise ValueError(f"an input of shape {x.shape} does not suit a weight of {weight.shape}")
    pixels = x.move(1, -1)
    if transposed:
        extra = per_axis(output_padding, spatial)
        y = _transposed(planner, pixels, weight, bias, stride, padding, dilation, extra, groups)
        return y.move(-1, 1)

    geometry = zip(x.shape[2:], weight.shape[2:], stride, padding, dilation, strict=True)
    sizes = [(n + 2 * p - d * (k - 1) - 1) // s + 1 for n, k, s, p, d in geometry]
    result = planner.empty((x.shape[0], *sizes, weight.shape[0]), planner.dtype)
    kind = _depthwise if weight.shape[1] == 1 < groups else _grouped
    if result.count:
        kind(planner, result, pixels, weight, scales, bias, stride, padding, dilation, groups)
    return result.move(-1, 1)


@operator("convolution_quantized.default")
def convolution_quantised(
    planner: Planner,
    x: Tensor,
    codes: Tensor,
    scales: Tensor,
    bias: Tensor | None,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    transposed: bool,
    output_padding: Sizes,
    groups: int,
) -> Tensor:
    """`codes` is [outputs, inputs of a group, kernel...], and each output has a scale."""
    if codes.dtype != Encoding.I8 or codes.rank < 3 or stored_weight(codes) is None:
        raise UnsupportedError("a quantised convolution's weight must be an int8 constant")
    outputs, inputs, *kernel = codes.shape
    if scales.shape != (outputs,) or not scales.dtype.is_float or groups < 1 or outputs % groups:
        raise ValueError(f"{scales.shape} scales and {groups} groups do not suit {codes.shape}")
    geometry = stride, padding, dilation, transposed, output_padding, groups
    if not transposed and 1 in (groups, inputs):
        return convolution(planner, x, codes, bias, *geometry, scales=scales)
    # These are packed on the device in each run, which is where the codes are widened.
    weight = compute(planner, "mul", F32, codes, scales.with_trailing(codes.rank - 1))
    if transposed:
        swapped = weight.unflatten(0, groups, outputs // groups).move(2, 1)
        weight = reshape(planner, swapped, (groups * inputs, outputs // groups, *kernel))
    return convolution(planner, x, weight, bias, *geometry)


def _padded(planner: Planner, x: Tensor, before: Sizes, after: Sizes, channels: int) -> Tensor:
    """Dense [batch, pixels..., channels]. Channels past those of `x` stay unset."""
    sizes = [n + b + a for n, b, a in zip(x.shape[1:-1], before, after, strict=True)]
    shape = (x.shape[0], *sizes, channels)
    # Vector loads need the first element on a multiple of four.
    dtype = input_dtype(x, planner.limits)
    in_memory = in_memory_as_floats(x) and x.storage.encoding == dtype
    if shape == x.shape and x.is_contiguous and in_memory and x.offset % 4 == 0:
        return x
    target = planner.empty(shape, dtype).narrow(-1, 0, x.shape[-1])
    return pad_into(planner, target, x, (0, *before, 0), 0).with_dtype(x.dtype)


def _patches(x: Tensor, sizes: Sizes, kernel: Sizes, stride: Sizes, dilation: Sizes) -> Tensor:
    """[batch, output pixels..., kernel positions..., channels], as a view."""
    steps = x.strides[1:-1]
    moves = [a * b for factors in (stride, dilation) for a, b in zip(steps, factors, strict=True)]
    return x.view((x.shape[0], *sizes, *kernel, x.shape[-1]), (x.strides[0], *moves, 1))


def _matrix(
    planner: Planner, weight: Tensor, scales: Tensor | None, groups: int, merged: int
) -> Matrix:
    columns, channels, *kernel = weight.shape
    stored = stored_weight(weight)
    if stored is None or not (scales or stored.encoding.is_float):
        return repacked(planner, weight.move(1, -1).unflatten(0, groups, columns // groups), 1)
    source, taps = stored.packing.source, math.prod(kernel) // merged
    packing = Panels(source, stored.encoding, groups, columns // groups, channels, taps, merged)
    if scales is None:
        return Matrix(prepacked(stored, packing))
    return Matrix(prepacked(stored, packing), packed_scales(planner, scales), _ONE_GROUP)


def _by_group(x: Tensor, groups: int) -> Tensor:
    return x.unflatten(-1, groups, x.shape[-1] // groups).move(-2, 0)


def _grouped(
    planner: Planner,
    result: Tensor,
    pixels: Tensor,
    weight: Tensor,
    scales: Tensor | None,
    bias: Tensor | None,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    groups: int,
) -> None:
    kernel = weight.shape[2:]
    pixels = _padded(planner, pixels, padding, padding, pixels.shape[-1])
    a = _by_group(_patches(pixels, result.shape[1:-1], kernel, stride, dilation), groups)
    # A row of the kernel is one run of memory, which gives few-channel layers long steps too.
    merge = groups == 1 and dilation[-1] == 1
    if merge:
        a = a.view((*a.shape[:-2], kernel[-1] * a.shape[-1]), (*a.strides[:-2], 1))
    window = merge and (*kernel, *stride, *dilation) == (3, 3, 1, 1, 1, 1)
    gemm(
        planner,
        _by_group(result, groups),
        a,
        _matrix(planner, weight, scales, groups, kernel[-1] if merge else 1),
        bias and _by_group(bias, groups),
        Form(
            batch_rank=1,
            tap_rank=len(kernel) - merge,
            window=window and all(size >= 4 for size in result.shape[1:-1]),
        ),
    )


def _depthwise(
    planner: Planner,
    result: Tensor,
    pixels: Tensor,
    weight: Tensor,
    scales: Tensor | None,
    bias: Tensor | None,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    groups: int,
) -> None:
    columns, _, *kernel = weight.shape
    if columns > groups:  # Each output channel gets its own copy of its input channel.
        repeated = pixels.unsqueeze(-1).expand((*pixels.shape, columns // groups))
        pixels = reshape(planner, copy_of(planner, repeated, F32), (*pixels.shape[:-1], columns))
    pixels = _padded(planner, pixels, padding, padding, round_up(columns, PANEL))
    a = _patches(pixels, result.shape[1:-1], kernel, stride, dilation)
    matrix = _matrix(planner, weight, scales, 1, kernel[-1])
    matrix = dataclasses.replace(matrix, data=matrix.data.select(0, 0))
    gemm(planner, result, a, matrix, bias, Form(tap_rank=len(kernel) - 1, depthwise=True))


def _transposed(
    planner: Planner,
    pixels: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    extra: Sizes,
    groups: int,
) -> Tensor:
    """Outputs that are a whole stride apart use the same kernel positions, so each such phase is
    an ordinary convolution with part of the kernel, and no zeros are multiplied."""
    axes = list(zip(pixels.shape[1:-1], weight.shape[2:], stride, padding, dilation, strict=True))
    sizes = [
        (n - 1) * s - 2 * p + d * (k - 1) + 1 + e
        for (n, k, s, p, d), e in zip(axes, extra, strict=True)
    ]
    result = planner.empty((pixels.shape[0], *sizes, weight.shape[1] * groups), planner.dtype)
    if result.count == 0:
        return result
    before = [d * (k - 1) // s for _, k, s, _, d in axes]
    after = [
        sym_max((m - 1 + p) // s + 1 - n, 0) for (n, _, s, p, _), m in zip(axes, sizes, strict=True)
    ]
    pixels = _padded(planner, pixels, before, after, pixels.shape[-1])
    weight = weight.unflatten(0, groups, weight.shape[0] // groups).move(1, -1)
    for phase in itertools.product(
        *(range(sym_min(s, m)) for s, m in zip(stride, sizes, strict=True))
    ):
        target, source, part, steps = result, pixels, weight, []
        for axis, (first, (_, k, s, p, d)) in enumerate(zip(phase, axes, strict=True), 1):
            period = s // math.gcd(s, d)
            tap = next((t for t in range(min(k, period)) if (first + p - t * d) % s == 0), k)
            target = target.narrow(axis, first, -(-(sizes[axis - 1] - first) // s), s)
            part = part.narrow(axis + 1, tap, len(range(tap, k, period)), period)
            shift = (before[axis - 1] + (first + p - tap * d) // s) * source.strides[axis]
            source = source.view(source.shape, source.strides, shift)
            steps.append(-period * d // s)
        if part.count == 0:
            copy_into(planner, target, bias or 0)
            continue
        a = _patches(source, target.shape[1:-1], part.shape[2:-1], [1] * len(axes), steps)
        gemm(
            planner,
            _by_group(target, groups),
            _by_group(a, groups),
            repacked(planner, part, 1),
            bias and _by_group(bias, groups),
            form=Form(batch_rank=1, tap_rank=len(axes)),
        )
    return result
