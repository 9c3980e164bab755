"""Sizes that depend on data. The host finds each one, and the GPU does the work that follows.

A mask becomes `nonzero`, which the host runs in numpy, and then an ordinary gather.
"""

from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.fx import Node

from vulkan_backend.compat import sizes
from vulkan_backend.fx import nodes

aten = torch.ops.aten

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
    return (
        {aten.index.Tensor: _index, aten.masked_select.default: _select} if picks or selects else {}
    )


def bound_new_size(node: Node) -> None:
    """Give a size the bound that its operator's fake kernel leaves out."""
    if nodes.operator_name(node) in _SELECTS_ROWS and not sizes.is_static(
        count := nodes.example(node).shape[0]
    ):
        upper = sizes.bounds(nodes.example(node.args[0]).shape[0])[1]
        if upper is not None:
            sizes.bound_from_above(count, upper)


def _is_mask(index: Any) -> bool:
    return index is not None and index.dtype in (torch.bool, torch.uint8)


def _has_mask(indices: Any) -> bool:
    return any(map(_is_mask, indices))


def _index(x: Tensor, indices: list[Any]) -> Any:
    if not _has_mask(indices) or any(_is_mask(index) and not index.dim() for index in indices):
        return NotImplemented
    places = [i.nonzero().unbind(1) if _is_mask(i) else [i] for i in indices]
    return aten.index.Tensor(x, [index for each in places for index in each])


def _select(x: Tensor, mask: Tensor) -> Any:
    x, mask = torch.broadcast_tensors(x, mask)
    return _index(x, [mask])
