"""Finds the int64 arithmetic that may pass the device's 32 bits, as a hash does.

The host runs it in numpy. Whatever this misses is an error at run time, and never a wrong answer.
"""

from collections.abc import Mapping
from typing import Any, cast

import torch
from torch.fx import Graph, Node

from serialization.operator_table import base_name, family
from vulkan_backend.compat import own_operators, schemas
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
_ON_HOST = {*_ARITHMETIC, *_LEFT_SHIFTS, *_RIGHT_SHIFTS}
_ROUNDS = 3  # A loop's values are followed through this many turns.


def wide_calls(graph: Graph, known: Mapping[Node, Any], constants: Mapping[Node, Any]) -> set[Node]:
    """In the graph and its bodies. `known` has the example inputs, and `constants` the weights."""
    search = _Search(set(constants))
    for node in filter(_is_long, graph.find_nodes(op="placeholder")):
        peak = _peak(constants.get(node, known.get(node)))
        search.peaks[node] = peak if node in constants else max(peak, _INPUT)
    search.walk(graph)
    return search.wide


class _Search:
    def __init__(self, constants: set[Node]) -> None:
        self.fixed, self.wide = constants, set[Node]()
        self.peaks: dict[Node, int] = {}
        self._lists: dict[Node, list[int]] = {}
        """The peaks of the results of control flow."""

    def walk(self, graph: Graph) -> None:
        loops = graph.find_nodes(op="call_function", target=own_operators.LOOP_END)
        for _ in range(_ROUNDS if loops else 1):
            for node in graph.nodes:
                if node.op == "call_function":
                    self._visit(node)

    def _visit(self, node: Node) -> None:
        peaks, sources = self.peaks, node.all_input_nodes
        if node.target is own_operators.LOOP_START:
            self._raise(node, node.args[0])
        elif node.target is own_operators.LOOP_END:
            new, state = (list(nodes.leaves(arg)) for arg in node.args[:2])
            self._raise(node, new)
            self._raise(state[0].args[0], new)
        elif schemas.is_control_flow(node.target):
            self._enter(node)
        elif nodes.is_getitem(node) and sources[0] in self._lists:
            if _is_long(node):
                peaks[node] = self._lists[sources[0]][cast(int, node.args[1])]
        else:
            if self.fixed.issuperset(sources):
                self.fixed.add(node)
            if _is_long(node):
                peaks[node] = min(_estimate(node, peaks, self.fixed), 2**64)
            name = nodes.operator_name(node) if nodes.overload(node) else ""
            has_kernel = base_name(name) in _ON_HOST or family(name) == "View"
            if has_kernel and any(peaks.get(each, 0) > _LIMIT for each in (node, *sources)):
                self.wide.add(node)

    def _enter(self, node: Node) -> None:
        """A branch or a loop. Its lists of tensors, one after another, are its bodies' inputs."""
        lists = [arg for arg in node.args if isinstance(arg, list | tuple)]
        for name in (source.target for source in node.all_input_nodes if source.op == "get_attr"):
            body = getattr(node.graph.owning_module, str(name)).graph
            inputs = body.find_nodes(op="placeholder")
            for inner, outer in zip(inputs, nodes.leaves(lists), strict=False):
                if outer in self.peaks:
                    self.peaks[inner] = self.peaks[outer]
                if outer in self.fixed:
                    self.fixed.add(inner)
            self.walk(body)
            self._raise(node, body.output_node().args[0])

    def _raise(self, node: Node, values: Any) -> None:
        """The node's results may be as large as these."""
        new = [self.peaks.get(value, 0) for value in nodes.leaves(values)]
        self._lists[node] = list(map(max, new, self._lists.get(node, new)))


def _is_long(node: Node) -> bool:
    return getattr(nodes.example(node), "dtype", None) == torch.int64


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
