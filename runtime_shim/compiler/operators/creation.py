"""Tensors made from numbers. They take no memory: kernels compute their elements as they read."""

import math
from collections.abc import Sequence

from runtime_shim.compiler.kernels.elementwise import compute
from runtime_shim.compiler.operators.registry import aten, operator
from runtime_shim.compiler.planner import Planner
from runtime_shim.compiler.symbolic import sym_max
from runtime_shim.compiler.tensor import I32, I64, Tensor, constant, iota


@aten("full")
def full(planner: Planner, size: Sequence[int], fill_value: float, *_options: object) -> Tensor:
    return constant(fill_value, planner.dtype, size)


@aten("full_like", "fill.Scalar")
def full_like(planner: Planner, x: Tensor, fill_value: float, *_options: object) -> Tensor:
    return full(planner, x.shape, fill_value)


@aten("scalar_tensor")
def scalar_tensor(planner: Planner, value: float, *_options: object) -> Tensor:
    return full(planner, (), value)


@aten("zeros", "empty.memory_format", "empty_strided")
@operator("dim_order_ops._empty_dim_order.default")
def zeros(planner: Planner, size: Sequence[int], *_options: object) -> Tensor:
    return full(planner, size, 0)


@aten("ones")
def ones(planner: Planner, size: Sequence[int], *_options: object) -> Tensor:
    return full(planner, size, 1)


@aten("zeros_like")
def zeros_like(planner: Planner, x: Tensor, *_options: object) -> Tensor:
    return full(planner, x.shape, 0)


@aten("ones_like")
def ones_like(planner: Planner, x: Tensor, *_options: object) -> Tensor:
    return full(planner, x.shape, 1)


@aten("arange.start_step")
def arange(planner: Planner, start: float, end: float, step: float, *_options: object) -> Tensor:
    count = sym_max(math.ceil((end - start) / step), 0)
    if planner.dtype in (I32, I64):
        return iota(count, math.trunc(start), math.trunc(step), planner.dtype)
    return compute(planner, "fma", planner.dtype, iota(count), step, start)
