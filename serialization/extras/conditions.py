"""Conditions on the sizes of a method's inputs, such as `s0_1 % 4 == 0`.

A condition is Python's notation for arithmetic. `s0_1` is axis 1 of input 0. The text is parsed
and never executed, and can call only the functions listed here.
"""

import ast
import math
import operator
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from serialization.limits import MAX_CONDITION_LENGTH

GRAPH_PREFIX = "vkpte.condition:"
"""A file with no metadata holds its conditions as a delegate's strings, with this prefix."""

Size = tuple[int, int]
"""An input's position, and one of its axes."""

_Term = Callable[[Mapping[Size, int]], Any]
_SIZE = re.compile(r"\bs(\d+)_(\d+)\b")
_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: math.pow,  # In floats, so that no file can ask for a number of a million digits.
    ast.BitAnd: operator.and_,
    ast.BitOr: operator.or_,
    ast.USub: operator.neg,
    ast.Not: operator.not_,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "abs": abs,
    "float": float,
    "max": max,
    "min": min,
    "round": lambda number, digits=None: round(number if digits is None else float(number), digits),
    **{f"math.{name}": getattr(math, name) for name in ("ceil", "floor", "log2", "sqrt", "trunc")},
}


def size_name(position: int, axis: int) -> str:
    return f"s{position}_{axis}"


class Condition:
    def __init__(self, text: str, limit: int = MAX_CONDITION_LENGTH) -> None:
        """Raises ValueError if the text is no condition."""
        if len(text) > limit:
            raise ValueError(f"it has {len(text)} characters; the limit is {limit}")
        self.text = text
        self.sizes = list(dict.fromkeys(map(_size, _SIZE.finditer(text))))
        try:
            self._term = _compile(ast.parse(text, mode="eval").body)
        except (SyntaxError, RecursionError, MemoryError):
            raise ValueError(f"{text[:60]!r} is not an expression") from None

    def holds(self, sizes: Mapping[Size, int]) -> bool:
        try:
            return bool(self._term(sizes))
        except (ArithmeticError, ValueError, TypeError, LookupError, RecursionError):
            return False


def is_tie(text: str) -> bool:
    """Whether the condition only says that two sizes are equal."""
    return bool(re.fullmatch(r"s\d+_\d+ == s\d+_\d+", text))


def in_names(text: str, inputs: Sequence[str]) -> str:
    """The condition as the model's author would write it: `x.shape[1] % 4 == 0`."""

    def name(match: re.Match[str]) -> str:
        position, axis = _size(match)
        return f"{inputs[position]}.shape[{axis}]" if position < len(inputs) else match[0]

    return _SIZE.sub(name, text)


def _size(match: re.Match[str]) -> Size:
    return int(match[1]), int(match[2])


def _compile(node: ast.expr) -> _Term:
    match node:
        case ast.Constant(value=int() | float() as number):
            return lambda _: number
        case ast.Name(id=name) if found := _SIZE.fullmatch(name):
            return operator.itemgetter(_size(found))
        case ast.BoolOp(op=op, values=values):
            join, terms = all if isinstance(op, ast.And) else any, list(map(_compile, values))
            return lambda sizes: join(term(sizes) for term in terms)
        case ast.IfExp(test=test, body=body, orelse=orelse):
            choice, yes, no = map(_compile, (test, body, orelse))
            return lambda sizes: (yes if choice(sizes) else no)(sizes)
        case ast.UnaryOp(op=op, operand=operand) if type(op) in _OPERATORS:
            return _call(_OPERATORS[type(op)], [operand])
        case ast.BinOp(left=left, op=op, right=right) if type(op) in _OPERATORS:
            return _call(_OPERATORS[type(op)], [left, right])
        case ast.Compare(left=left, ops=[op], comparators=[right]) if type(op) in _OPERATORS:
            return _call(_OPERATORS[type(op)], [left, right])
        case ast.Call(func=function, args=args, keywords=[]) if ast.unparse(function) in _FUNCTIONS:
            return _call(_FUNCTIONS[ast.unparse(function)], args)
    raise ValueError(f"{ast.unparse(node)[:60]!r} is not arithmetic on sizes")


def _call(function: Callable[..., Any], operands: Sequence[ast.expr]) -> _Term:
    terms = list(map(_compile, operands))
    return lambda sizes: function(*(term(sizes) for term in terms))
