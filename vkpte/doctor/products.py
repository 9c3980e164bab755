"""Cases for the matrix-product kernels: linear layers of each weight type, and convolutions."""

from collections.abc import Callable, Sequence

import ml_dtypes
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import DTypeLike

from serialization.vk.blocks import PLANES, ZERO_STEPS, BlockFormat
from vkpte.doctor.case import Case, Term

_FLOATS = {"float32": np.float32, "float16": np.float16, "bfloat16": ml_dtypes.bfloat16}
WEIGHT_TYPES = (*_FLOATS, "int8", "int4")
BLOCK_TYPES = {f"{bits}-bit blocks": bits for bits in PLANES}
_GROUP = 32


def linear(
    case: Case,
    rows: int,
    columns: int,
    depth: int,
    weights: str,
    dtype: DTypeLike = np.float32,
    group: int = _GROUP,
) -> None:
    _layer(case, case.input(case.floats(rows, depth, dtype=dtype)), columns, weights, group)


def sibling_linears(case: Case, rows: int, depth: int, bits: Sequence[int] = (0, 0, 0)) -> None:
    """Like a query, a key and a value, which share a dispatch."""
    x = case.input(case.floats(rows, depth))
    for columns, width in zip((80, 16, 48), bits, strict=True):
        _layer(case, x, columns, f"{width}-bit blocks" if width else "float32")


def _layer(case: Case, x: Term, columns: int, weights: str, group: int = _GROUP) -> None:
    (rows, depth), dtype = x.array.shape, x.array.dtype
    bias = case.constant(case.floats(columns, dtype=dtype))
    case.flops += 2 * rows * columns * depth
    if weights in _FLOATS:
        w = case.constant(case.floats(columns, depth, dtype=_FLOATS[weights], scale=depth**-0.5))
        y = case.call("aten.linear.default", x, w, bias, shape=(rows, columns), dtype=dtype)
        case.expect(y, lambda: x.exact @ w.exact.T + bias.exact)
        return
    arguments, exact = quantised_matrix(case, columns, depth, weights, group)
    name = "linear_blocks" if weights in BLOCK_TYPES else "linear_quantized"
    y = case.call(f"{name}.default", x, *arguments, bias, shape=(rows, columns), dtype=dtype)
    case.expect(y, lambda: x.exact @ exact().T + bias.exact)


