"""Arithmetic, comparisons and selection."""

import math
from functools import partial
from typing import Any

import torch

from vulkan_backend.ir.graph import IrTensor, Size
from vulkan_backend.stock.rules import rule
from vulkan_backend.stock.writing import arithmetic as ar
from vulkan_backend.stock.writing.arithmetic import BOOL, F32, I32, compare, unary, where, working
from vulkan_backend.stock.writing.shapes import as_tensor, cast, rank
from vulkan_backend.stock.writing.writer import Refused, Writer

_NATIVE = "cos exp hardshrink hardswish leaky_relu log10 rsqrt sigmoid sin sqrt tan"
_WRONG_POWERS = "its powers are wrong for integers, and for a base that is not positive"


def operand(w: Writer, x: Any) -> IrTensor:
    """`x` in the dtype that the result is computed in. Half never narrows a wider input."""
    wide = isinstance(x, IrTensor) and x.dtype == F32 and w.result.dtype.is_floating_point
    return as_tensor(w, x, F32 if wide and not x.constant else working(w, w.result.dtype))


def _pair(w: Writer, left: Any, right: Any) -> tuple[IrTensor, IrTensor]:
    dtype = working(w, w.result.dtype)
    return as_tensor(w, left, dtype), as_tensor(w, right, dtype)


def _native(name: str, w: Writer, x: IrTensor, *extra: Any) -> IrTensor:
    return unary(w, name, operand(w, x), *extra)


for _name in _NATIVE.split():
    rule(_name)(partial(_native, _name))
rule("log")(lambda w, x: ar.log(w, operand(w, x)))
rule("log2")(lambda w, x: ar.log(w, operand(w, x), 2))
rule("reciprocal")(lambda w, x: ar.div(w, 1, operand(w, x)))
rule("mul:Tensor,Scalar")(lambda w, x, y: ar.mul(w, *_pair(w, x, y)))
rule("div:Tensor,Scalar")(lambda w, x, y: ar.div(w, *_pair(w, x, y)))


@rule("neg")
def _negative(w: Writer, x: IrTensor) -> IrTensor:
    x = operand(w, x)
    return ar.sub(w, 0, x) if x.dtype == I32 else unary(w, "neg", x)


@rule("abs")
def _absolute(w: Writer, x: IrTensor) -> IrTensor:
    x = operand(w, x)
    return ar.mul(w, x, ar.sign(w, x)) if x.dtype == I32 else unary(w, "abs", x)


rule("sign")(lambda w, x: ar.sign(w, operand(w, x)))


def _rounded(kind: str, w: Writer, x: IrTensor) -> IrTensor:
    if not x.dtype.is_floating_point:
        return x
    if kind == "trunc":
        return where(w, compare(w, "lt", x, 0), _rounded("ceil", w, x), _rounded("floor", w, x))
    nearest = unary(w, "round", x)
    if kind == "round":
        return nearest
    side, step = ("gt", -1) if kind == "floor" else ("lt", 1)
    return ar.add(w, nearest, compare(w, side, nearest, x), step)


for _name in ("round", "floor", "ceil", "trunc"):
    rule(_name)(partial(_rounded, _name))


def _sum(name: str, w: Writer, left: Any, right: Any, alpha: Any) -> IrTensor:
    left, right = _pair(w, left, right)
    if isinstance(alpha, Size):
        right, alpha = ar.mul(w, right, alpha), 1
    return ar.binary(w, f"{name}.Tensor", left, right, alpha)


rule("add:Tensor,Scalar")(partial(_sum, "add"))
rule("sub:Tensor,Scalar")(partial(_sum, "sub"))


@rule("div:Tensor_mode,Scalar_mode")
def _divide(w: Writer, left: Any, right: Any, mode: str | None) -> IrTensor:
    left, right = _pair(w, left, right)
    if left.dtype == I32:
        return ar.divide_whole(w, left, right, mode == "floor")[0]
    if mode == "floor" and w.exact:
        raise Refused("it rounds a quotient differently")
    quotient = ar.div(w, left, right)
    return quotient if mode is None else _rounded(mode, w, quotient)


def _remainder(floor: bool, w: Writer, left: Any, right: Any) -> IrTensor:
    if w.result.dtype.is_floating_point:
        raise Refused("it has no exact remainder of floats")
    return ar.divide_whole(w, *_pair(w, left, right), floor)[1]


