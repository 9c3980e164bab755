"""Arithmetic on sizes. It happens while planning, so it costs nothing when a plan is replayed."""

import operator as python
from collections.abc import Callable

from runtime_shim.operators.registry import operator
from runtime_shim.planner import Planner
from runtime_shim.tensor import Tensor

_ARITHMETIC: dict[str, Callable[..., int]] = {
    "add": python.add,
    "sub": python.sub,
    "mul": python.mul,
    "floordiv": python.floordiv,
    "mod": python.mod,
    "neg": python.neg,
    "sym_max": max,
    "sym_min": min,
}


@operator("sym_size.int")
def size(planner: Planner, x: Tensor, dim: int) -> int:
    return x.shape[x.axis(dim)]


def _register(name: str, function: Callable[..., int]) -> None:
    @operator(name)
    def arithmetic(planner: Planner, *operands: int) -> int:
        result = function(*map(python.index, operands))
        if result.bit_length() > 63:
            raise OverflowError("a size is past 64 bits")
        return result


for _name, _function in _ARITHMETIC.items():
    _register(_name, _function)
