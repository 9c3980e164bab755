"""The model's own checks on data, such as `torch._check`, become calls that the runtime makes.

ExecuTorch drops torch's assertions from a program, so they are written as operators of our own. A
check on a tensor stays on the GPU. So does one on `tensor.item()`, unless the host reads that
number anyway, in which case the host checks the number before it uses it.
"""

import operator
from typing import Any

import torch
from torch.fx import Graph, Node

from vulkan_backend.compat import schemas, sizes
from vulkan_backend.compat.own_operators import CHECK, CHECK_NUMBER
from vulkan_backend.fx import nodes
from vulkan_backend.fx.nodes import insert_call

aten = torch.ops.aten

ITEMS = (aten.item.default, aten._local_scalar_dense.default)
_RANGES = (aten.sym_constrain_range.default, aten.sym_constrain_range_for_size.default)
ASSERTIONS = (aten._assert_async.msg, aten._assert_scalar.default, *_RANGES)
_INFERRED = "Runtime assertion failed"  # How torch's own restatement of a check starts.
_TENSOR_FORMS: dict[Any, Any] = {
    **{
        getattr(operator, name): getattr(aten, name).Tensor
        for name in ("add", "sub", "mul", "eq", "ne", "lt", "le", "gt", "ge")
    },
    operator.truediv: aten.div.Tensor,
    operator.mod: aten.remainder.Tensor,
    operator.neg: aten.neg.default,
    operator.and_: aten.bitwise_and.Tensor,
    operator.or_: aten.bitwise_or.Tensor,
    torch.sym_not: aten.logical_not.default,
    torch.sym_ite: aten.where.self,
    torch.sym_max: aten.maximum.default,
    torch.sym_min: aten.minimum.default,
}
_DTYPES = {
    **dict.fromkeys((bool, torch.SymBool), torch.bool),
    **dict.fromkeys((int, torch.SymInt), torch.int64),
}


def _one_hot(x: torch.Tensor, num_classes: int = -1) -> Any:
    if isinstance(num_classes, int) and num_classes < 0:
        return NotImplemented
    message = "one_hot: class values must be non-negative, and smaller than num_classes"
    aten._assert_async.msg(((x >= 0) & (x < num_classes)).all(), message)
    return (x.unsqueeze(-1) == torch.arange(num_classes)).long()


CHECK_RULES: dict[Any, Any] = {
    aten.one_hot.default: _one_hot,
    aten._assert_async.default: lambda x: aten._assert_async.msg(x, ""),
    aten._is_all_true.default: torch.all,
    aten._is_any_true.default: torch.any,
}
"""Decompositions that bring other checks into the forms which `insert_checks` knows."""


def is_check(node: Node) -> bool:
    return nodes.overload(node) in (CHECK, CHECK_NUMBER)


def is_inferred(assertion: Node) -> bool:
    """Whether torch added it, and not the model."""
    return assertion.target is aten._assert_scalar.default and str(assertion.args[1]).startswith(
        _INFERRED
    )


def insert_checks(graph: Graph) -> None:
    """Put a check in the place of each of torch's assertions."""
    if not any(node.target in ASSERTIONS for node in graph.nodes):
        return
    writes = (
        n for n in graph.nodes if (op := nodes.overload(n)) and schemas.written_parameters(op)
    )
    live = nodes.needed_by([graph.output_node(), *writes])
    found = [(node, *each) for node in list(graph.nodes) for each in _assertions(node)]
    stated = [_sources(subject) for _, subject, message in found if message is not None]
    for node, subject, message in found:
        items, sources = _items(subject), _sources(subject)
        if message is None and any(sources <= others for others in stated):
            continue
        if not torch.is_tensor(nodes.example(subject)):
            if not items or not items.isdisjoint(live) or not _has_tensor_form(subject):
                insert_call(node, CHECK_NUMBER, _for_host(subject, node), message or "", "")
                continue
            is_wide = any(nodes.example(item.args[0]).dtype == torch.float64 for item in items)
            subject = _as_tensor(subject, node, torch.float64 if is_wide else torch.float32)
        if nodes.example(subject).dtype != torch.bool:
            subject = insert_call(node, aten.ne.Scalar, subject, 0)
        insert_call(node, CHECK, subject, message or "")
    # An assertion on a number that the host reads stays, to bound it when ExecuTorch traces again.
    for node, subject in {node: subject for node, subject, _ in found}.items():
        items = _items(subject)
        if node.target is aten._assert_async.msg or (items and items.isdisjoint(live)):
            graph.erase_node(node)