rule("remainder:Tensor,Scalar")(partial(_remainder, True))
rule("fmod:Tensor,Scalar")(partial(_remainder, False))


@rule("pow:Tensor_Scalar")
def _power(w: Writer, x: IrTensor, exponent: Any) -> IrTensor:
    x = operand(w, x)
    if isinstance(exponent, Size):
        raise Refused("its exponent cannot be a dynamic size")
    if exponent in (1, 2, 3):
        return x if exponent == 1 else ar.mul(w, _power(w, x, exponent - 1), x)
    if exponent in (0.5, -0.5):
        return unary(w, "sqrt" if exponent > 0 else "rsqrt", x)
    if exponent in (-1, -2, -3):
        return ar.div(w, 1, _power(w, x, -exponent))
    result = w.attempt("aten.pow.Tensor_Scalar", x, exponent, dims=w.dims(x), dtype=x.dtype)
    if result is None or x.dtype == I32:
        raise Refused(_WRONG_POWERS)
    return result


@rule("pow:Scalar")
def _power_of_number(w: Writer, base: Any, x: IrTensor) -> IrTensor:
    if isinstance(base, Size) or base <= 0 or base == 1 or not w.result.dtype.is_floating_point:
        raise Refused(_WRONG_POWERS)
    return ar.binary(w, "pow.Tensor_Tensor", base, operand(w, x))


def bounded(side: str, w: Writer, x: Any, limit: Any) -> IrTensor:
    """`minimum` if `side` is "lt", and `maximum` if it is "gt"."""
    x, limit = _pair(w, x, limit)
    if side == "lt" and (x.dtype == I32 or not w.exact):
        return ar.binary(w, "minimum.default", x, limit)
    wins = compare(w, side, x, limit)
    if x.dtype != I32 and w.exact:
        wins = ar.either(w, wins, ar.is_nan(w, x))
    return where(w, wins, x, limit)


rule("minimum")(partial(bounded, "lt"))
rule("maximum")(partial(bounded, "gt"))


def _comparison(name: str, w: Writer, left: IrTensor, right: Any) -> IrTensor:
    tensors = [x for x in (left, right) if isinstance(x, IrTensor)]
    floats = [x for x in tensors if x.dtype.is_floating_point]
    # As in PyTorch, a tensor without axes does not widen one that has them.
    dtypes = {x.dtype for x in [x for x in floats if rank(x)] or floats}
    dtype = F32 if F32 in dtypes or (isinstance(right, float) and not floats) else I32
    dtype = torch.float16 if dtypes == {torch.float16} else dtype
    if isinstance(right, IrTensor | Size):
        right = as_tensor(w, right, dtype)
    elif dtype != I32:
        right = torch.tensor(right, dtype=torch.float64).to(dtype).item()
    elif abs(right) >= 2**31:
        dtype, right = F32, math.copysign(math.inf, right)
    return compare(w, name, cast(w, left, dtype), right)


for _name in ("eq", "ne", "lt", "le", "gt", "ge"):
    rule(f"{_name}:Tensor,Scalar")(partial(_comparison, _name))
rule("isnan")(lambda w, x: ar.is_nan(w, cast(w, x, F32)))
rule("isinf")(lambda w, x: compare(w, "eq", unary(w, "abs", cast(w, x, F32)), math.inf))
rule("logical_not")(lambda w, x: ar.negate(w, cast(w, x, BOOL)))


def _logical(kind: str, w: Writer, *operands: Any) -> IrTensor:
    if w.result.dtype != BOOL:
        raise Refused("its bitwise operators take only bool")
    left, right = (as_tensor(w, x, BOOL) for x in operands)
    if kind == "xor":
        return where(w, left, ar.negate(w, right), right)
    return ar.binary(w, f"logical_{kind}.default", left, right)


for _name in ("and", "or", "xor"):
    rule(f"logical_{_name} bitwise_{_name}:Tensor,Scalar")(partial(_logical, _name))


@rule("bitwise_not")
def _invert(w: Writer, x: IrTensor) -> IrTensor:
    return ar.sub(w, -1, x) if x.dtype == I32 else ar.negate(w, x)


@rule("where:self")
def _where(w: Writer, mask: IrTensor, chosen: Any, other: Any) -> IrTensor:
    return where(w, cast(w, mask, BOOL), chosen, other, w.result.dtype)


rule("masked_fill:Scalar")(lambda w, x, mask, value: _where(w, mask, value, x))
