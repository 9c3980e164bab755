"""Compute at export what depends only on constants, unless that would make the file larger."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch

from serialization.errors import ExportError, first_line
from vulkan_backend.ir.constant import SMALL_BYTES, Constant
from vulkan_backend.ir.graph import IrCall, IrGraph, IrTensor, Value, is_constant, map_values

# Computing a large folded constant holds all of its steps in memory, so their number is limited.
_MAX_DEPTH = 8

Users = Mapping[Value, Sequence[IrCall | None]]


def fold_constants(graph: IrGraph) -> None:
    users = graph.users()
    known = _stored_bytes(computable(graph), users)
    kept = []
    for call in graph.calls:
        if call in known and all(map(is_constant, call.inputs())) and _pays(call, users, known):
            fold(call)
        else:
            kept.append(call)
    graph.calls = kept


def computable(graph: IrGraph) -> list[IrCall]:
    calls = []
    values: set[Value] = set()
    for call in graph.calls:
        if call.evaluate and all(is_constant(v) or v in values for v in call.inputs()):
            calls.append(call)
            values.update(call.outputs)
    return calls


def _stored_bytes(calls: list[IrCall], users: Users) -> dict[IrCall | None, int]:
    """The large data that folding each call leaves in the file: none if it is only reduced."""
    stored: dict[IrCall | None, int] = {}
    for call in reversed(calls):
        size = _result_bytes(call)
        reduced = all(stored.get(user) == 0 for output in call.outputs for user in users[output])
        stored[call] = 0 if size <= SMALL_BYTES or reduced else size
    return stored


def _result_bytes(call: IrCall) -> int:
    return sum(output.nbytes for output in call.outputs)


def _pays(call: IrCall, users: Users, known: Mapping[IrCall | None, int]) -> bool:
    size = _result_bytes(call)
    if size <= SMALL_BYTES:
        return True
    sources: list[Any] = list(dict.fromkeys(call.inputs()))
    if size > sum(source.nbytes for source in sources):
        return False
    for source in (source for source in sources if source.nbytes > SMALL_BYTES):
        if source.constant.depth >= _MAX_DEPTH:
            return False
        # Fold only if the result replaces the large weight, so that the file does not hold both.
        if not all(user in known for user in users[source]):
            return False
        large = [known[user] for user in users[source] if known[user]]
        if len(large) > 1 and sum(large) > source.nbytes:
            return False
    return True


def fold(call: IrCall) -> None:
    sources: list[Any] = list(dict.fromkeys(call.inputs()))
    for index, output in enumerate(call.outputs):
        recipe = partial(_evaluate, call, call.args, sources, index)
        constant = Constant.derive(recipe, [source.constant for source in sources])
        if output.nbytes <= SMALL_BYTES:
            # Cloned so that a small view does not keep a large temporary alive.
            constant = Constant.of(constant.load().clone(), constant.names, constant.tag)
        output.constant = constant


def _evaluate(
    call: IrCall,
    args: Mapping[str, Any],
    sources: Sequence[IrTensor],
    index: int,
    *tensors: torch.Tensor,
) -> torch.Tensor:
    assert call.evaluate is not None
    real = dict(zip(sources, tensors, strict=True))
    try:
        result = call.evaluate(map_values(args, real.__getitem__))
    except (RuntimeError, IndexError) as error:
        raise ExportError(
            f"{call.name} in {call.origins[0]} fails on its constant inputs: {first_line(error)}"
        ) from error
    return result[index] if call.returns_list else result