def name_layers(graph: Graph) -> None:
    """Store each host check's layer in its call, as debug information covers only delegates."""
    for node in graph.find_nodes(op="call_function", target=CHECK_NUMBER):
        origin = nodes.origin(node)
        node.update_arg(2, str(origin) if origin.module else origin.source)


def _assertions(node: Node) -> list[tuple[Node, str | None]]:
    """The conditions on data that this node asserts, each with the model's message.

    The message is None where torch inferred the condition, mostly from another check.
    """
    if node.target is aten._assert_async.msg:
        subject, message = nodes.arguments(node).values()
        # This is how `traced_checks` puts a number's condition in the graph.
        if subject.target is aten.scalar_tensor.default and isinstance(subject.args[0], Node):
            subject = subject.args[0]
        return [(subject, message)]
    if node.target not in ASSERTIONS:
        return []
    subject, *rest = nodes.arguments(node).values()
    # A condition on the inputs' sizes alone is checked before the run; see size_conditions.py.
    if not isinstance(subject, Node) or not (
        _items(subject) or sizes.depends_on_data(nodes.example(subject))
    ):
        return []
    if node.target not in _RANGES:
        return [(subject, None if rest[0].startswith(_INFERRED) else rest[0])]
    low, high = rest
    low = low or 0 if node.target is aten.sym_constrain_range_for_size.default else low
    ends = (operator.ge, low, "at least"), (operator.le, high, "at most")
    return [
        (insert_call(node, compare, subject, end), f"a number must be {words} {end}")
        for compare, end, words in ends
        if end is not None
    ]


def _sources(number: Node) -> set[Node]:
    """The calls of `item()`, and the tensors, whose values or sizes a number is computed from."""
    if number.target in ITEMS or torch.is_tensor(nodes.example(number)):
        return {number}
    return {source for arg in number.all_input_nodes for source in _sources(arg)}


def _items(number: Node) -> set[Node]:
    return {source for source in _sources(number) if source.target in ITEMS}


def _has_tensor_form(arg: Any) -> bool:
    if not isinstance(arg, Node) or arg.target in ITEMS:
        return True
    if not _items(arg):
        return isinstance(nodes.example(arg), int | torch.SymInt)
    return arg.target in _TENSOR_FORMS and all(map(_has_tensor_form, arg.args))


def _as_tensor(arg: Any, before: Node, floats: torch.dtype) -> Node:
    dtype = _DTYPES.get(type(nodes.example(arg)), floats)
    if not isinstance(arg, Node) or not _items(arg):
        return insert_call(before, aten.scalar_tensor.default, arg, dtype=dtype)
    if arg.target not in ITEMS:
        operands = [_as_tensor(operand, before, floats) for operand in arg.args]
        return insert_call(before, _TENSOR_FORMS[arg.target], *operands)
    tensor = insert_call(before, aten.view.default, arg.args[0], [])
    if nodes.example(tensor).dtype == dtype:
        return tensor
    return insert_call(before, aten._to_copy.default, tensor, dtype=dtype)


def _for_host(arg: Any, before: Node) -> Any:
    """The same condition without `!=`, `&` and `|`, which a .pte has no instructions for."""
    if not isinstance(arg, Node) or nodes.overload(arg) or arg.op != "call_function":
        return arg
    if not isinstance(nodes.example(arg), bool | torch.SymBool):
        return arg
    operands = [_for_host(operand, before) for operand in arg.args]
    if arg.target is operator.ne:
        return insert_call(before, torch.sym_not, insert_call(before, operator.eq, *operands))
    if arg.target in (operator.and_, operator.or_):
        counts = [insert_call(before, torch.sym_ite, operand, 1, 0) for operand in operands]
        total = insert_call(before, operator.add, *counts)
        return insert_call(before, operator.ge, total, 2 if arg.target is operator.and_ else 1)
    return arg if operands == list(arg.args) else insert_call(before, arg.target, *operands)
