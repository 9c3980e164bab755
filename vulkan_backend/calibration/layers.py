"""Finds the calls of a program that multiply by a constant matrix, or look rows up in one."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass

import torch
from torch.fx import Graph, Node

from serialization.operator_table import Trait, has_trait
from vulkan_backend.fx import nodes

# The positions of the input, the weight and the bias, and whether the weight is held transposed.
_FORMS = {
    "aten.linear.default": (0, 1, 2, False),
    "aten.mm.default": (0, 1, None, True),
    "aten.addmm.default": (1, 2, 0, True),
    "aten.embedding.default": (1, 0, None, False),
}
_PERMUTES = "aten.permute.default", "aten.permute_copy.default"


@dataclass(frozen=True, eq=False)
class MatrixCall:
    node: Node
    input: Node
    """Rows of features, or a table's indices."""
    weight: Node
    """Made only from constants. It is [rows, depth], or with `routes`, [experts, rows, depth]."""
    transposed: bool
    bias: Node | None = None
    routes: Node | None = None

    @property
    def is_table(self) -> bool:
        return nodes.operator_name(self.node) == "aten.embedding.default"

    @property
    def operands(self) -> list[Node]:
        return [node for node in (self.input, self.bias, self.routes) if node]


def matrix_calls(graph: Graph, weights: Collection[Node]) -> Iterator[MatrixCall]:
    constants = set(weights)
    for node in graph.nodes:
        if node.op != "call_function":
            continue
        if constants.issuperset(node.all_input_nodes):
            constants.add(node)
        elif call := _plain(node, constants) or _routed(node, constants):
            weight = nodes.example(call.weight)
            if weight.is_floating_point() and weight.numel():
                yield call


def _plain(node: Node, constants: Collection[Node]) -> MatrixCall | None:
    form = _FORMS.get(nodes.operator_name(node))
    if form is None or any(node.kwargs.get(factor, 1) != 1 for factor in ("alpha", "beta")):
        return None
    *places, transposed = form
    x, weight, bias = (None if at is None else (*node.args, None)[at] for at in places)
    if weight not in constants or nodes.example(weight).dim() != 2:
        return None
    return MatrixCall(node, x, _before_widening(weight), transposed, bias)


def _routed(node: Node, constants: Collection[Node]) -> MatrixCall | None:
    """A batch of vectors, each by the matrix that an index picks. passes/routing.py says more."""
    if nodes.operator_name(node) != "aten.bmm.default":
        return None
    for at in 0, 1:
        value, routes, transposed = node.args[at], None, bool(at)
        while value not in constants and value.op == "call_function":
            name = nodes.operator_name(value)
            if name == "aten.index.Tensor" and routes is None and len(value.args[1]) == 1:
                (routes,) = value.args[1]
            elif name in _PERMUTES and len(value.args[1]) == 3 and value.args[1][0] % 3 == 0:
                transposed ^= value.args[1][1] % 3 == 2
            elif not has_trait(name, Trait.CAST):
                break
            value = value.args[0]
        length = nodes.example(node).shape[2 - at]
        is_vectors = isinstance(length, int) and length == 1
        if routes and is_vectors and value in constants and nodes.example(value).dim() == 3:
            return MatrixCall(
                node, node.args[1 - at], _before_widening(value), transposed, routes=routes
            )
    return None


def _before_widening(weight: Node) -> Node:
    """The 16-bit constant behind a cast to float32, which has the same values."""
    if weight.op == "call_function" and has_trait(nodes.operator_name(weight), Trait.CAST):
        source, result = nodes.example(weight.args[0]), nodes.example(weight)
        if source.dtype in (torch.float16, torch.bfloat16) and result.dtype == torch.float32:
            return weight.args[0]
    return weight
