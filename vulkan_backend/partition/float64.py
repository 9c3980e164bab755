"""Finds the float64 calls that the host must run, because the device has only float32.

A float64 value stays on the host up to its cast to another type, or up to the first product or
convolution. Those run on the GPU in float32, and so does what is computed from their results alone.
"""

import math
from collections.abc import Collection
from typing import Any

import torch
from torch.fx import Graph, Node

from serialization.operator_table import Trait, base_name, family, has_trait
from vulkan_backend.compat import schemas, sizes
from vulkan_backend.fx import nodes
from vulkan_backend.fx.nodes import insert_call
from vulkan_backend.fx.user_operators import places
from vulkan_backend.ir.constant import SMALL_BYTES

REASON = "it computes in float64, which the GPU lacks"

_NARROWING = ("Matrix", "Recurrence", "Fourier", "Quantisation")
_PICKS: tuple[str, ...] = ("cat", "clone", "_clone_dim_order", "flip", "repeat", "constant_pad_nd")
_PICKS += ("embedding", "gather", "index", "index_select")


def float64_calls(graph: Graph, weights: Collection[Node], refused: Collection[Node]) -> set[Node]:
    """`weights` are the constant placeholders, and `refused` the calls that are the host's."""
    if not any(map(is_float64, graph.nodes)):
        return set()
    folded = set(weights)
    # Values that lose nothing more on the GPU: they are constants, or float32 holds them already.
    narrowable = set(weights)
    narrowed: set[Node] = set()  # The results of products, and what follows from them.
    either: list[Node] = []  # The calls that are right on the GPU, unless the host reads them.
    host: set[Node] = set()
    for node in graph.nodes:
        if node.op != "call_function":
            continue
        name, inputs = nodes.operator_name(node), list(filter(is_float64, node.all_input_nodes))
        if node not in refused and _folds(node, folded):
            folded.add(node)
        if nodes.is_getitem(node):
            for kind in narrowable, narrowed, host:
                if node.args[0] in kind:
                    kind.add(node)
        elif not (is_float64(node) or _reads_float64(node, inputs)) or family(name) == "Size":
            continue
        elif node in refused:
            host.add(node)
        elif node in folded or _makes_no_digits(node, inputs):
            narrowable.add(node)
            either.append(node)
        elif (
            family(name) in _NARROWING
            or nodes.overload(node) in places
            or (
                not narrowed.isdisjoint(inputs)
                and all(source in narrowed or source in narrowable for source in inputs)
            )
        ):
            narrowed.add(node)
        elif family(name) == "View" or base_name(name) in _PICKS:
            either.append(node)
            if narrowable.issuperset(inputs):
                narrowable.add(node)
        else:
            host.add(node)

    def is_read_by_host(node: Node) -> bool:
        return any(
            user.op == "output"
            or user in refused
            or user in host
            or (nodes.is_getitem(user) and is_read_by_host(user))
            for user in node.users
        )

    # A constant that the host computes is no longer folded, so neither is what follows from it.
    while moved := [
        node
        for node in either
        if node not in host
        and (
            (is_float64(node) and is_read_by_host(node))
            or (node in folded and not host.isdisjoint(map(_call_of, node.all_input_nodes)))
        )
    ]:
        host.update(moved)
    return {node for node in host if node not in refused and not nodes.is_getitem(node)}


def keep_scalars_wide(graph: Graph) -> None:
    """ExecuTorch makes a float32 tensor of a Python float that stands for a tensor operand."""
    for node in nodes.operator_calls(graph):
        op = nodes.overload(node)
        if op is None or not any(map(is_float64, node.all_input_nodes)):
            continue
        for at, (parameter, arg) in enumerate(zip(schemas.parameters(op), node.args, strict=False)):
            is_number = isinstance(nodes.example(arg), float | torch.SymFloat)
            if is_number and isinstance(parameter.type, torch.TensorType):
                scalar = torch.ops.aten.scalar_tensor.default
                node.update_arg(at, insert_call(node, scalar, arg, dtype=torch.float64))


def _call_of(node: Node) -> Node:
    return node.all_input_nodes[0] if nodes.is_getitem(node) else node


def _tensors(arg: Any) -> list[torch.Tensor]:
    return [value for value in nodes.leaves(nodes.example(arg)) if torch.is_tensor(value)]


def is_float64(node: Node) -> bool:
    return any(tensor.dtype == torch.float64 for tensor in _tensors(node))


def _reads_float64(node: Node, inputs: list[Node]) -> bool:
    """Beside a narrower tensor with axes, torch itself narrows a float64 one that has none."""
    narrower = (t for t in _tensors(node.all_input_nodes) if t.dtype != torch.float64)
    is_demoted = any(tensor.is_floating_point() and tensor.dim() for tensor in narrower)
    return any(tensor.dim() or not is_demoted for tensor in _tensors(inputs))


def _makes_no_digits(node: Node, inputs: list[Node]) -> bool:
    """Whether it is a fill, or a cast from a type whose values float32 holds."""
    name = nodes.operator_name(node)
    if has_trait(name, Trait.CAST):
        return not inputs and nodes.example(node.args[0]).dtype not in (torch.int32, torch.int64)
    return family(name) == "Creation" and base_name(name) != "arange"


def _folds(node: Node, folded: set[Node]) -> bool:
    """Whether export computes it, in float64. It does not if the result would enlarge the file."""
    results = _tensors(node)
    if not folded.issuperset(node.all_input_nodes) or not results:
        return False
    if not all(sizes.is_static(size) for tensor in results for size in tensor.shape):
        return False

    def nbytes(tensors: list[torch.Tensor]) -> int:
        return sum(math.prod(map(int, t.shape)) * t.element_size() for t in tensors)

    return nbytes(results) <= max(SMALL_BYTES, nbytes(_tensors(node.all_input_nodes)))
