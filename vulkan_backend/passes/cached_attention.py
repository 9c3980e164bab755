"""Recognise attention over a cache, whose mask is `arange(S) <= positions[:, None]`."""

from collections.abc import Mapping
from typing import Any

import torch

from vulkan_backend.ir.graph import IrCall, IrGraph, IrTensor


def fuse_cached_attention(graph: IrGraph) -> None:
    """The fused kernel skips the slots past each position. This must run before folding."""
    producers = graph.producers()
    for call in graph.calls:
        if call.name != "aten.scaled_dot_product_attention.default" or call.args["is_causal"]:
            continue
        query, key, value = (call.args[name] for name in ("query", "key", "value"))
        if len(query.shape) != 4 or len(key.shape) != 4 or key.shape != value.shape or key.dynamic:
            continue
        if query.shape[0] != key.shape[0] or not key.numel or query.shape[1] % key.shape[1]:
            continue
        positions = _positions(call.args["attn_mask"], key.shape[2], producers)
        if positions is not None and positions.shape == query.shape[2:3]:
            call.name, call.evaluate = "vkpte.cached_attention.default", None
            call.args = {
                "query": query,
                "key": key,
                "value": value,
                "positions": positions,
                "scale": call.args["scale"],
            }


def _positions(mask: Any, slots: int, producers: Mapping[Any, IrCall]) -> IrTensor | None:
    compare = producers.get(mask)
    if compare is None or compare.name != "aten.le.Tensor":
        return None
    steps, column = producers.get(compare.args["self"]), producers.get(compare.args["other"])
    if steps is None or steps.name != "aten.arange.start_step":
        return None
    if [steps.args[name] for name in ("start", "end", "step")] != [0, slots, 1]:
        return None
    if column is None or column.name != "aten.unsqueeze_copy.default":
        return None
    positions = column.args["self"]
    is_column = len(positions.shape) == 1 and column.args["dim"] in (1, -1)
    return positions if is_column and positions.dtype in (torch.int32, torch.int64) else None