def quantised_matrix(
    case: Case, columns: int, depth: int, weights: str, group: int
) -> tuple[tuple[object, ...], Callable[[], np.ndarray]]:
    """A random matrix as an operator's three arguments, and a way to get its values."""
    if weights in BLOCK_TYPES:
        return _blocks(case, columns, depth, BlockFormat(BLOCK_TYPES[weights], group))
    if weights == "int8":
        group, codes = depth, case.constant(case.integers(-127, 128, columns, depth, dtype=np.int8))
    else:
        codes = case.constant(case.integers(0, 256, columns, depth // 2, dtype=np.uint8))
    size = depth**-0.5 / (64 if weights == "int8" else 4)
    scales = case.constant(case.floats(depth // group, columns, dtype=np.float16, scale=size))

    def exact() -> np.ndarray:
        whole = codes.exact
        if weights == "int4":  # A byte holds two codes plus 8, the first in its low half.
            whole = np.stack([whole % 16, whole // 16], -1).reshape(columns, depth) - 8
        return np.asarray(whole * scales.exact.T.repeat(group, 1))

    return (codes, scales, group), exact


def _blocks(
    case: Case, columns: int, depth: int, form: BlockFormat
) -> tuple[tuple[object, ...], Callable[[], np.ndarray]]:
    levels, shape = 2**form.bits, (columns, depth // form.group)
    codes = case.integers(0, levels, columns, depth, dtype=np.uint8)
    unit = 2.0 ** -(form.bits + 4 + depth.bit_length() // 2)
    scales = case.integers(4, 32, *shape, dtype=np.float32) * unit
    zeros = case.integers(0, ZERO_STEPS, *shape, dtype=np.float32) * (levels / ZERO_STEPS)

    def exact() -> np.ndarray:
        centred = codes - zeros.repeat(form.group, 1).astype(np.float64)
        return np.asarray(centred * scales.repeat(form.group, 1))

    return (case.constant(form.pack(codes, scales, zeros)), form.bits, form.group), exact


def table(case: Case, rows: int, width: int, weights: str, group: int = _GROUP) -> None:
    """Some rows of a quantised embedding."""
    arguments, exact = quantised_matrix(case, rows, width, weights, group)
    indices = case.input(case.integers(0, rows, 3, 7))
    name = "embedding_blocks" if weights in BLOCK_TYPES else "embedding_quantized"
    y = case.call(f"{name}.default", *arguments, indices, shape=(3, 7, width))
    case.expect(y, lambda: exact()[indices.array])


def routed_blocks(case: Case, rows: int, columns: int, depth: int, experts: int) -> None:
    x, routes = case.input(case.floats(rows, 1, depth)), case.input(case.integers(0, experts, rows))
    (w, *form), exact = _blocks(case, experts * columns, depth, BlockFormat(5, _GROUP))
    arguments = x, w, routes, experts, *form
    y = case.call("routed_linear_blocks.default", *arguments, shape=(rows, 1, columns))
    case.expect(y, lambda: x.exact @ exact().reshape(experts, columns, depth)[routes.array].mT)


def routed_linear(case: Case, rows: int, columns: int, depth: int, experts: int) -> None:
    """Each row takes one expert's matrix."""
    x, routes = case.input(case.floats(rows, 1, depth)), case.input(case.integers(0, experts, rows))
    w = case.constant(
        case.floats(experts * columns, depth, dtype=ml_dtypes.bfloat16, scale=depth**-0.5)
    )
    y = case.call("routed_linear.default", x, w, routes, experts, None, 0, shape=(rows, 1, columns))
    case.expect(y, lambda: x.exact @ w.exact.reshape(experts, columns, depth)[routes.array].mT)


def batched_product(case: Case, batch: int, rows: int, columns: int, depth: int) -> None:
    """Of two activations, with a residual and a function fused into it."""
    a, b = (
        case.input(case.floats(batch, rows, depth)),
        case.input(case.floats(batch, depth, columns)),
    )
    shape = batch, rows, columns
    residual = case.input(case.floats(*shape))
    y = case.call("aten.bmm.default", a, b, shape=shape)
    y = case.call("aten.add.Tensor", y, residual, 1, shape=shape)
    y = case.call("aten.leaky_relu.default", y, 0.25, shape=shape)

    def answer() -> np.ndarray:
        total = a.exact @ b.exact + residual.exact
        return np.where(total > 0, total, total / 4)

    case.expect(y, answer)


def convolution(
    case: Case, channels: int, side: int, stride: int = 1, depthwise: bool = False
) -> None:
    """3x3 and padded, with as many channels out as in."""
    read, out = 1 if depthwise else channels, (side - 1) // stride + 1
    x = case.input(case.floats(1, channels, side, side))
    w = case.constant(case.floats(channels, read, 3, 3, scale=(9 * read) ** -0.5))
    bias = case.constant(case.floats(channels))
    geometry = [stride] * 2, [1, 1], [1, 1], False, [0, 0], channels // read
    y = case.call("aten.convolution.default", x, w, bias, *geometry, shape=(1, channels, out, out))
    case.flops += 18 * read * channels * out**2

    def answer() -> np.ndarray:
        padded = np.pad(x.exact[0], [(0, 0), (1, 1), (1, 1)])
        windows = sliding_window_view(padded, (3, 3), (1, 2))[:, ::stride, ::stride]
        formula = "oyxij,ocij->oyx" if depthwise else "cyxij,ocij->oyx"
        return np.asarray(np.einsum(formula, windows, w.exact) + bias.exact[:, None, None])[None]

    case.expect(y, answer)
