"""Elementwise work, on operands that may be numbers or sizes."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from vulkan_backend.ir.graph import IrTensor, Size
from vulkan_backend.stock.writing.shapes import as_tensor, cast, rank, reshape, with_rank
from vulkan_backend.stock.writing.writer import Dim, Refused, Writer, bound

F32, I32, BOOL = torch.float32, torch.int32, torch.bool

# The largest float32 that fits int32.
_MAX_WHOLE = 2.0**31 - 128


def working(w: Writer, dtype: torch.dtype) -> torch.dtype:
    """The dtype in which to compute a result of `dtype`."""
    if not dtype.is_floating_point:
        return I32
    return F32 if w.exact else dtype


def broadcast(w: Writer, tensors: Sequence[IrTensor], skip: int = 0) -> list[Dim]:
    """The common shape, of all but the last `skip` axes."""
    dims: list[Dim] = [1] * (max(map(rank, tensors)) - skip)
    for tensor in tensors:
        for back, size in enumerate(w.dims(tensor)[::-1][skip:], 1):
            if size != 1 and bound(dims[-back]) not in (1, bound(size)):
                raise Refused("the bounds of its operands' sizes differ")
            if dims[-back] == 1 or (size != 1 and isinstance(size, int)):
                dims[-back] = size
    return dims


def _dtype_of(*operands: Any) -> torch.dtype:
    return next(operand.dtype for operand in operands if isinstance(operand, IrTensor))


def binary(w: Writer, name: str, left: Any, right: Any, *extra: Any, gives: Any = None) -> IrTensor:
    """A binary operator, computed in the dtype of the first operand that is a tensor."""
    dtype = _dtype_of(left, right)
    tensors = [as_tensor(w, operand, dtype) for operand in (left, right)]
    dims = broadcast(w, tensors)
    # The runtime fails on two operands without axes. A constant's new shape costs nothing.
    tensors = [with_rank(w, x, len(dims) or 1) if x.constant or not dims else x for x in tensors]
    result = w.write(f"aten.{name}", *tensors, *extra, dims=dims or [1], dtype=gives or dtype)
    return reshape(w, result, dims)


def add(w: Writer, left: Any, right: Any, alpha: Any = 1) -> IrTensor:
    return binary(w, "add.Tensor", left, right, alpha)


def sub(w: Writer, left: Any, right: Any) -> IrTensor:
    return binary(w, "sub.Tensor", left, right, 1)


def mul(w: Writer, left: Any, right: Any) -> IrTensor:
    return binary(w, "mul.Tensor", left, right)


def div(w: Writer, left: Any, right: Any) -> IrTensor:
    return binary(w, "div.Tensor", left, right)


def both(w: Writer, left: IrTensor, right: IrTensor) -> IrTensor:
    return binary(w, "logical_and.default", left, right)


def either(w: Writer, left: IrTensor, right: IrTensor) -> IrTensor:
    return binary(w, "logical_or.default", left, right)


def unary(w: Writer, name: str, x: IrTensor, *extra: Any) -> IrTensor:
    flat = x if rank(x) <= 4 else reshape(w, x, [w.product(w.dims(x))])
    result = w.write(f"aten.{name}.default", flat, *extra, dims=w.dims(flat), dtype=x.dtype)
    return reshape(w, result, w.dims(x))


def negate(w: Writer, mask: IrTensor) -> IrTensor:
    return unary(w, "bitwise_not", mask)


def log(w: Writer, x: IrTensor, base: float = math.e) -> IrTensor:
    return mul(w, unary(w, "log10", x), math.log(10, base))


def compare(w: Writer, name: str, left: IrTensor, right: Any) -> IrTensor:
    if not isinstance(right, IrTensor | Size):
        return w.write(f"aten.{name}.Scalar", left, right, dims=w.dims(left), dtype=BOOL)
    if name == "ne":
        return negate(w, compare(w, "eq", left, right))
    if name == "eq":
        # The runtime's `eq` is true within 1e-5, and has no integer kernel.
        return both(w, compare(w, "le", left, right), compare(w, "ge", left, right))
    return binary(w, f"{name}.Tensor", left, right, gives=BOOL)


def is_nan(w: Writer, x: IrTensor) -> IrTensor:
    return negate(w, compare(w, "le", x, math.inf))


def where(w: Writer, mask: IrTensor, chosen: Any, other: Any, dtype: Any = None) -> IrTensor:
    dtype = dtype or _dtype_of(chosen, other)
    chosen, other = (as_tensor(w, value, dtype) for value in (chosen, other))
    if dtype == BOOL:
        return either(w, both(w, mask, chosen), both(w, negate(w, mask), other))
    if not dtype.is_floating_point:
        ones = cast(w, mask, I32)
        return add(w, mul(w, ones, chosen), mul(w, sub(w, 1, ones), other))
    dims = broadcast(w, [mask, chosen, other])
    # When sizes change, it aligns operands of different ranks wrongly.
    tensors = [
        with_rank(w, x, len(dims)) if w.resized or x.constant else x for x in (mask, chosen, other)
    ]
    return w.write("aten.where.self", *tensors, dims=dims, dtype=dtype)


def keeping_nan(w: Writer, x: IrTensor, result: IrTensor) -> IrTensor:
    """Put the NaNs of `x` back into `result`, after an operator that turned them into numbers."""
    return where(w, compare(w, "le", x, math.inf), result, x) if w.exact else result


def divide_whole(
    w: Writer, left: IrTensor, right: IrTensor, floor: bool
) -> tuple[IrTensor, IrTensor]:
    """The quotient and remainder of integers, rounded down or else towards zero.

    The runtime divides through floats, which are rounded past 2**24. A second division, of what
    the first one left, brings the remainder within one divisor of the right one.
    """
    divisor, rest, parts = cast(w, right, F32), left, []
    for _ in range(2):
        ratio = unary(w, "round", div(w, cast(w, rest, F32), divisor))
        parts.append(cast(w, unary(w, "clamp", ratio, -_MAX_WHOLE, _MAX_WHOLE), I32))
        rest = sub(w, rest, mul(w, parts[-1], right))
    wanted = sign(w, right if floor else left)
    wrong_side = cast(w, compare(w, "lt", mul(w, sign(w, rest), wanted), 0), I32)
    step = wrong_side if floor else mul(w, wrong_side, mul(w, wanted, sign(w, right)))
    return sub(w, add(w, *parts), step), add(w, rest, mul(w, step, right))


def sign(w: Writer, x: IrTensor) -> IrTensor:
    return sub(w, *(cast(w, compare(w, side, x, 0), x.dtype) for side in ("gt", "lt")))
