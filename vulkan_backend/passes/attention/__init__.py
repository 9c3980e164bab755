"""Say what attention means, so that the runtime stores neither its scores nor its mask.

This must run before folding, which would turn a mask's arithmetic into a constant.
"""

from typing import Any

from vulkan_backend.ir.graph import IrCall, IrGraph, IrTensor
from vulkan_backend.passes.attention.editor import Editor
from vulkan_backend.passes.attention.masks import MaskReader, Visibility
from vulkan_backend.passes.attention.spelled_out import Attention, spelled_out
from vulkan_backend.passes.attention.views import source_axes, without_repeated_heads


def fuse_attention(graph: IrGraph) -> None:
    editor = Editor(graph)
    masks = MaskReader(editor)
    for call in editor.visit():
        args = call.args
        if call.name == "aten.scaled_dot_product_attention.default":
            key, value = without_repeated_heads(editor, args["key"], args["value"])
            if key is not args["key"]:
                call.args = args | {"key": key, "value": value, "enable_gqa": True}
            if args["attn_mask"] is None or args["is_causal"]:
                continue
            seen = masks.visibility(args["attn_mask"], key)
            if seen.first or seen.last:
                found = Attention(args["query"], key, value, args["attn_mask"], args["scale"])
                _rewrite(editor, call, found, seen)
        elif spelled := spelled_out(editor, call):
            mask = spelled.mask
            call.origins = spelled.origins
            seen = masks.visibility(mask, spelled.key) if mask else Visibility()
            _rewrite(editor, call, spelled, seen)


def _rewrite(editor: Editor, call: IrCall, found: Attention, seen: Visibility) -> None:
    args: dict[str, Any] = {"query": found.query, "key": found.key, "value": found.value}
    if positions := cache_positions(editor, found, seen):
        call.name = "vkpte.cached_attention.default"
        args |= {"positions": positions, "scale": found.scale}
    else:
        call.name = "vkpte.attention.default"
        args |= {"bias": seen.bias, "scale": found.scale, "first": seen.first, "last": seen.last}
        args |= {"sink": found.sink, "cap": found.cap, "nan_if_unseen": found.nan_if_unseen}
    call.args, call.evaluate = args, None


def cache_positions(editor: Editor, found: Attention, seen: Visibility) -> IrTensor | None:
    """Each query's last slot, if that is all there is to say of attention over a cache."""
    query, key, last = found.query, found.key, seen.last
    if not last or any((seen.bias, seen.first, found.sink, found.cap, found.nan_if_unseen)):
        return None
    if len(query.shape) != 4 or key.shape != found.value.shape or key.dynamic or not key.numel:
        return None
    if len(key.shape) != 4 or query.shape[0] != key.shape[0] or query.shape[1] % key.shape[1]:
        return None
    if last.shape[-2:] != (query.shape[2], 1) or last.numel != query.shape[2]:
        return None
    while (view := editor.producer(last)) and len(last.shape) > 1 and source_axes(view):
        last = view.args["self"]
    return last if last.shape == query.shape[2:3] else None
