"""Sizes that stay symbolic while the compiler runs, so that one plan serves a range of them.

An `Expr` stands wherever the compiler takes an `int`. It carries its value for the sizes at hand,
so the compiler's branches run as usual, and each comparison leaves a guard in the plan.

Whatever needs a plain number, such as `range()` or `int()`, pins the value with a guard. The plan
is then still right, but serves fewer sizes. So use `sym_min`, `sym_max` and `chunks` from here,
and pin only what has few values, such as a number of dispatches.
"""

import math
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from typing import Any

from serialization.plan.expressions import FUNCTIONS, Expression, Ref


class Symbols:
    """The expressions of one compilation. Equal ones are one object."""

    def __init__(self, sizes: Sequence[int | float], variables: Collection[int] = ()) -> None:
        """`variables` are the positions of the sizes that may vary."""
        self.expressions: list[Expression] = []
        """Those that the plan needs: the guards, and whatever has been given to `number`."""
        self.call: int | None = None
        self.calls: dict[int, int | None] = {}
        """The `call` that was being compiled when each guard was made, by the guard's position."""
        self.results: dict[Hashable, Any] = {}
        self.sizes: list[Any] = list(sizes)
        self.fixed: list[int | float | None] = list(sizes)
        by_value: dict[int | float, Expr] = {}
        for position in sorted(variables):
            size = Expr(self, sizes[position])
            size.ref, self.fixed[position] = Ref(position), None
            # Sizes that are equal now, as a text's and its mask's, are taken to be one.
            self.sizes[position] = by_value.setdefault(size.value, size)
            if self.sizes[position] is not size:
                self.guard("eq", size, self.sizes[position])

    def guard(self, name: str, x: Any, y: Any) -> None:
        self.expressions.append((name, self.number(x), self.number(y)))
        self.calls[len(self.expressions) - 1] = self.call

    def number(self, value: Any) -> Any:
        """As a plan holds it: a `Ref` for an `Expr`, and any other number as it is."""
        if type(value) is not Expr:
            return value
        pending = [value]  # A long sum would be too deep for recursion.
        while pending:
            if (top := pending[-1]).ref:
                pending.pop()
            elif missing := [each for each in top.arguments if type(each) is Expr and not each.ref]:
                pending += missing
            else:
                x, y = (each.ref if type(each) is Expr else each for each in top.arguments)
                top.ref = Ref(len(self.sizes) + len(self.expressions))
                self.expressions.append((top.function, x, y))
        return value.ref


def _key(x: Any) -> Hashable:
    """Tells apart 1, 1.0 and an `Expr` whose value is 1. None if `x` is no number."""
    kind = type(x)
    return x.token if kind is Expr else x.hex() if kind is float else x if kind in _INTS else None


_INTS = int, bool


def _apply(function: str, x: Any, y: Any = 0) -> Any:
    """The function's result, which is an `Expr` if either argument is one."""
    if type(x) is Expr:
        symbols = x.symbols
    elif type(y) is Expr:
        symbols = y.symbols
    else:
        return FUNCTIONS[function](x, y)
    key = function, _key(x), _key(y)
    if (result := symbols.results.get(key)) is None:
        if None in key:
            return NotImplemented
        x, y = (int(each) if type(each) is bool else each for each in (x, y))
        value = FUNCTIONS[function](value_of(x), value_of(y))
        if type(value) is bool:
            result = value
            symbols.guard(*((function, x, y) if value else (_OPPOSITES[function], y, x)))
        else:
            result = Expr(symbols, value, function, (x, y))
        symbols.results[key] = result
    return result


_OPPOSITES = {"eq": "ne", "lt": "le", "le": "lt"}  # With the arguments swapped.


def _operators(function: str, identity: int | None = None) -> tuple[Callable[..., Any], ...]:
    """A method and its reflected form. `identity` as the second argument changes nothing."""

    def forward(self: "Expr", other: Any) -> Any:
        return self if type(other) is int and other == identity else _apply(function, self, other)

    return forward, lambda self, other: _apply(function, other, self)


class Expr:
    """A number that depends on a plan's sizes. It cannot be hashed: a lookup that missed would
    leave no guard."""

    __slots__ = ("arguments", "function", "ref", "symbols", "token", "value")

    def __init__(
        self, symbols: Symbols, value: Any, function: str = "", arguments: tuple[Any, ...] = ()
    ) -> None:
        self.symbols, self.value = symbols, value
        self.function, self.arguments = function, arguments
        self.token = object()
        self.ref: Any = None

    __add__ = __radd__ = _operators("add", 0)[0]
    __sub__, __rsub__ = _operators("sub", 0)
    __floordiv__, __rfloordiv__ = _operators("floordiv", 1)
    __mod__, __rmod__ = _operators("mod")
    __truediv__, __rtruediv__ = _operators("truediv")
    __lshift__, __rlshift__ = _operators("lshift")
    __lt__, __gt__ = _operators("lt")
    __le__, __ge__ = _operators("le")

    def __mul__(self, other: Any) -> Any:
        if type(other) is int and 0 <= other <= 1 and type(self.value) is int:
            return self if other else 0
        return _apply("mul", self, other)

    __rmul__ = __mul__

    def __eq__(self, other: object) -> Any:
        return self is other or _apply("eq", self, other)

    def __bool__(self) -> bool:
        return not _apply("eq", self, 0)

    def __neg__(self) -> Any:
        return self * -1

    def __abs__(self) -> Any:
        return self if self >= 0 else -self

    def __rshift__(self, bits: int) -> Any:
        return self // (1 << bits)

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> tuple[Any, Any]:
        return other // self, other % self

    def __trunc__(self) -> Any:
        return _apply("trunc", self) if is_float(self) else self

    def __ceil__(self) -> Any:
        return _apply("ceil", self) if is_float(self) else self

    def __floor__(self) -> Any:
        return -math.ceil(-self) if is_float(self) else self

    def bit_length(self) -> Any:
        return _apply("bit_length", self)

    def __index__(self) -> int:
        return pinned(self).__index__()

    def __int__(self) -> int:
        return int(pinned(math.trunc(self)))

    def __float__(self) -> float:
        return float(pinned(self))

    def __pow__(self, exponent: Any) -> Any:
        return pinned(self) ** pinned(exponent)

    def __format__(self, specification: str) -> str:
        """For the text of an error, which ends the compilation and so needs no guard."""
        return format(self.value, specification)

    def __repr__(self) -> str:
        return repr(self.value)


def value_of(x: Any) -> Any:
    """Its value for the sizes at hand. This leaves no guard, so nothing may depend on it."""
    return x.value if type(x) is Expr else x


def pinned(x: Any) -> Any:
    """A plain number. The plan then serves only the sizes that give this one."""
    if type(x) is not Expr:
        return x
    _apply("eq", x, x.value)
    return x.value


def is_float(x: Any) -> bool:
    return isinstance(value_of(x), float)


def sym_min(x: Any, y: Any) -> Any:
    return x if x is y else _apply("min", x, y)


def sym_max(x: Any, y: Any) -> Any:
    return x if x is y else _apply("max", x, y)


def isqrt(x: Any) -> Any:
    return _apply("isqrt", x)


def float32(x: Any) -> Any:
    """The nearest float32, which must be finite if `x` is."""
    return _apply("float32", x)


def float32_bits(x: Any) -> Any:
    return _apply("float32_bits", x)


def chunks(length: int, size: int) -> Iterator[tuple[int, int]]:
    """The start and the length of each chunk of at most `size`. Only their number is pinned."""
    for number in range(-(-length // size)):
        yield number * size, sym_min(size, length - number * size)
