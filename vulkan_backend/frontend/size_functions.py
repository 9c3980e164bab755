"""Spells the functions of a size that a file cannot name with the integer ones that it can."""

import functools
import itertools
import math
import operator
from typing import Any

import torch
from torch.fx import Node

from serialization.size_arithmetic import HOST_ONLY, INTEGER
from vulkan_backend.compat import sizes
from vulkan_backend.fx import nodes
from vulkan_backend.fx.nodes import insert_call

_MOST_VALUES = 1 << 20
_MOST_STEPS = 512


def respell_size_function(node: Node) -> None:
    if not isinstance(nodes.example(node), torch.SymInt) or not node.users:
        return
    spelled = _spelled(node) or _as_steps(node)
    if spelled is not None:
        # The shapes that follow are written in the old expression.
        spelled.meta["val"] = nodes.example(node)
        node.replace_all_uses_with(spelled)


def _spelled(node: Node) -> Any:
    call = functools.partial(insert_call, node)
    match node.target, *node.args:
        case operator.pow, size, int(power) if power > 1:
            return functools.reduce(functools.partial(call, operator.mul), [size] * power)
        case operator.lshift, size, int(bits):
            return call(operator.mul, size, 1 << bits)
        case operator.rshift, size, int(bits):
            return call(operator.floordiv, size, 1 << bits)
        case operator.and_, size, int(mask) if mask >= 0 and not mask & mask + 1:
            return call(operator.mod, size, mask + 1)
        case operator.abs, size:
            return call(torch.sym_max, size, call(operator.neg, size))
        case math.floor, Node(target=operator.truediv, args=(top, int(n))) if _is_integer(top):
            return call(operator.floordiv, top, n)
        case math.ceil, Node(target=operator.truediv, args=(top, int(n))) if _is_integer(top):
            return call(operator.neg, call(operator.floordiv, call(operator.neg, top), n))
        case math.floor, number if not _lacks_a_name(number):
            return call(operator.neg, call(math.ceil, call(operator.neg, number)))
    return None


def _is_integer(arg: Any) -> bool:
    return isinstance(nodes.example(arg), int | torch.SymInt)


def _floats_behind(node: Node) -> list[Node]:
    """The node and the floats that it is computed from, each after its own inputs."""
    floats = (n for n in node.all_input_nodes if isinstance(nodes.example(n), torch.SymFloat))
    return [*dict.fromkeys(each for source in floats for each in _floats_behind(source)), node]


def _lacks_a_name(node: Node) -> bool:
    return any(nodes.operator_name(n) not in INTEGER | HOST_ONLY for n in _floats_behind(node))


def _as_steps(node: Node) -> Node | None:
    """A function of one bounded size, such as its square root, as a sum of steps.

    It is evaluated for every value of the size, so it rounds exactly as Python does.
    """
    calls = _floats_behind(node)
    if any(nodes.overload(n) or n.op != "call_function" for n in calls) or not _lacks_a_name(node):
        return None
    sources = {source for each in calls for source in each.all_input_nodes} - set(calls)
    if len(sources) != 1 or not _is_integer(size := sources.pop()):
        return None
    low, high = sizes.bounds(nodes.example(size))
    if high is None or not 0 <= low <= high <= _MOST_VALUES:
        return None
    # Tracing assumed that each Dim is at least 2, so the size may be below its bound.
    values = [(n, value) for n in range(high + 1) if (value := _at(calls, size, n)) is not None]
    steps = [(n, new - old) for (_, old), (n, new) in itertools.pairwise(values) if new != old]
    if not 0 < len(steps) <= _MOST_STEPS:
        return None
    call, total = functools.partial(insert_call, node), values[0][1]
    for start, rise in steps:
        is_past = call(operator.floordiv, call(operator.add, size, high - start), high)
        total = call(operator.add, call(operator.mul, is_past, rise), total)
    return total


def _at(calls: list[Node], size: Node, value: int) -> Any:
    """The last call's result for this value of the size, or None where it has none."""
    known: dict[Any, Any] = {size: value}
    try:
        for each in calls:
            function: Any = each.target
            known[each] = function(*(known[a] if isinstance(a, Node) else a for a in each.args))
    except (ArithmeticError, ValueError, TypeError):
        return None
    return known[calls[-1]]
