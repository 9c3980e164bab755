"""The few changes to an FX graph that come before partitioning. They work on our own copy."""

import operator
from collections.abc import Collection
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from vulkan_backend.compat import sizes
from vulkan_backend.frontend.checks import ITEMS, insert_checks, is_check
from vulkan_backend.frontend.complex_numbers import lower_complex
from vulkan_backend.frontend.data_sizes import bound_new_size, keep_data_axes
from vulkan_backend.frontend.masked_updates import update_with_where
from vulkan_backend.frontend.size_functions import respell_size_function
from vulkan_backend.fx import nodes
from vulkan_backend.fx.nodes import insert_call
from vulkan_backend.fx.support import refusal, value_refusal

aten = torch.ops.aten

_CHECKS = (
    aten._assert_scalar.default,
    aten.sym_constrain_range.default,
    aten.sym_constrain_range_for_size.default,
)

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


def simplify(module: GraphModule, *, all_complex: bool, checks: bool) -> None:
    """With `checks`, assertions become calls. `all_complex` is passed to `lower_complex`."""
    graph = module.graph
    lower_complex(module, anywhere=all_complex)
    for node in graph.find_nodes(op="call_function", target=aten.index_put.default):
        update_with_where(node)
    for node in list(graph.nodes):
        bound_new_size(node)
        keep_data_axes(node)
        if node.target is aten.as_strided.default:
            _read_from_storage_order(node)
        elif node.target in (aten.select.int, aten.select_copy.int):
            _select_by_tensor(node)
        else:
            respell_size_function(node)
            float_size_to_tensor(node)
    if checks:
        insert_checks(graph)
    # The graph is functional, so any other call that nothing reads has no effect, random or not.
    kept = {node for node in graph.nodes if _makes_checks(module, node)}
    kept |= _bounds_on_data(graph, nodes.needed_by([graph.output_node(), *kept]))
    graph.eliminate_dead_code(lambda node: node.op != "call_function" or node in kept)


def _makes_checks(module: GraphModule, node: Node) -> bool:
    """Whether it is a check, or a branch or a loop with a check in its body."""
    bodies = [getattr(module, str(n.target)) for n in node.all_input_nodes if n.op == "get_attr"]
    return is_check(node) or any(is_check(n) for body in bodies for n in nodes.all_calls(body))


def _bounds_on_data(graph: Graph, live: set[Node]) -> set[Node]:
    """The assertions that bound a number which comes from data, such as `torch._check(n < 9)`.

    ExecuTorch traces the host's program again, and cannot slice by such a number without them.
    """

    def is_about_live(node: Node) -> bool:
        is_arithmetic = nodes.overload(node) in (None, aten.sym_size.int)
        return node in live or (is_arithmetic and all(map(is_about_live, node.all_input_nodes)))

    return {
        node
        for node in graph.nodes
        if node.target in _CHECKS
        and isinstance(subject := node.args[0], Node)
        and sizes.depends_on_data(nodes.example(subject))
        and is_about_live(subject)
    }


def copy_for_host(weight: Node, readers: Collection[Node]) -> None:
    """Let `readers` see a weight through a copy that the GPU makes, so the GPU alone owns it."""
    if readers and not value_refusal(nodes.example(weight)):
        copy = clone(weight)
        for reader in readers:
            reader.replace_input_with(weight, copy)


def host_readers(node: Node) -> list[Node]:
    return [user for user in node.users if user.op == "output" or refusal(user)]


def clone(placeholder: Node) -> Node:
    first_call = next(node for node in placeholder.graph.nodes if node.op != "placeholder")
    return insert_call(first_call, aten.clone.default, placeholder)


def _read_from_storage_order(node: Node) -> None:
    """`as_strided` addresses its input's storage, but every tensor here will be row-major."""
    source: Any = node.args[0]
    if not refusal(node):
        return
    base = source
    while nodes.is_getitem(base) or getattr(nodes.overload(base), "is_view", False):
        base = base.args[0]
    order = list(nodes.example(base).dim_order())
    flat = insert_call(node, aten.permute.default, base, order)
    offset = nodes.arguments(node)["storage_offset"]
    if offset is None:
        offset = nodes.example(source).storage_offset()
    node.args, node.kwargs = (flat, *node.args[1:3], offset), {}


def _select_by_tensor(node: Node) -> None:
    """Keep `x[i]` on the GPU when `i` is a tensor. Tracing turns it into a call to `i.item()`."""
    x, dim, position = nodes.arguments(node).values()
    if getattr(position, "target", None) not in ITEMS:
        return
    index = insert_call(node, aten.view.default, position.args[0], [])
    index = insert_call(node, aten._to_copy.default, index, dtype=torch.int64)
    before = [None] * (dim % nodes.example(x).dim())
    node.replace_all_uses_with(insert_call(node, aten.index.Tensor, x, [*before, index]))


def float_size_to_tensor(node: Node) -> None:
    """Compute a float made of sizes, as in `x / sqrt(n)`, as a rank-0 tensor for the GPU."""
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
