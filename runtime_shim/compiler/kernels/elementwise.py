"""The broadcast map, and the copies, casts and padding that are made of it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from runtime_shim.compiler import symbolic
from runtime_shim.compiler.kernels.splitting import in_fours, shared_cuts, split, walk
from runtime_shim.compiler.launch import Chain, Launch, Link, in_registers, tensors_of
from runtime_shim.compiler.planner import Planner, TensorBackup
from runtime_shim.compiler.tensor import (
    BOOL,
    F16,
    F32,
    I32,
    I64,
    SplatOrIota,
    State,
    Tensor,
    broadcast_shape,
    constant,
    converted,
)
from serialization.plan.packing import INT_MAX, INT_MIN, Encoding

Operand = Tensor | float
COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
_BY_OPERANDS = {*COMPARISONS, "matches", "copy"}
_AS_FLOATS = {"isnan", "isinf", "logical_and", "logical_or", "logical_xor", "logical_not"}
_WIDER = {
    F16: (F32,),
    BOOL: (I32, I64),
    Encoding.I8: (I32, I64),
    Encoding.U8: (I32, I64),
    I32: (I64,),
}


@dataclass(kw_only=True, eq=False)
class Map(Launch):
    """A chain of elementwise functions over operands that all have the result's shape."""

    chain: Chain

    @classmethod
    def of(cls, result: Tensor, chain: Chain, **fields: Any) -> "Map":
        inputs = {f"input{number}": tensor for number, tensor in enumerate(tensors_of(chain))}
        return cls(operands={"result": result, **inputs}, chain=chain, **fields)

    def split(self, planner: Planner) -> None:
        result, *inputs = self.operands.values()
        chain = in_registers(self.chain, {tensor: at for at, tensor in enumerate(inputs)})
        can_fail = any(link.can_fail for link in chain)
        for piece in split(planner, self.operands, shared_cuts(list(self.operands), result.rank)):
            axes, count = walk(list(piece.values()), result.rank), piece["result"].count
            planner.launch(
                "map" if len(chain) == 1 else "chain",
                count,
                in_fours(axes),
                piece,
                chain=chain,
                can_fail=can_fail,
                work=count * 16 * len(chain),
                count=count,
                RANK=len(axes),
            )


def compute(planner: Planner, op: str, dtype: Encoding, *operands: Operand) -> Tensor:
    """A new tensor. It is laid out like an operand, so channels-last stays channels-last."""
    tensors = [operand for operand in operands if isinstance(operand, Tensor)]
    shape = broadcast_shape(*[tensor.shape for tensor in tensors] or [()])
    whole = next((t for t in tensors if t.shape == shape and not _is_broadcast(t)), None)
    result = planner.empty(shape, dtype, whole.order if whole else None)
    return compute_into(planner, op, result, *operands)


def compute_into(planner: Planner, op: str, result: Tensor, *operands: Operand) -> Tensor:
    """`op` is a case of formulas.glsl. It works on integers if the result, or for a comparison both
    operands, are integers."""
    integer = op not in _AS_FLOATS and not result.dtype.is_float
    if op in _BY_OPERANDS:
        integer = not any(map(is_float, operands))
    if op in COMPARISONS and integer and any(_past_int32(o) for o in operands):
        # Any 32-bit integer compares with such a number as it does with infinity.
        integer = False
        operands = tuple(math.inf * beyond if (beyond := _past_int32(o)) else o for o in operands)
    sources = tuple([_as_source(operand, integer, result) for operand in operands])
    if not result.count:
        return result
    if isinstance(result.storage, State):
        old = copy_of(planner, result)
        backup = TensorBackup(result.storage, result.addresses(), constant(0, I32), old)
        planner.worklist.backups.append(backup)
    # The store rounds a float to the result's type.
    encoding = F32 if result.dtype.is_float else result.storage.encoding
    link = Link(op, sources, integer, encoding, planner.call.calls[0])
    planner.record(Map.of(result, (link,), **planner.origin))
    return result


def _is_broadcast(tensor: Tensor) -> bool:
    axes = zip(tensor.shape, tensor.strides, strict=True)
    return any(size > 1 and not stride for size, stride in axes)


def is_float(operand: Operand) -> bool:
    return operand.dtype.is_float if isinstance(operand, Tensor) else symbolic.is_float(operand)


def scalar_of(operand: Operand) -> float | None:
    """The one value of a number or of a filled tensor."""
    if not isinstance(operand, Tensor):
        return operand
    return operand.storage.value if isinstance(operand.storage, SplatOrIota) else None


def _past_int32(operand: Operand) -> int:
    value = scalar_of(operand) or 0
    return (value > INT_MAX) - (value < INT_MIN)


def _as_source(operand: Operand, integer: bool, result: Tensor) -> Operand:
    value = scalar_of(operand)
    if value is None:
        assert isinstance(operand, Tensor)
        return operand.expand(result.shape)
    return converted(value, (I64 if result.dtype == I64 else I32) if integer else F32)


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
