"""Softmax and the normalisation layers."""

import math
from collections.abc import Sequence

from runtime_shim.compiler.kernels.elementwise import compute, reshape
from runtime_shim.compiler.kernels.rows import inverse_deviation, moments, rows
from runtime_shim.compiler.operators.registry import aten, operator
from runtime_shim.compiler.planner import Planner
from runtime_shim.compiler.tensor import F32, Tensor, constant

Results = list[Tensor | None]
_NO_STATISTICS = constant(0, F32, [0])


def _register_softmax(kind: str) -> None:
    @aten(f"_{kind}")
    def softmax(planner: Planner, x: Tensor, dim: int, half_to_float: bool = False) -> Tensor:
        result = planner.empty(x.shape, planner.dtype, x.order)
        target, source = (t.move(dim, -1) if x.rank else t.unsqueeze(0) for t in (result, x))
        rows(planner, kind, target, source)
        return result


_register_softmax("softmax")
_register_softmax("log_softmax")


def _statistics(planner: Planner, lines: Tensor, eps: float, shape: Sequence[int]) -> Results:
    """The mean and inverse deviation of each line, if anything reads them."""
    if not any(planner.call.wanted[1:]):
        return [None, None]
    mean, variance = moments(planner, lines, [lines.rank - 1])
    return [reshape(planner, t, shape) for t in (mean, inverse_deviation(planner, variance, eps))]


@aten("native_layer_norm")
def layer_norm(
    planner: Planner,
    x: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
) -> Results:
    outer = x.shape[: x.rank - len(normalized_shape)]
    size = math.prod(x.shape[len(outer) :])
    lines = reshape(planner, x, (*outer, size))
    weight, bias = (t and reshape(planner, t, [size]) for t in (weight, bias))
    y = rows(
        planner, "layer_norm", planner.empty(lines.shape, planner.dtype), lines, eps, weight, bias
    )
    kept = (*outer, *[1] * len(normalized_shape))
    return [reshape(planner, y, x.shape), *_statistics(planner, lines, eps, kept)]


@operator("et_vk.rms_norm.default")
def rms_norm(planner: Planner, x: Tensor, weight: Tensor | None, eps: float) -> Tensor:
    return rows(planner, "rms_norm", planner.empty(x.shape, planner.dtype), x, eps, weight)


def _per_channel(x: Tensor, values: Tensor) -> Tensor:
    return values.with_trailing(x.rank - 2)


@aten("native_group_norm")
def group_norm(
    planner: Planner,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    _batch: int,
    _channels: int,
    _pixels: int,
    group: int,
    eps: float,
) -> Results:
    lines = reshape(planner, x, (x.shape[0], group, math.prod(x.shape[1:]) // group))
    y = reshape(
        planner, rows(planner, "layer_norm", planner.empty(lines.shape, F32), lines, eps), x.shape
    )
    if weight or bias:
        scale, shift = (t and _per_channel(x, t) for t in (weight, bias))
        y = compute(planner, "fma", planner.dtype, y, scale or 1.0, shift or 0.0)
    return [y, *_statistics(planner, lines, eps, lines.shape[:2])]


def _normalise_channels(
    planner: Planner,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mean: Tensor,
    factor: Tensor,
) -> Tensor:
    factor = compute(planner, "mul", F32, factor, weight) if weight else factor
    centred = compute(planner, "sub", F32, x, _per_channel(x, mean))
    shift = _per_channel(x, bias) if bias else 0.0
    return compute(planner, "fma", planner.dtype, centred, _per_channel(x, factor), shift)


@aten("_native_batch_norm_legit_no_training")
def batch_norm(
    planner: Planner,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor,
    running_var: Tensor,
    _momentum: float,
    eps: float,
) -> Results:
    factor = inverse_deviation(planner, running_var, eps)
    y = _normalise_channels(planner, x, weight, bias, running_mean, factor)
    return [y, _NO_STATISTICS, _NO_STATISTICS]


@aten("_native_batch_norm_legit.no_stats")
def batch_norm_from_batch(
    planner: Planner,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    _training: bool,
    _momentum: float,
    eps: float,
) -> Results:
    axes = [axis for axis in range(x.rank) if axis != 1]
    mean, variance = (reshape(planner, t, x.shape[1:2]) for t in moments(planner, x, axes))
    factor = inverse_deviation(planner, variance, eps)
    return [_normalise_channels(planner, x, weight, bias, mean, factor), mean, factor]
