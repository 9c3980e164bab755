"""Elementwise operators. The formulas are the cases of formulas.glsl."""

import math
from collections.abc import Sequence

from runtime_shim.compiler.kernels.elementwise import (
    COMPARISONS,
    Operand,
    cast,
    compute,
    is_float,
    scalar_of,
)
from runtime_shim.compiler.operators.registry import aten, operator
from runtime_shim.compiler.planner import Planner
from runtime_shim.compiler.tensor import BOOL, F16, F32, I64, Tensor, constant
from serialization.plan.packing import INT_MAX, INT_MIN

# Operators whose arguments are their formula's operands, in order, under the same name.
_DIRECT = """
    abs acos acosh asin asinh atan atan2 atanh bitwise_not ceil cos cosh erf erfc exp expm1 floor
    hardshrink hardsigmoid hardswish isinf isnan leaky_relu log log10 log1p log2 logical_and
    logical_not logical_or logical_xor maximum minimum neg reciprocal round rsqrt sigmoid sign silu
    sin sinh softplus sqrt tan tanh trunc where.self copysign.Tensor copysign.Scalar
    bitwise_and.Tensor bitwise_and.Scalar bitwise_or.Tensor bitwise_or.Scalar
    bitwise_xor.Tensor bitwise_xor.Scalar
    div.Tensor div.Scalar fmod.Tensor fmod.Scalar mul.Tensor mul.Scalar
    remainder.Tensor remainder.Scalar pow.Tensor_Tensor pow.Scalar
"""
_POWERS = {1: "copy", 0.5: "sqrt", -0.5: "rsqrt", -1: "reciprocal"}
_ROUNDING = {None: "div", "floor": "floor_divide", "trunc": "trunc_divide"}


def _promoted(planner: Planner, *operands: Operand) -> Sequence[Operand]:
    """In PyTorch a narrow integer tensor gives its dtype to numbers and to tensors of rank 0, which
    wrap if they do not fit."""
    tensors = [t for t in operands if isinstance(t, Tensor) and t.dtype != BOOL]
    deciding = {t.dtype for t in tensors if t.rank} or {t.dtype for t in tensors}
    floats = planner.dtype.is_float or any(map(is_float, operands))
    if floats or len(deciding) != 1 or (dtype := deciding.pop()) == I64:
        return operands
    given = (x if isinstance(x, Tensor) else constant(x, dtype) for x in operands)
    return [x if x.dtype == BOOL else cast(planner, x, dtype) for x in given]


def _register_direct(name: str) -> None:
    @aten(name)
    def direct(planner: Planner, *operands: Operand) -> Tensor:
        formula = name.partition(".")[0]
        return compute(planner, formula, planner.dtype, *_promoted(planner, *operands))


def _register_comparison(op: str) -> None:
    @aten(f"{op}.Tensor", f"{op}.Scalar")
    def compare(planner: Planner, x: Operand, other: Operand) -> Tensor:
        if isinstance(x, Tensor) and x.dtype == F16 and not isinstance(other, Tensor):
            other = constant(other, F16)  # PyTorch rounds the number, so that half(0.1) == 0.1.
        return compute(planner, op, planner.dtype, *_promoted(planner, x, other))


for _name in _DIRECT.split():
    _register_direct(_name)
for _name in COMPARISONS:
    _register_comparison(_name)


@aten("add.Tensor", "add.Scalar")
def add(planner: Planner, x: Operand, other: Operand, alpha: float) -> Tensor:
    if alpha == 1:
        return compute(planner, "add", planner.dtype, x, other)
    return compute(planner, "fma", planner.dtype, other, alpha, x)


@aten("sub.Tensor", "sub.Scalar")
def subtract(planner: Planner, x: Operand, other: Operand, alpha: float) -> Tensor:
    if alpha == 1:
        return compute(planner, "sub", planner.dtype, x, other)
    return compute(planner, "fma", planner.dtype, other, -alpha, x)


@aten("div.Tensor_mode", "div.Scalar_mode")
def divide(planner: Planner, x: Operand, other: Operand, rounding_mode: str | None) -> Tensor:
    return compute(planner, _ROUNDING[rounding_mode], planner.dtype, *_promoted(planner, x, other))


@aten("pow.Tensor_Scalar")
def power(planner: Planner, x: Tensor, exponent: float) -> Tensor:
    if exponent == 2:
        return compute(planner, "mul", planner.dtype, x, x)
    if exponent in _POWERS and planner.dtype.is_float:
        return compute(planner, _POWERS[exponent], planner.dtype, x)
    return compute(planner, "pow", planner.dtype, x, exponent)


@aten("clamp", "clamp.Tensor", "hardtanh")
def clamp(planner: Planner, x: Tensor, low: Operand | None, high: Operand | None) -> Tensor:
    low, high = (
        bound if bound is None else _promoted(planner, x, bound)[1] for bound in (low, high)
    )
    low, high = -math.inf if low is None else low, math.inf if high is None else high
    if not planner.dtype.is_float:  # A bound that no 32-bit integer reaches changes nothing.
        low = INT_MIN if (scalar_of(low) or 0) < INT_MIN else low
        high = INT_MAX if (scalar_of(high) or 0) > INT_MAX else high
    return compute(planner, "clamp", planner.dtype, x, low, high)


@aten("relu")
def relu(planner: Planner, x: Tensor) -> Tensor:
    return compute(planner, "maximum", planner.dtype, x, 0)


@aten("relu6")
def relu6(planner: Planner, x: Tensor) -> Tensor:
    return clamp(planner, x, 0, 6)


@aten("gelu")
def gelu(planner: Planner, x: Tensor, approximate: str) -> Tensor:
    return compute(planner, {"none": "gelu", "tanh": "gelu_tanh"}[approximate], planner.dtype, x)


@aten("elu")
def elu(planner: Planner, x: Tensor, alpha: float, scale: float, input_scale: float) -> Tensor:
    y = compute(planner, "elu", planner.dtype if scale == 1 else F32, x, alpha, input_scale)
    return y if scale == 1 else compute(planner, "mul", planner.dtype, y, scale)


@aten("masked_fill.Scalar")
def masked_fill(planner: Planner, x: Tensor, mask: Tensor, value: Operand) -> Tensor:
    return compute(planner, "where", planner.dtype, mask, value, x)


@operator("check.default")
def check(planner: Planner, condition: Tensor, _message: str) -> Tensor:
    """The result is int64, as every launch that writes int64 is given the status word."""
    return compute(planner, "check", I64, condition)


@operator("round_bfloat16.default")
def round_bfloat16(planner: Planner, x: Tensor) -> Tensor:
    return compute(planner, "round_bfloat16", F32, x)
