"""Finds the int64 arithmetic that may pass the device's 32 bits, as a hash does.

The host runs it in numpy. Whatever this misses is an error at run time, and never a wrong answer.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch.fx import Graph, Node

from serialization.operator_table import base_name, family
from vulkan_backend.fx import nodes

_LIMIT = 2**31
_INPUT = 2**16  # An input may be this large, as a token is, whatever its example.
_COMPUTED = 2**8  # What comes of floats or of sizes is taken to be a small index.
_ARITHMETIC = {"add", "sub", "mul", "div", "remainder", "fmod", "neg", "abs", "where", "sum", "cat"}
_ARITHMETIC |= {"bitwise_and", "bitwise_or", "bitwise_xor", "bitwise_not", "_to_copy", "clone"}
_ARITHMETIC |= {"eq", "ne", "lt", "le", "gt", "ge", "cumsum"}
_LEFT_SHIFTS, _RIGHT_SHIFTS = (
    ("bitwise_left_shift", "__lshift__"),
    ("bitwise_right_shift", "__rshift__"),
)


def wide_calls(graph: Graph, known: Mapping[Node, Any], constants: Mapping[Node, Any]) -> set[Node]:
    """`known` has the example inputs, and `constants` the weights."""
    peaks: dict[Node, int] = {}
    fixed, wide = set(constants), set()
    for node in graph.nodes:
        if node.op == "call_function" and fixed.issuperset(node.all_input_nodes):
            fixed.add(node)
        is_long = getattr(nodes.example(node), "dtype", None) == torch.int64
        if is_long and node.op == "placeholder":
            peak = _peak(constants.get(node, known.get(node)))
            peaks[node] = peak if node in fixed else max(peak, _INPUT)
        elif is_long:
            peaks[node] = _estimate(node, peaks, fixed)
        name = nodes.operator_name(node) if nodes.overload(node) else ""
        if (
            base_name(name) in (*_ARITHMETIC, *_LEFT_SHIFTS, *_RIGHT_SHIFTS)
            or family(name) == "View"
        ):
            past = (peaks.get(each, 0) > _LIMIT for each in (node, *node.all_input_nodes))
            if any(past):
                wide.add(node)
    return wide


def _peak(tensor: Any) -> int:
    if not isinstance(tensor, torch.Tensor) or not tensor.numel():
        return 0
    return max(abs(int(end)) for end in tensor.aminmax())


def _estimate(node: Node, peaks: Mapping[Node, int], fixed: set[Node]) -> int:
    """About the largest magnitude of its result."""

    def peak(arg: Any) -> int:
        return abs(arg) if type(arg) is int else peaks.get(arg, 1) if isinstance(arg, Node) else 1

    def is_fixed(arg: Any) -> bool:
        return not isinstance(arg, Node) or arg in fixed

    base = base_name(nodes.operator_name(node))
    most = max((peaks[each] for each in node.all_input_nodes if each in peaks), default=_COMPUTED)
    if len(node.args) < 2:
        return most
    first, second = node.args[:2]
    a, b = peak(first), peak(second)
    if base in ("add", "sub"):
        return a + b
    if base == "mul":
        # Of two values that vary, one is most often a mask.
        return a * b if is_fixed(first) or is_fixed(second) or min(a, b) > _INPUT else max(a, b)
    if base in ("remainder", "fmod") or (
        base == "bitwise_and" and type(second) is int and second >= 0
    ):
        return b
    if base in ("bitwise_or", "bitwise_xor"):
        return (1 << max(a, b).bit_length()) - 1
    if base in _LEFT_SHIFTS:
        return a << min(b, 64)
    if type(second) is int and second and base in ("div", *_RIGHT_SHIFTS):
        return a // b if base == "div" else a >> min(b, 64)
    return most
