"""Numbers that a model keeps in tensors, as EnCodec keeps its strides, are traced as numbers.

To torch, `item()` gives a number that depends on data. Here, if the tensor was computed from small
buffers and from sizes alone, it gives that constant, or the same arithmetic on the sizes.
"""

import operator
from collections.abc import Callable, Collection, Hashable
from dataclasses import dataclass, field
from functools import cache
from typing import Any, NamedTuple

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from vulkan_backend.compat import items, schemas
from vulkan_backend.fx import nodes
from vulkan_backend.ir.constant import identity

_MOST_ELEMENTS = 64
_EXACT = torch.int64, torch.int32, torch.float32, torch.float64, torch.bool
_COPIES = "to", "_to_copy", "clone", "detach", "detach_", "alias", "view", "scalar_tensor"
_ON_INTEGERS: dict[str, Callable[..., Any]] = {
    **{
        name: getattr(operator, name) for name in ("mul", "neg", "eq", "ne", "lt", "le", "gt", "ge")
    },
    "floor_divide": operator.floordiv,
    "remainder": operator.mod,
    **dict.fromkeys(("maximum", "clamp_min"), torch.sym_max),
    **dict.fromkeys(("minimum", "clamp_max"), torch.sym_min),
}
_SIGNS = {"add": (1, 1), "sub": (1, -1), "rsub": (-1, 1)}


class _Ratio(NamedTuple):
    """A quotient that has not been rounded yet."""

    top: Any
    bottom: int


class _Unknown(Exception):
    """The value depends on data, or on arithmetic that is not followed here."""


@dataclass
class Scalars:
    changing: Collection[Hashable] = ()
    """The identities of the buffers that are no constants, since they are written or replaced."""
    used: set[Hashable] = field(default_factory=set)
    """The identities of the buffers whose values have gone into a trace."""

    def number(self, node: Node, real: Callable[[Node], torch.Tensor | None]) -> Any:
        """The value of a one-element tensor of the graph that is being traced, or None."""
        used: set[Hashable] = set()

        @cache
        def value(node: Node) -> Any:
            example = nodes.example(node)
            if isinstance(example, torch.SymInt):
                return example
            if not _is_small(example) or _is_written(node):
                raise _Unknown
            if node.op == "call_function":
                return _call(node, *map_arg((node.args, node.kwargs), value))
            if (tensor := real(node)) is None or identity(tensor) in self.changing:
                raise _Unknown
            used.add(identity(tensor))
            return tensor

        try:
            found = value(node)
        except (_Unknown, RecursionError):
            return None
        if isinstance(found, torch.Tensor):
            with items.untraced():
                found = found.item()
        elif isinstance(found, _Ratio) or nodes.example(node).is_floating_point():
            return None
        self.used |= used
        return found


def _is_small(example: Any) -> bool:
    if not isinstance(example, torch.Tensor):
        return False
    return all(isinstance(n, int) for n in example.shape) and example.numel() <= _MOST_ELEMENTS


def _is_written(node: Node) -> bool:
    """Whether a later call changes it in place, perhaps through a view."""
    calls = ((user, op) for user in node.users if (op := nodes.overload(user)))
    return any(
        schemas.written_parameters(op) and schemas.name_parts(op)[1] != "detach_" for _, op in calls
    ) or any(
        _is_written(user)
        for user in node.users
        if nodes.is_getitem(user) or getattr(nodes.overload(user), "is_view", False)
    )


def _call(node: Node, args: Any, kwargs: Any) -> Any:
    op = nodes.overload(node)
    name = schemas.name_parts(op)[1] if op else ""
    if not op or torch.Tag.nondeterministic_seeded in op.tags or "empty" in name:
        raise _Unknown
    symbolic = torch.SymInt, torch.SymBool, _Ratio
    if not any(isinstance(each, symbolic) for each in (*args, *nodes.leaves(list(args)))):
        with items.untraced():
            return op(*args, **kwargs)
    example = nodes.example(node)
    if example.numel() != 1 or example.dtype not in _EXACT:
        raise _Unknown
    if name in _COPIES:
        return _cast(args[0], example.dtype)
    if kwargs == {"rounding_mode": "floor"}:
        name, kwargs = "floor_divide", {}
    if kwargs:
        raise _Unknown
    return _arithmetic(name, [_exact(each) for each in args])


def _cast(number: Any, dtype: torch.dtype) -> Any:
    if isinstance(number, torch.SymBool) != (dtype == torch.bool):
        raise _Unknown
    if isinstance(number, _Ratio) and not dtype.is_floating_point:  # It rounds towards zero.
        top, bottom = number
        return torch.sym_max(top, 0) // bottom - torch.sym_max(-top, 0) // bottom
    return number


def _exact(operand: Any) -> Any:
    if isinstance(operand, torch.Tensor) and operand.numel() == 1:
        with items.untraced():
            operand = operand.item()
    if isinstance(operand, float) and operand.is_integer():
        return int(operand)
    if not isinstance(operand, int | torch.SymInt | _Ratio):
        raise _Unknown
    return operand


def _arithmetic(name: str, operands: list[Any]) -> Any:
    ratios = [each if isinstance(each, _Ratio) else _Ratio(each, 1) for each in operands]
    fractions = sum(each.bottom > 1 for each in ratios)
    call: list[Any] = [name, *ratios]
    match call:
        case "floor", (top, bottom):
            return top // bottom
        case "ceil", (top, bottom):
            return (top + bottom - 1) // bottom
        case "div", (top, 1), (int(bottom), 1) if bottom > 0:
            return _Ratio(top, bottom) if bottom > 1 else top
        # Two fractions may add up to a whole number that their floats miss.
        case _, (a, b), (c, d) if name in _SIGNS and fractions < 2:
            top = _SIGNS[name][0] * a * d + _SIGNS[name][1] * c * b
            return _Ratio(top, b * d) if fractions else top
        case _ if name in _ON_INTEGERS and not fractions:
            return _ON_INTEGERS[name](*operands)
    raise _Unknown
