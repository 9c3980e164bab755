"""Compute a float made of sizes, as in `x / sqrt(n)`, as a rank-0 tensor that the GPU can hold."""

import operator
from typing import Any

import torch
from torch.fx import Node

from vulkan_backend.compat import sizes
from vulkan_backend.fx import nodes
from vulkan_backend.fx.editing import insert_call

aten = torch.ops.aten

_TENSOR_FORMS = {
    operator.add: aten.add.Tensor,
    operator.sub: aten.sub.Tensor,
    operator.mul: aten.mul.Tensor,
    operator.truediv: aten.div.Tensor,
    operator.pow: aten.pow.Tensor_Tensor,
    operator.neg: aten.neg.default,
    torch.sym_sqrt: aten.sqrt.default,
    torch.sym_float: aten.alias.default,
}
_USERS = {
    aten.add.Tensor: aten.add.Tensor,
    aten.sub.Tensor: aten.sub.Tensor,
    aten.mul.Tensor: aten.mul.Tensor,
    aten.div.Tensor: aten.div.Tensor,
    aten.add.Scalar: aten.add.Tensor,
    aten.sub.Scalar: aten.sub.Tensor,
    aten.mul.Scalar: aten.mul.Tensor,
    aten.div.Scalar: aten.div.Tensor,
}


def float_size_to_tensor(node: Node) -> None:
    if node.target not in _USERS or len(node.args) != 2:
        return
    tensor, number = nodes.example(node.args)
    if not isinstance(number, torch.SymFloat) or not _is_expressible(node.args[1]):
        return
    if not isinstance(tensor, torch.Tensor):
        return
    dtype = torch.float64 if tensor.dtype == torch.float64 else torch.float32
    # Like a Python float, a rank-0 float leaves the other operand's float dtype alone.
    if tensor.dim() or tensor.dtype == dtype:
        node.target = _USERS[node.target]
        node.update_arg(1, _as_tensor(node.args[1], node, dtype))


def _is_expressible(arg: Any) -> bool:
    value = nodes.example(arg)
    if isinstance(value, torch.SymFloat):
        return arg.target in _TENSOR_FORMS and all(map(_is_expressible, arg.args))
    return isinstance(value, float) or not sizes.depends_on_data(value)


def _as_tensor(arg: Any, user: Node, dtype: torch.dtype) -> Node:
    if not isinstance(nodes.example(arg), torch.SymFloat):
        return insert_call(user, aten.scalar_tensor.default, arg, dtype=dtype)
    operands = [_as_tensor(operand, user, dtype) for operand in arg.args]
    return insert_call(user, _TENSOR_FORMS[arg.target], *operands)
