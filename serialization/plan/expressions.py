"""A plan's arithmetic on sizes: a list of expressions, each of which may use the ones before it."""

import math
import operator
import struct
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from serialization.plan.packing import Record

_FLOAT, _INT = struct.Struct("<f"), struct.Struct("<i")


class Ref(Record, frozen=True, tag=True):
    """A value by its index. The sizes come first, and then the result of each expression."""

    index: int


if TYPE_CHECKING:
    Number = Any  # Only the compiler and `Plan.at` meet a Ref. A player sees integers.
else:
    Number = int | Ref

Expression = tuple[str, int | float | Ref, int | float | Ref]
"""One of `FUNCTIONS`, and its two arguments."""

FUNCTIONS: dict[str, Callable[[Any, Any], Any]] = {
    # A comparison is a guard: the plan serves only the sizes for which it holds.
    "eq": operator.eq,
    "ne": operator.ne,
    "lt": operator.lt,
    "le": operator.le,
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "floordiv": operator.floordiv,
    "mod": operator.mod,
    "lshift": operator.lshift,
    "min": min,
    "max": max,
    # Those below ignore their second argument, but for `truediv`.
    "bit_length": lambda x, _: x.bit_length(),
    "isqrt": lambda x, _: math.isqrt(x),
    # A model may divide by a size, or scale one. Such floats have 64 bits.
    "truediv": operator.truediv,
    "trunc": lambda x, _: math.trunc(x),
    "ceil": lambda x, _: math.ceil(x),
    "float32": lambda x, _: _FLOAT.unpack(_FLOAT.pack(x))[0],
    "float32_bits": lambda x, _: _INT.unpack(_FLOAT.pack(x))[0],
}


def evaluate(expressions: Sequence[Expression], sizes: Sequence[int | float]) -> list[Any] | None:
    """The values that a `Ref` indexes, or None as soon as a guard fails."""
    values: list[Any] = list(sizes)
    for name, x, y in expressions:
        result = FUNCTIONS[name](
            values[x.index] if type(x) is Ref else x, values[y.index] if type(y) is Ref else y
        )
        if result is False:
            return None
        values.append(result)
    return values
