"""The arithmetic that a file can do on sizes, under the names that its calls use.

The host runs all of it. A delegate runs the comparisons and what gives an integer, and export
delegates only the latter.
"""

import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple


class SizeFunction(NamedTuple):
    arity: int
    compute: Callable[..., Any]


INTEGER = {
    "add": SizeFunction(2, operator.add),
    "sub": SizeFunction(2, operator.sub),
    "mul": SizeFunction(2, operator.mul),
    "floordiv": SizeFunction(2, operator.floordiv),
    "mod": SizeFunction(2, operator.mod),
    "neg": SizeFunction(1, operator.neg),
    "sym_max": SizeFunction(2, max),
    "sym_min": SizeFunction(2, min),
}

COMPARISONS = {
    name: SizeFunction(2, getattr(operator, name)) for name in ("eq", "ne", "lt", "le", "gt", "ge")
}

HOST_ONLY = {
    "truediv": SizeFunction(2, operator.truediv),
    "ceil": SizeFunction(1, math.ceil),
    "floor": SizeFunction(1, math.floor),
    "round": SizeFunction(1, round),
    "trunc": SizeFunction(1, math.trunc),
    "sym_float": SizeFunction(1, float),
    "sym_int": SizeFunction(1, int),
    "sym_not": SizeFunction(1, operator.not_),
    "sym_ite": SizeFunction(3, lambda condition, yes, no: yes if condition else no),
}
