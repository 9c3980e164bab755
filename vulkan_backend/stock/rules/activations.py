"""Activations. The runtime's own lose a NaN, and its GELU is always the tanh form."""

import math
from typing import Any

from vulkan_backend.ir.graph import IrTensor, Size
from vulkan_backend.stock.rules import rule
from vulkan_backend.stock.rules.pointwise import bounded, operand
from vulkan_backend.stock.writing.arithmetic import (
    I32,
    add,
    compare,
    keeping_nan,
    mul,
    unary,
    where,
)
from vulkan_backend.stock.writing.writer import Writer

# logit(normal_cdf(x)) / x in powers of x squared, highest first. GELU comes within 1e-7.
_LOGIT = (
    *(3.61123395e-09, -2.66892869e-07, 7.93821973e-06, -1.10480323e-04),
    *(-6.6259968e-05, 0.072668567, 1.59576843),
)


@rule("relu")
def _relu(w: Writer, x: IrTensor) -> IrTensor:
    x = operand(w, x)
    if w.exact or x.dtype == I32:
        return where(w, compare(w, "le", x, 0), 0, x)
    return unary(w, "relu", x)


@rule("clamp:default,Tensor hardtanh")
def _clamp(w: Writer, x: IrTensor, low: Any, high: Any) -> IrTensor:
    x = operand(w, x)
    limits = [limit for limit in (low, high) if limit is not None]
    plain = not any(isinstance(limit, IrTensor | Size) or math.isnan(limit) for limit in limits)
    if x.dtype != I32 and plain and limits == sorted(limits):
        return keeping_nan(w, x, unary(w, "clamp", x, low, high))
    for side, limit in (("gt", low), ("lt", high)):
        if x.dtype == I32 and type(limit) is int:
            limit = max(-(2**31), min(limit, 2**31 - 1))
        x = x if limit is None else bounded(side, w, x, limit)
    return x


@rule("tanh")
def _tanh(w: Writer, x: IrTensor) -> IrTensor:
    x = operand(w, x)
    return keeping_nan(w, x, unary(w, "tanh", x))


@rule("hardsigmoid")
def _hardsigmoid(w: Writer, x: IrTensor) -> IrTensor:
    x = operand(w, x)
    return _clamp(w, add(w, 0.5, x, 1 / 6), 0, 1) if w.exact else unary(w, "hardsigmoid", x)


@rule("silu")
def _silu(w: Writer, x: IrTensor) -> IrTensor:
    x = operand(w, x)
    return mul(w, x, unary(w, "sigmoid", x))


@rule("gelu")
def _gelu(w: Writer, x: IrTensor, approximate: str) -> IrTensor:
    x = operand(w, x)
    if approximate == "tanh" or not w.exact:
        return unary(w, "gelu", x, approximate)
    square = mul(w, x, x)
    series = add(w, _LOGIT[1], square, _LOGIT[0])
    for coefficient in _LOGIT[2:]:
        series = add(w, mul(w, series, square), coefficient)
    return mul(w, x, unary(w, "sigmoid", mul(w, series, x)))
