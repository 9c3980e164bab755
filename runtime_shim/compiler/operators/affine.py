"""Quantising and dequantising activations: x = (code - zero point) * scale."""

import math
from collections.abc import Sequence

import numpy as np

from runtime_shim.compiler.kernels.elementwise import Operand, cast, compute, reshape
from runtime_shim.compiler.kernels.reduce import reduce
from runtime_shim.compiler.operators.registry import operator
from runtime_shim.compiler.planner import Planner
from runtime_shim.compiler.tensor import BOOL, F16, F32, INTEGER_RANGES, Tensor, constant
from serialization.errors import UnsupportedError
from serialization.plan.packing import Encoding

_ANCHORS = {"ASYMMETRIC": "least", "SYMMETRIC": "zero"}
_EPSILON = float(np.finfo(np.float32).eps)


def quantised(
    planner: Planner,
    x: Tensor,
    scale: Operand,
    zero_point: Operand | None,
    dtype: Encoding = Encoding.I8,
    low: int | None = None,
    high: int | None = None,
) -> Tensor:
    default = INTEGER_RANGES[dtype if dtype == Encoding.U8 else Encoding.I8]
    inverse = compute(planner, "reciprocal", F32, scale) if isinstance(scale, Tensor) else 1 / scale
    codes = compute(planner, "quantise", F32, x, inverse, zero_point or 0)
    bounds = default[0] if low is None else low, default[1] if high is None else high
    return cast(planner, compute(planner, "clamp", F32, codes, *bounds), dtype)


def dequantised(
    planner: Planner, codes: Tensor, scale: Operand, zero_point: Operand | None
) -> Tensor:
    return compute(planner, "dequantise", F32, codes, scale, zero_point or 0)


def _one(planner: Planner, x: Operand) -> Operand:
    return reshape(planner, x, ()) if isinstance(x, Tensor) else x


def _names(name: str, *overloads: str) -> list[str]:
    return [f"quantized_decomposed.{name}.{overload}" for overload in overloads]


@operator(*_names("quantize_per_tensor", "default", "tensor"))
def quantize(
    planner: Planner, x: Tensor, scale: Operand, zero: Operand, low: int, high: int, _dtype: None
) -> Tensor:
    return quantised(
        planner, x, _one(planner, scale), _one(planner, zero), planner.dtype, low, high
    )


@operator(*_names("dequantize_per_tensor", "default", "tensor"))
def dequantize(
    planner: Planner, x: Tensor, scale: Operand, zero: Operand, *_range: object
) -> Tensor:
    return dequantised(planner, x, _one(planner, scale), _one(planner, zero))


def _along(x: Tensor, values: Tensor, axis: int) -> Tensor:
    return values.with_trailing(x.rank - 1 - x.axis(axis))


@operator(*_names("quantize_per_channel", "default"))
def quantize_per_channel(
    planner: Planner,
    x: Tensor,
    scales: Tensor,
    zeros: Tensor,
    axis: int,
    low: int,
    high: int,
    _dtype: None,
) -> Tensor:
    scales, zeros = _along(x, scales, axis), _along(x, zeros, axis)
    return quantised(planner, x, scales, zeros, planner.dtype, low, high)


@operator(*_names("dequantize_per_channel", "default"))
def dequantize_per_channel(
    planner: Planner, x: Tensor, scales: Tensor, zeros: Tensor | None, axis: int, *_range: object
) -> Tensor:
    return dequantised(planner, x, _along(x, scales, axis), zeros and _along(x, zeros, axis))


