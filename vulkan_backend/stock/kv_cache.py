"""Finds attention over a cache that the C++ runtime can keep itself.

Its `sdpa_with_kv_cache` writes the new keys and values from a start position on, and reads no slot
past them. In any other form, each step reads and rewrites the whole cache.
"""

from dataclasses import replace

import torch

from serialization.stock.rules import HEAD_STEP
from vulkan_backend.ir.graph import IrCall, IrGraph, IrState, IrTensor
from vulkan_backend.ir.paging import chunks
from vulkan_backend.passes.attention import cache_positions
from vulkan_backend.passes.attention.editor import Editor, sizes_of
from vulkan_backend.passes.attention.masks import MaskReader
from vulkan_backend.passes.attention.spelled_out import Attention, spelled_out
from vulkan_backend.passes.attention.views import unchanged, without_repeated_heads
from vulkan_backend.passes.cleanup import remove_dead_code, remove_identities
from vulkan_backend.passes.half import cache_write

WITH_CACHE = "stock.attention.default"
"""Exists only until the graph is legalised. Its base name gives it the traits of attention."""


def use_own_caches(graph: IrGraph) -> None:
    """This must run before folding, which would turn a mask's arithmetic into a constant."""
    if not graph.states:
        return
    remove_identities(graph)
    remove_dead_code(graph)
    editor, replaced = Editor(graph), set[IrState]()
    masks, states = MaskReader(editor), {state.update: state for state in graph.states}
    for call in editor.visit():
        found = _attention(editor, call)
        if not (found and found.mask and {found.key, found.value} <= states.keys()):
            continue
        # A query always sees its own key here.
        found = replace(found, nan_if_unseen=False)
        assert found.mask
        positions = cache_positions(editor, found, masks.visibility(found.mask, found.key))
        first = positions and _first_position(editor, graph, positions)
        pair = states[found.key], states[found.value]
        key, value = (positions and _written(editor, state, positions) for state in pair)
        if first and key and value and _suits(found.query, key, value):
            call.name, call.evaluate, call.origins = WITH_CACHE, None, found.origins or call.origins
            call.args = {"query": found.query, "key": key, "value": value, "positions": first}
            call.args |= {"slots": found.key.shape[2], "scale": found.scale}
            replaced.update(pair)
    remove_dead_code(graph)
    users, producers = graph.users(), graph.producers()
    for state in replaced:
        assert state.update
        if users[state.update] == [None] and users[state.value] == [producers[state.update]]:
            graph.states.remove(state)
    remove_dead_code(graph)


def _attention(editor: Editor, call: IrCall) -> Attention | None:
    args = call.args
    if call.name != "aten.scaled_dot_product_attention.default":
        return spelled_out(editor, call)
    if args["is_causal"]:
        return None
    key, value = without_repeated_heads(editor, args["key"], args["value"])
    return Attention(args["query"], key, value, args["attn_mask"], args["scale"])


def _first_position(editor: Editor, graph: IrGraph, positions: IrTensor) -> IrTensor | None:
    """The input `x`, if the positions are `x[0] + arange(n)`. C++ can read a size only there."""
    total = editor.producer(positions, "aten.add.Tensor")
    if total is None or total.args["alpha"] != 1:
        return None
    terms = total.args["self"], total.args["other"]
    for first, steps in terms, terms[::-1]:
        picked = editor.producer(first, "aten.select_copy.int")
        counted = editor.producer(steps, "aten.arange.start_step")
        if picked and counted and (counted.args["start"], counted.args["step"]) == (0, 1):
            source: IrTensor = picked.args["self"]
            is_plain = len(source.shape) == 1 and source.dtype in (torch.int32, torch.int64)
            if is_plain and source in graph.inputs and picked.args["index"] == 0:
                return source
    return None


def _written(editor: Editor, state: IrState, positions: IrTensor) -> IrTensor | None:
    """What is written to the buffer at these positions, if it starts empty and gets no more."""
    write = cache_write(state, editor.producer(state.update))
    if write is None:
        return None
    *whole, places = write.args["indices"]
    if whole != [None, None] or unchanged(editor, places) is not positions:
        return None
    batch, heads, _, depth = sizes_of(state.value)
    values: IrTensor = write.args["values"]
    assert state.initial.constant
    fits = sizes_of(values) == [batch, heads, *sizes_of(positions), depth]
    return (
        values if fits and not any(map(torch.any, chunks(state.initial.constant.load()))) else None
    )


def _suits(query: IrTensor, key: IrTensor, value: IrTensor) -> bool:
    is_float32 = query.dtype == key.dtype == value.dtype == torch.float32
    is_whole = query.shape[0] == 1 and query.shape[3] % HEAD_STEP == 0
    return is_float32 and is_whole and set(query.dynamic) <= {2}
