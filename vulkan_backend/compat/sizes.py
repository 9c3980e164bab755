"""Symbolic sizes: their expressions and their bounds."""

import contextlib
import math
from contextlib import AbstractContextManager
from typing import Any
from unittest import mock

import torch
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.utils._sympy.functions import Max, Min, Mod, PythonMod
from torch.utils._sympy.value_ranges import SymPyValueRangeAnalysis, ValueRanges


def expression(size: Any) -> Any:
    """The sympy expression of a SymInt or a SymBool."""
    return size.node.expr


def are_same(first: Any, second: Any) -> bool:
    """Whether two SymInts have one expression. Unlike `==`, this adds no guard."""
    return bool(first.node.expr == second.node.expr)


def example_value(size: Any) -> int | None:
    """The value that a SymInt had in the example inputs, if that is known."""
    return size.node.hint


def bounds(size: Any) -> tuple[int, int | None]:
    """The least and the greatest value of an int or a SymInt; None if it has no greatest."""
    if isinstance(size, int):
        return size, size
    span = size.node.shape_env.bound_sympy(size.node.expr)
    return _finite(span.lower) or 0, _finite(span.upper)


def is_bounded(size: Any) -> bool:
    span = size.node.shape_env.bound_sympy(size.node.expr)
    return bool(span.lower.is_Integer and span.upper.is_Integer)


def bound_from_above(size: Any, upper: int) -> None:
    """Say that a size which depends on data is at most this."""
    size.node.shape_env.constrain_symbol_range(size.node.expr, 0, upper)


def at_largest(size: Any) -> int:
    """The value when every symbol in it is at its upper bound, or 0 if one has none."""
    if not hasattr(size, "node"):
        return int(size)
    expr, ranges = size.node.expr, size.node.shape_env.var_to_range
    uppers = {symbol: ranges[symbol].upper for symbol in expr.free_symbols}
    if not all(upper.is_Integer for upper in uppers.values()):
        return 0
    return _finite(expr.xreplace(uppers)) or 0


def follows_inputs(size: Any) -> bool:
    """Whether a size is never clamped, and meets its bound when the inputs meet theirs."""
    if is_static(size):
        return True
    return not size.node.expr.has(Min, Max) and at_largest(size) == bounds(size)[1]


def is_static(size: Any) -> bool:
    return isinstance(size, int) or bool(size.node.expr.is_number)


def depends_on_data(size: Any) -> bool:
    return not isinstance(size, int) and bool(free_unbacked_symbols(size))


def open_symbols(size: Any) -> set[Any]:
    """The numbers from data that leave this size with no upper bound."""
    if not depends_on_data(size) or bounds(size)[1] is not None:
        return set()
    ranges = size.node.shape_env.var_to_range
    return {each for each in free_unbacked_symbols(size) if not ranges[each].upper.is_Integer}


def divisibility_guard(size: Any) -> str | None:
    """A condition such as `n % 4 == 0` that tracing assumed, and the size's bounds do not say."""
    if is_static(size):
        return None
    shape_env, symbols = size.node.shape_env, size.node.expr.free_symbols
    for guard in shape_env.guards:
        condition = shape_env.replace(guard.expr)
        if condition.is_Relational and condition.rel_op in ("==", "!="):
            term = condition.lhs
            if (
                isinstance(term, Mod | PythonMod)
                and {term.args[0]} == symbols
                and term.args[1].is_number
            ):
                return f"size % {term.args[1]} {condition.rel_op} {condition.rhs}"
    return None


def symbolic_roots() -> AbstractContextManager[Any]:
    """Inside, `math.sqrt` of a size is traced. By itself it would fix the size."""
    plain = math.sqrt

    def root(number: Any) -> Any:
        is_symbolic = isinstance(number, torch.SymInt | torch.SymFloat)
        return torch.sym_sqrt(torch.sym_float(number)) if is_symbolic else plain(number)

    return mock.patch.object(math, "sqrt", root)


def _power_range(base: ValueRanges[Any], exponent: ValueRanges[Any]) -> ValueRanges[Any]:
    ends = [float(end) for each in (base, exponent) for end in (each.lower, each.upper)]
    with contextlib.suppress(ArithmeticError):
        if ends[0] >= 0 and all(map(math.isfinite, ends)):
            corners = [x**y for x in ends[:2] for y in ends[2:]]
            return ValueRanges(min(corners), max(corners))
    return ValueRanges.unknown()


# torch gives `n ** 0.5` no bounds, and ExecuTorch needs them whenever it plans a file's memory.
SymPyValueRangeAnalysis.pow = staticmethod(
    lambda base, exponent: _power_range(ValueRanges.wrap(base), ValueRanges.wrap(exponent))
)


def _finite(bound: Any) -> int | None:
    return int(bound) if bound.is_Integer else None
