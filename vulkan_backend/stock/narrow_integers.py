"""PyTorch wraps an integer operand to the type of the tensor that it meets. The C++ runtime does
not, on its GPU or its CPU, so export does it first."""

from typing import Any

import torch
from torch.fx import Graph, Node

from serialization.operator_table import family
from vulkan_backend.fx import nodes
from vulkan_backend.fx.nodes import insert_call

aten = torch.ops.aten

_NARROW = (torch.uint8, torch.int8, torch.int32)
COMPARISONS = {f"aten.{name}.Scalar" for name in ("eq", "ne", "lt", "le", "gt", "ge")}


def wrapped(number: Any, dtype: torch.dtype) -> Any:
    if type(number) is not int or dtype not in _NARROW:
        return number
    limits = torch.iinfo(dtype)
    return (number - limits.min) % 2**limits.bits + limits.min


def wrap_operands(graph: Graph) -> None:
    """Changes our own copy of an ATen graph, before it is partitioned."""
    for node in list(graph.nodes):
        name = nodes.operator_name(node) if node.op == "call_function" else ""
        paired = family(name) == "Binary" or name.replace(".Tensor", ".Scalar") in COMPARISONS
        if not (paired or name == "aten.clamp.Tensor") or "pow" in name or "logical" in name:
            continue
        operands = nodes.example(node.args[: 2 if paired else 3])
        dtypes = {x.dtype for x in operands if isinstance(x, torch.Tensor) and x.dim()}
        if len(dtypes) != 1 or (dtype := dtypes.pop()) not in _NARROW:
            continue
        if nodes.example(node).is_floating_point() or any(map(_is_float, operands)):
            continue
        for position, operand in enumerate(operands):
            arg = node.args[position]
            if isinstance(operand, torch.Tensor) and operand.dtype != dtype:
                node.update_arg(position, _cast(node, arg, dtype))
            else:
                node.update_arg(position, wrapped(arg, dtype))
        if "remainder" in name and dtype == torch.int8:
            _compute_in_int32(node)


def _is_float(operand: Any) -> bool:
    if isinstance(operand, torch.Tensor):
        return bool(operand.is_floating_point())
    return isinstance(operand, float | torch.SymFloat)


def _cast(before: Node, source: Any, dtype: torch.dtype) -> Node:
    return insert_call(before, aten._to_copy.default, source, dtype=dtype)


def _compute_in_int32(node: Node) -> None:
    """The GPU has no int8, and the CPU kernel gives a remainder the wrong sign."""
    args = [
        _cast(node, arg, torch.int32) if isinstance(nodes.example(arg), torch.Tensor) else arg
        for arg in node.args
    ]
    wide = insert_call(node, node.target, *args)
    node.target, node.args, node.kwargs = aten._to_copy.default, (wide,), {"dtype": torch.int8}
