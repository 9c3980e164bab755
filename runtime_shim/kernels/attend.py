"""Attention whose cost follows the filled part of a cache; see attend.comp."""

from typing import Any

from runtime_shim.kernels.elementwise import copy_of
from runtime_shim.kernels.matrix import in_memory_as_float32
from runtime_shim.kernels.splitting import Operands, shared_cuts, split
from runtime_shim.planning.launch import WORKGROUP
from runtime_shim.planning.planner import Planner
from runtime_shim.tensor import F32, Tensor, merged_axes

_GPU_THREADS = 4096
_MAX_PARTIALS = 1 << 20


def attend(
    planner: Planner,
    result: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    position: Tensor,
    scale: float,
) -> None:
    """`result` and `query` are [rows..., depth], and `position` is [rows...].

    `key` and `value` are [rows..., keys, depth], with equal strides and neighbouring depth.
    """
    if query.strides[-1] != 1:
        query = copy_of(planner, query)
    (keys, depth), rank = key.shape[-2:], position.rank
    operands = {"result": result, "query": query, "key": key, "value": value, "position": position}
    lanes = (
        planner.limits.lanes
        and depth % 8 == 0
        and keys <= 8 * planner.limits.max_loop
        and all(map(_loads_as_vectors, (query, key, value)))
    )
    parts = 1
    if not lanes:
        spread = 64 if planner.limits.gpu and position.count < _GPU_THREADS // 8 else 8
        parts = max(spread, -(-keys * 2 * depth // planner.limits.max_loop))
        if parts <= WORKGROUP:
            parts = 1 << (parts - 1).bit_length()  # A whole team, which joins its own sums.
    floats = min(_MAX_PARTIALS, planner.limits.max_binding_bytes // 16)
    most = planner.limits.max_work // (4 * keys)
    if parts > WORKGROUP:
        most = min(most, floats // parts)
    for piece in split(planner, operands, shared_cuts(list(operands), rank), most):
        _dispatch(planner, piece, scale, 0 if lanes else parts)


def _loads_as_vectors(x: Tensor) -> bool:
    return in_memory_as_float32(x) and all(n % 4 == 0 for n in (x.offset, *x.strides[:-1]))


def _dispatch(planner: Planner, piece: Operands, scale: float, parts: int) -> None:
    key, rows = piece["key"], piece["position"].shape
    (keys, depth), count = key.shape[-2:], piece["position"].count
    walked = [piece[name].strides[: len(rows)] for name in ("query", "key", "position", "result")]
    axes = merged_axes(rows, walked)
    shared: dict[str, Any] = {"keys": keys, "key_stride": key.strides[-2], "scale": scale}
    shared |= {"work": 4 * count * keys * depth, "DEPTH": depth, "RANK": len(axes)}
    if not parts:
        planner.launch("attend_lanes", 8 * count, axes, piece, workgroup=8, count=count, **shared)
        return
    threads = count * parts
    shared |= {"count": threads, "parts": parts}
    if parts <= WORKGROUP:
        planner.launch("attend", threads, axes, piece, TEAM=parts, **shared)
        return
    inputs = {name: tensor for name, tensor in piece.items() if name != "result"}
    partial = planner.empty((count, parts, depth + 2), F32)
    planner.launch("attend", threads, axes, {**inputs, "partial": partial}, **shared)
    axes, threads = merged_axes(rows, walked[-1:]), count * depth
    sizes: dict[str, Any] = {"count": threads, "parts": parts, "depth": depth, "RANK": len(axes)}
    planner.launch(
        "attend_merge", threads, axes, {"result": piece["result"], "partial": partial}, **sizes
    )
