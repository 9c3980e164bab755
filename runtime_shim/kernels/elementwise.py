"""The broadcast map, and the copies, casts and padding that are made of it."""

import math
from collections.abc import Sequence

from runtime_shim.kernels.splitting import shared_cuts, split, walk
from runtime_shim.planning.planner import Planner
from runtime_shim.tensor import (
    BOOL,
    F16,
    F32,
    I32,
    I64,
    INT_MAX,
    INT_MIN,
    Encoding,
    Formula,
    Tensor,
    broadcast_shape,
    constant,
)
from runtime_shim.weights.state import State

Operand = Tensor | float
COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
_BY_OPERANDS = {*COMPARISONS, "matches", "copy"}
_AS_FLOATS = {"isnan", "isinf", "logical_and", "logical_or", "logical_xor", "logical_not"}
_FAILING = {"index", "floor_divide", "trunc_divide", "fmod", "remainder"}
_NAMES = ("result", "first", "second", "third")
_WIDER = {
    F16: (F32,),
    BOOL: (I32, I64),
    Encoding.I8: (I32, I64),
    Encoding.U8: (I32, I64),
    I32: (I64,),
}


def compute(planner: Planner, op: str, dtype: Encoding, *operands: Operand) -> Tensor:
    """A new tensor. It is laid out like an operand, so channels-last stays channels-last."""
    tensors = [operand for operand in operands if isinstance(operand, Tensor)]
    shape = broadcast_shape((), *(tensor.shape for tensor in tensors))
    whole = [t for t in tensors if t.shape == shape and math.prod(_real_shape(t)) == t.count]
    result = planner.empty(shape, dtype, whole[0].order if whole else None)
    return compute_into(planner, op, result, *operands)


def compute_into(planner: Planner, op: str, result: Tensor, *operands: Operand) -> Tensor:
    """`op` is a case of map.comp. It works on integers if the result, or for a comparison both
    operands, are integers."""
    integer = op not in _AS_FLOATS and not result.dtype.is_float
    if op in _BY_OPERANDS:
        integer = not any(map(is_float, operands))
    if op in COMPARISONS and integer and any(_past_int32(o) for o in operands):
        # Any 32-bit integer compares with such a number as it does with infinity.
        integer = False
        operands = tuple(math.inf * beyond if (beyond := _past_int32(o)) else o for o in operands)
    inputs = [
        _as_tensor(operand, integer, result.dtype).expand(result.shape) for operand in operands
    ]
    if isinstance(result.storage, State) and result.count:
        old = copy_of(planner, result)
        planner.note_backup(result.storage, result.addresses(), constant(0, I32), old)
    named = dict(zip(_NAMES, (result, *inputs), strict=False))
    for piece in split(planner, named, shared_cuts(list(named), result.rank)):
        axes, count = walk(list(piece.values()), result.rank), piece["result"].count
        planner.dispatch(
            "map",
            count,
            axes,
            piece,
            can_fail=result.storage.encoding == I64 or (integer and op in _FAILING),
            count=count,
            RANK=len(axes),
            OP=op,
            INTEGER=integer,
        )
    return result


def _real_shape(tensor: Tensor) -> list[int]:
    return [size for size, stride in zip(tensor.shape, tensor.strides, strict=True) if stride]


def is_float(operand: Operand) -> bool:
    return operand.dtype.is_float if isinstance(operand, Tensor) else isinstance(operand, float)


def scalar_of(operand: Operand) -> float | None:
    """The one value of a number or of a filled tensor."""
    if not isinstance(operand, Tensor):
        return operand
    return operand.storage.value if isinstance(operand.storage, Formula) else None


def _past_int32(operand: Operand) -> int:
    value = scalar_of(operand) or 0
    return (value > INT_MAX) - (value < INT_MIN)


def _as_tensor(operand: Operand, integer: bool, result: Encoding) -> Tensor:
    value = scalar_of(operand)
    if value is None:
        assert isinstance(operand, Tensor)
        return operand
    return constant(value, (I64 if result == I64 else I32) if integer else F32)


def copy_into(planner: Planner, target: Tensor, source: Operand) -> Tensor:
    if (value := scalar_of(source)) is not None:
        source = constant(value, target.dtype)
    return compute_into(planner, "copy", target, source)


def copy_of(
    planner: Planner, x: Tensor, dtype: Encoding | None = None, order: Sequence[int] | None = None
) -> Tensor:
    """A copy in its own memory, row-major unless `order` says otherwise."""
    return copy_into(planner, planner.empty(x.shape, dtype or x.dtype, order), x)


def cast(planner: Planner, x: Tensor, dtype: Encoding) -> Tensor:
    if x.dtype == dtype:
        return x
    if (value := scalar_of(x)) is not None:
        return constant(value, dtype, x.shape)
    if dtype in _WIDER.get(x.dtype, ()):
        return x.with_dtype(dtype)  # Kernels widen as they read.
    return compute(planner, "copy", dtype, x)


def reshape(planner: Planner, x: Tensor, shape: Sequence[int]) -> Tensor:
    view = x.try_reshape(shape) or copy_of(planner, x).try_reshape(shape)
    assert view is not None
    return view


def pad_into(
    planner: Planner, target: Tensor, x: Tensor, before: Sequence[int], value: float
) -> Tensor:
    """Copy `x` to offsets `before` in `target`, and fill the rest."""
    inner = target
    for axis, (start, size) in enumerate(zip(before, x.shape, strict=True)):
        after = inner.shape[axis] - start - size
        if start == after > 0:
            stride = inner.strides[axis]
            sides = inner.with_axis(axis, [2, start], [(start + size) * stride, stride])
            copy_into(planner, sides, value)
        elif start or after:
            copy_into(planner, inner.narrow(axis, 0, start), value)
            copy_into(planner, inner.narrow(axis, start + size, after), value)
        inner = inner.narrow(axis, start, size)
    copy_into(planner, inner, x)
    return target