def _blocks(x: Tensor, block_size: Sequence[int]) -> Tensor:
    """Each axis as (blocks, elements of a block)."""
    for axis in reversed(range(x.rank)):
        x = x.unflatten(axis, x.shape[axis] // max(block_size[axis], 1), block_size[axis])
    return x


def _per_block(planner: Planner, blocks: Tensor, values: Tensor) -> Tensor:
    shape = [1 if axis % 2 else size for axis, size in enumerate(blocks.shape)]
    return reshape(planner, values, shape if values.count != 1 else ())


def token_blocks(x: Tensor) -> list[int]:
    return [*[1] * (x.rank - 1), x.shape[-1]]


@operator("torchao.quantize_affine.default")
def quantize_affine(
    planner: Planner,
    x: Tensor,
    block_size: Sequence[int],
    scale: Tensor,
    zero: Tensor | None,
    _dtype: None,
    low: int | None,
    high: int | None,
) -> Tensor:
    blocks = _blocks(x, block_size)
    scale, zero = _per_block(planner, blocks, scale), zero and _per_block(planner, blocks, zero)
    return reshape(
        planner, quantised(planner, blocks, scale, zero, planner.dtype, low, high), x.shape
    )


@operator("torchao.dequantize_affine.default")
def dequantize_affine(
    planner: Planner,
    x: Tensor,
    block_size: Sequence[int],
    scale: Tensor,
    zero: Tensor | None,
    *_range: object,
) -> Tensor:
    blocks = _blocks(x, block_size)
    scale, zero = _per_block(planner, blocks, scale), zero and _per_block(planner, blocks, zero)
    return reshape(planner, dequantised(planner, blocks, scale, zero), x.shape)


@operator(*_names("dequantize_per_channel_group", "default"))
def dequantize_per_group(
    planner: Planner,
    x: Tensor,
    scales: Tensor,
    zeros: Tensor | None,
    _low: int,
    _high: int,
    _dtype: None,
    group_size: int,
    _output_dtype: None,
) -> Tensor:
    return dequantize_affine(planner, x, [1, min(group_size, x.shape[-1])], scales, zeros)


@operator(*_names("quantize_per_token", "default"))
def quantize_per_token(
    planner: Planner, x: Tensor, scales: Tensor, zeros: Tensor, low: int, high: int, _dtype: None
) -> Tensor:
    return quantize_affine(planner, x, token_blocks(x), scales, zeros, None, low, high)


@operator(*_names("dequantize_per_token", "default"))
def dequantize_per_token(
    planner: Planner, x: Tensor, scales: Tensor, zeros: Tensor, *_range: object
) -> Tensor:
    return dequantize_affine(planner, x, token_blocks(x), scales, zeros)


def _parameters(
    planner: Planner, x: Tensor, axes: Sequence[int], low: int, high: int, eps: float, anchor: str
) -> list[Tensor]:
    """The scale and zero point that cover each block's values, and zero.

    `anchor` is what gets a fixed code: "zero" the middle one, "least" the lowest, or the "nearer"
    end of the range its own. The last two differ where `eps` widens the scale.
    """
    least = compute(planner, "minimum", F32, reduce(planner, x, axes, "min", F32), 0)
    most = compute(planner, "maximum", F32, reduce(planner, x, axes, "max", F32), 0)
    if anchor == "zero":
        most = compute(planner, "maximum", F32, most, compute(planner, "neg", F32, least))
        least = compute(planner, "neg", F32, most)
    width = compute(planner, "sub", F32, most, least)
    scale = compute(planner, "maximum", F32, compute(planner, "div", F32, width, high - low), eps)
    if anchor == "zero":
        return [scale, compute(planner, "fma", F32, scale, 0, math.trunc((high + low + 1) / 2))]
    below = compute(planner, "div", F32, least, scale)
    zero = compute(planner, "sub", F32, low, compute(planner, "round", F32, below))
    if anchor == "nearer":
        above = compute(planner, "div", F32, most, scale)
        other = compute(planner, "sub", F32, high, compute(planner, "round", F32, above))
        leaning = compute(planner, "add", F32, below, above)
        from_least = compute(planner, "gt", BOOL, leaning, -low - high)
        zero = compute(planner, "where", F32, from_least, zero, other)
    return [scale, compute(planner, "clamp", F32, zero, low, high)]


@operator(*_names("choose_qparams", "tensor"))
def choose_per_tensor(
    planner: Planner, x: Tensor, low: int, high: int, eps: float, _dtype: None
) -> list[Tensor]:
    found = _parameters(planner, x, range(x.rank), low, high, eps, "least")
    return [reshape(planner, t, [1] * len(planner.call.bounds)) for t in found]


@operator(*_names("choose_qparams_symmetric", "tensor"))
def choose_symmetric(
    planner: Planner, x: Tensor, low: int, high: int, eps: float, _dtype: None
) -> list[Tensor]:
    """For signed codes, whose zero point is 0 whatever their range."""
    scale, _ = _parameters(planner, x, range(x.rank), low, high, eps, "zero")
    shape = [1] * len(planner.call.bounds)
    return [reshape(planner, scale, shape), constant(0, F32, shape)]


@operator(*_names("choose_qparams_per_token_asymmetric", "default"))
def choose_per_token(planner: Planner, x: Tensor, _dtype: None) -> list[Tensor]:
    return _parameters(planner, x, [x.rank - 1], -128, 127, _EPSILON, "nearer")


@operator("torchao.choose_qparams_affine.default")
def choose_per_block(
    planner: Planner,
    x: Tensor,
    mapping_type: str,
    block_size: Sequence[int],
    _dtype: None,
    low: int | None,
    high: int | None,
    eps: float | None,
    *_options: object,
) -> list[Tensor]:
    """The file does not give the codes' dtype, so no range means int8, as it does to stock."""
    if mapping_type not in _ANCHORS:
        raise UnsupportedError(f"the mapping {mapping_type!r} is not supported")
    blocks = _blocks(x, block_size)
    low, high = -128 if low is None else low, 127 if high is None else high
    inner = range(1, blocks.rank, 2)
    eps = eps or float(np.finfo(np.float16 if planner.dtype == F16 else np.float32).tiny)
    found = _parameters(planner, blocks, inner, low, high, eps, _ANCHORS[mapping_type])
    shape = list(blocks.shape[::2])
    if not planner.call.bounds:  # One block, even where a dynamic size is 1 now.
        shape = []
    elif len(planner.call.bounds) < len(shape):
        # Without keepdim, axes that are one whole block go.
        shape = [n for n, size in zip(shape, block_size, strict=True) if n > 1 or size == 1]
    return [reshape(planner, t, shape) for t in found]
