"""Arithmetic on sizes. It becomes the plan's expressions, and dispatches nothing."""

import operator as python
from collections.abc import Callable

from runtime_shim.compiler.operators.registry import operator
from runtime_shim.compiler.planner import Planner
from runtime_shim.compiler.symbolic import Expr, sym_max, sym_min
from runtime_shim.compiler.tensor import Tensor
from serialization.errors import UnsupportedError
from serialization.size_arithmetic import COMPARISONS, INTEGER


@operator("sym_size.int")
def size(planner: Planner, x: Tensor, dim: int) -> int:
    return x.shape[x.axis(dim)]


@operator("et_vk.select_as_symint.default")
def element(planner: Planner, x: Tensor, dim: int, index: int) -> int:
    """An input's element as a size."""
    if x.storage not in planner.worklist.host_values:
        raise UnsupportedError("only an element of an input can be used as a size")
    picked = x.select(dim, index % x.shape[dim])
    return planner.worklist.host_values[x.storage][picked.offset]


@operator("_assert_scalar.default", "aten._assert_scalar.default")
def check(planner: Planner, condition: bool, message: str) -> None:
    if not condition:
        raise ValueError(f"the model's check failed: {message!r}")


@operator("sym_constrain_range_for_size.default", "aten.sym_constrain_range_for_size.default")
def check_range(planner: Planner, size: int, low: int | None, high: int | None) -> None:
    if size < (low or 0) or (high is not None and size > high):
        raise ValueError(f"a size of {size} is outside its range, {low} to {high}")


def _register(name: str, function: Callable[..., int]) -> None:
    @operator(name)
    def arithmetic(planner: Planner, *operands: int) -> int:
        result = function(*(x if isinstance(x, Expr) else python.index(x) for x in operands))
        if result.bit_length() > 63:
            raise OverflowError("a size is past 64 bits")
        return result


for _name, _function in (INTEGER | COMPARISONS).items():
    _register(_name, {"sym_min": sym_min, "sym_max": sym_max}.get(_name, _function.compute))
