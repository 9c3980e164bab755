"""Store a decoder's keys and values as float16, whatever the precision of the rest."""

import torch

from serialization.operator_table import base_name
from serialization.vk.graph import CHECKS_HALVES
from vulkan_backend.ir.graph import IrCall, IrGraph, IrState
from vulkan_backend.passes.half import fits_half, store_as_half

_ATTENTION = "attention", "cached_attention", "scaled_dot_product_attention"


def cache_write(state: IrState, write: IrCall | None) -> IrCall | None:
    """`write`, the call that updates the buffer, if it only overwrites slots by index."""
    if write is None or write.name != "aten.index_put.default":
        return None
    return write if write.args["self"] is state.value and not write.args["accumulate"] else None


def caches(graph: IrGraph) -> list[IrState]:
    """The float32 buffers that are written by index, and then read only by attention."""
    producers, users = graph.producers(), graph.users()
    found = []
    for state in graph.states:
        write = cache_write(state, producers.get(state.update) if state.update else None)
        if not write or users[state.value] != [write]:
            continue
        readers = [user for user in users[write.output] if user]
        attends = all(
            base_name(user.name) in _ATTENTION
            and write.output in (user.args["key"], user.args["value"])
            for user in readers
        )
        if readers and attends and state.value.dtype == torch.float32:
            found.append(state)
    return found


def narrow_caches(graph: IrGraph) -> None:
    narrowed = [state for state in caches(graph) if fits_half(state.initial)]
    for state in narrowed:
        assert state.update
        state.initial.dtype = torch.float16
        store_as_half(state.value)
        store_as_half(state.update)
    if narrowed:
        graph.remarks.append(CHECKS_HALVES)
