"""Sizes that depend on data. The host finds each one, and the GPU does the work that follows.

A mask becomes `nonzero`, which the host runs in numpy, and then an ordinary gather or scatter.
Where it can, a write through a mask becomes a `where` instead, and the host has no part in it.
"""

from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.fx import Node

from vulkan_backend.compat import sizes
from vulkan_backend.fx import nodes

aten = torch.ops.aten

_PUTS = aten.index_put.default, aten.index_put_.default
_SELECTS_ROWS = ("torchvision.nms.default",)
"""Their results are at most as long as their first arguments."""


def mask_rules(program: ExportedProgram) -> dict[Any, Any]:
    """The decompositions that its masks need. A program without any is spared a second trace."""
    calls = nodes.all_calls(program.graph_module)
    picks = any(
        node.target is aten.index.Tensor and _has_mask(nodes.example(node.args[1]))
        for node in calls
    )
    selects = any(node.target is aten.masked_select.default for node in calls)
    rules: dict[Any, Any] = {}
    if picks or selects:
        rules |= {aten.index.Tensor: _index, aten.masked_select.default: _select}
    if any(node.target in _PUTS and _has_mask(nodes.example(node.args[1])) for node in calls):
        rules[aten.index_put.default] = _put
    return rules


def bound_new_size(node: Node) -> None:
    """Give a size the bound that its operator's fake kernel leaves out."""
    if nodes.operator_name(node) in _SELECTS_ROWS and not sizes.is_static(
        count := nodes.example(node).shape[0]
    ):
        upper = sizes.bounds(nodes.example(node.args[0]).shape[0])[1]
        if upper is not None:
            sizes.bound_from_above(count, upper)


def keep_data_axes(node: Node) -> None:
    """A file's ranks are fixed, so `squeeze` keeps an axis whose size depends on data."""
    if node.target in (aten.squeeze.dims, aten.squeeze.dim, aten.squeeze.default):
        x, *named = nodes.arguments(node).values()
        shape = nodes.example(x).shape
        if any(map(sizes.depends_on_data, shape)):
            axes = list(nodes.leaves(named)) if named else range(len(shape))
            node.target, node.kwargs = aten.squeeze.dims, {}
            node.args = x, [axis for axis in axes if not sizes.depends_on_data(shape[axis])]


def _is_mask(index: Any) -> bool:
    return index is not None and index.dtype in (torch.bool, torch.uint8)


def _has_mask(indices: Any) -> bool:
    return any(map(_is_mask, indices))


def _as_integers(indices: list[Any]) -> list[Any] | None:
    """masked_updates.py knows this spelling of a mask's places."""
    if not _has_mask(indices) or any(_is_mask(index) and not index.dim() for index in indices):
        return None
    found = []
    for index in indices:
        if _is_mask(index):
            places = index.nonzero()
            found += [places.select(1, axis) for axis in range(index.dim())]
        else:
            found.append(index)
    return found


def _index(x: Tensor, indices: list[Any]) -> Any:
    places = _as_integers(indices)
    return NotImplemented if places is None else aten.index.Tensor(x, places)


def _put(x: Tensor, indices: list[Any], values: Tensor, accumulate: bool = False) -> Any:
    if not _has_mask(indices) or (len(indices) == 1 and not values.dim() and not accumulate):
        return NotImplemented
    (first, mask), *others = [pair for pair in enumerate(indices) if pair[1] is not None]
    if others or any(map(sizes.depends_on_data, values.shape)):
        places = _as_integers(indices)
        return NotImplemented if places is None else aten.index_put(x, places, values, accumulate)
    mask, after = mask.bool(), x.dim() - first - mask.dim()
    rank = first + 1 + after  # That of x[indices].
    values = values.reshape(((1,) * rank + tuple(values.shape))[-rank:]).to(x.dtype)
    rows, spread = values.shape[first], (1,) * mask.dim()
    if not (sizes.is_static(rows) and rows == 1):
        counts = mask.flatten().cumsum(0)
        suits = (mask.sum() == rows) | (torch.scalar_tensor(rows, dtype=torch.int64) == 1)
        aten._assert_async.msg(suits, "x[mask] = values needs as many values as the mask selects")
        # The first row stands for the places before the first true one, so that no axis is empty.
        padded = torch.nn.functional.pad(values, (0, 0) * after + (1, 0))
        values, spread = padded.index_select(first, counts.clamp(max=rows)), mask.shape
    values = values.reshape((*values.shape[:first], *spread, *values.shape[first + 1 :]))
    return torch.where(mask[(..., *(None,) * after)], x + values if accumulate else values, x)


def _select(x: Tensor, mask: Tensor) -> Any:
    x, mask = torch.broadcast_tensors(x, mask)
    return _index(x, [mask])
