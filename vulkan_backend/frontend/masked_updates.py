"""Turns `x[mask] += y` and its kin into `where(mask, x + y, x)`, whose sizes do not depend on data.

By now, a mask has become the columns of its `nonzero`; see data_sizes.py.
"""

from typing import Any, NamedTuple

import torch
from torch.fx import Node

from serialization.operator_table import base_name
from vulkan_backend.compat import sizes
from vulkan_backend.frontend.checks import ASSERTIONS, is_inferred
from vulkan_backend.fx import nodes
from vulkan_backend.fx.nodes import insert_call

aten = torch.ops.aten

# They are also computed where the mask is false, so they must not fail on any value.
_ARITHMETIC = {"add", "sub", "mul", "div", "neg"}
_ON_INTEGERS = {"add", "sub"}


class _Selection(NamedTuple):
    """x[..., mask], after `first` whole axes."""

    mask: Node
    first: int


def update_with_where(put: Node) -> None:
    """Rewrites a call of `index_put`, if it is such an update."""
    x, indices, values, accumulate = nodes.arguments(put).values()
    selection = _selection(indices)
    if selection is None or not _is_elementwise(values, selection, nodes.example(x)):
        return
    selected = nodes.needed_by([values, *filter(None, indices)])
    mask, new = selection.mask, _for_all(values, put)
    if nodes.example(mask).dtype != torch.bool:
        mask = insert_call(put, aten.ne.Scalar, mask, 0)
    for _ in range(_trailing(selection, nodes.example(x))):
        mask = insert_call(put, aten.unsqueeze.default, mask, -1)
    new = insert_call(put, aten.add.Tensor, x, new) if accumulate else new
    put.target, put.args, put.kwargs = aten.where.self, (mask, new, x), {}
    _drop_unused_counts([node for node in selected if node.target is aten.nonzero.default])


def _selection(indices: list[Any]) -> _Selection | None:
    columns = [index for index in indices if index is not None]
    first = len(indices) - len(columns)
    if not columns or any(indices[:first]) or columns[0].target is not aten.select.int:
        return None
    places = columns[0].args[0]
    if places.target is not aten.nonzero.default:
        return None
    spelled = [(aten.select.int, (places, 1, a)) for a in range(nodes.example(places).shape[1])]
    is_whole = [(column.target, column.args) for column in columns] == spelled
    return _Selection(places.args[0], first) if is_whole else None


def _trailing(selection: _Selection, x: torch.Tensor) -> int:
    return int(x.dim() - selection.first - nodes.example(selection.mask).dim())


def _is_elementwise(arg: Any, selection: _Selection, x: torch.Tensor) -> bool:
    """Whether each of its rows comes only from the same rows of tensors that are shaped like x."""
    value = nodes.example(arg)
    if not isinstance(value, torch.Tensor):
        return not isinstance(arg, Node) or not sizes.depends_on_data(value)
    if not any(map(sizes.depends_on_data, value.shape)):
        return value.dim() <= _trailing(selection, x)
    if arg.target is aten.index.Tensor:
        source = nodes.example(arg.args[0])
        is_alike = str(source.shape) == str(x.shape)
        return is_alike and _selection(arg.args[1]) == selection
    names = _ARITHMETIC if value.is_floating_point() else _ON_INTEGERS
    return base_name(nodes.operator_name(arg)) in names and all(
        _is_elementwise(operand, selection, x) for operand in arg.args
    )


def _for_all(arg: Any, before: Node) -> Any:
    """The same arithmetic on the rows that the mask leaves out, too."""
    if not any(map(sizes.depends_on_data, getattr(nodes.example(arg), "shape", ()))):
        return arg
    if arg.target is aten.index.Tensor:
        return arg.args[0]
    return insert_call(before, arg.target, *(_for_all(a, before) for a in arg.args), **arg.kwargs)


def _drop_unused_counts(calls: list[Node]) -> None:
    """torch asserts the range of each `nonzero`'s length, which would keep the call on the host."""
    graph = calls[0].graph
    inferred = [node for node in graph.nodes if node.target in ASSERTIONS and is_inferred(node)]
    roots = [n for n in graph.nodes if n.op == "output" or (n.is_impure() and n not in inferred)]
    unused = set(calls) - nodes.needed_by(roots)
    for node in inferred:
        if not unused.isdisjoint(nodes.needed_by([node])):
            graph.erase_node(node)
