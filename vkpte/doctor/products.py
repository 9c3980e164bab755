"""Exercises for the matrix-product kernels: linear layers of each weight type, and convolutions."""

import ml_dtypes
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import DTypeLike

from vkpte.doctor.exercise import Exercise, Term

_FLOATS = {"float32": np.float32, "float16": np.float16, "bfloat16": ml_dtypes.bfloat16}
WEIGHT_TYPES = (*_FLOATS, "int8", "int4")
_GROUP = 32


def linear(
    e: Exercise, rows: int, columns: int, depth: int, weights: str, dtype: DTypeLike = np.float32
) -> None:
    _layer(e, e.input(e.floats(rows, depth, dtype=dtype)), columns, weights)


def sibling_linears(e: Exercise, rows: int, depth: int) -> None:
    """Like a query, a key and a value, which share a dispatch."""
    x = e.input(e.floats(rows, depth))
    for columns in (80, 16, 48):
        _layer(e, x, columns, "float32")


def _layer(e: Exercise, x: Term, columns: int, weights: str) -> None:
    (rows, depth), dtype = x.array.shape, x.array.dtype
    bias = e.constant(e.floats(columns, dtype=dtype))
    e.flops += 2 * rows * columns * depth
    if weights in _FLOATS:
        w = e.constant(e.floats(columns, depth, dtype=_FLOATS[weights], scale=depth**-0.5))
        y = e.call("aten.linear.default", x, w, bias, shape=(rows, columns), dtype=dtype)
        e.expect(y, lambda: x.exact @ w.exact.T + bias.exact)
        return
    if weights == "int8":
        group, codes = depth, e.constant(e.integers(-127, 128, columns, depth, dtype=np.int8))
    else:
        group, codes = _GROUP, e.constant(e.integers(0, 256, columns, depth // 2, dtype=np.uint8))
    size = depth**-0.5 / (64 if weights == "int8" else 4)
    scales = e.constant(e.floats(depth // group, columns, dtype=np.float16, scale=size))

    def answer() -> np.ndarray:
        whole = codes.exact
        if weights == "int4":  # A byte holds two codes plus 8, the first in its low half.
            whole = np.stack([whole % 16, whole // 16], -1).reshape(columns, depth) - 8
        return x.exact @ (whole * scales.exact.T.repeat(group, 1)).T + bias.exact

    arguments = x, codes, scales, group, bias
    y = e.call("linear_quantized.default", *arguments, shape=(rows, columns), dtype=dtype)
    e.expect(y, answer)


def routed_linear(e: Exercise, rows: int, columns: int, depth: int, experts: int) -> None:
    """Each row takes one expert's matrix."""
    x, routes = e.input(e.floats(rows, 1, depth)), e.input(e.integers(0, experts, rows))
    w = e.constant(e.floats(experts * columns, depth, dtype=ml_dtypes.bfloat16, scale=depth**-0.5))
    y = e.call("routed_linear.default", x, w, routes, experts, None, 0, shape=(rows, 1, columns))
    e.expect(y, lambda: x.exact @ w.exact.reshape(experts, columns, depth)[routes.array].mT)


def batched_product(e: Exercise, batch: int, rows: int, columns: int, depth: int) -> None:
    """Of two activations, with a residual and a function fused into it."""
    a, b = e.input(e.floats(batch, rows, depth)), e.input(e.floats(batch, depth, columns))
    shape = batch, rows, columns
    residual = e.input(e.floats(*shape))
    y = e.call("aten.bmm.default", a, b, shape=shape)
    y = e.call("aten.add.Tensor", y, residual, 1, shape=shape)
    y = e.call("aten.leaky_relu.default", y, 0.25, shape=shape)

    def answer() -> np.ndarray:
        total = a.exact @ b.exact + residual.exact
        return np.where(total > 0, total, total / 4)

    e.expect(y, answer)


def convolution(
    e: Exercise, channels: int, side: int, stride: int = 1, depthwise: bool = False
) -> None:
    """3x3 and padded, with as many channels out as in."""
    read, out = 1 if depthwise else channels, (side - 1) // stride + 1
    x = e.input(e.floats(1, channels, side, side))
    w = e.constant(e.floats(channels, read, 3, 3, scale=(9 * read) ** -0.5))
    bias = e.constant(e.floats(channels))
    geometry = [stride] * 2, [1, 1], [1, 1], False, [0, 0], channels // read
    y = e.call("aten.convolution.default", x, w, bias, *geometry, shape=(1, channels, out, out))
    e.flops += 18 * read * channels * out**2

    def answer() -> np.ndarray:
        padded = np.pad(x.exact[0], [(0, 0), (1, 1), (1, 1)])
        windows = sliding_window_view(padded, (3, 3), (1, 2))[:, ::stride, ::stride]
        formula = "oyxij,ocij->oyx" if depthwise else "cyxij,ocij->oyx"
        return np.asarray(np.einsum(formula, windows, w.exact) + bias.exact[:, None, None])[None]

    e.expect(y, answer)
