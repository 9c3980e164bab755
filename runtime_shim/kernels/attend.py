"""Attention whose cost follows the filled part of a cache; see attend.comp."""

from typing import Any

from runtime_shim.kernels.elementwise import copy_of
from runtime_shim.kernels.matrix import in_memory_as_float32
from runtime_shim.kernels.splitting import Operands, shared_cuts, split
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
    floats = min(_MAX_PARTIALS, planner.limits.max_binding_bytes // 16)
    most = planner.limits.max_work // (4 * keys)
    most = most if lanes else min(most, floats // parts)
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
        planner.dispatch("attend_lanes", 8 * count, axes, piece, workgroup=8, count=count, **shared)
        return
    operands = {**piece, "partial": planner.empty((count, parts, depth + 2), F32)}
    threads = count * parts
    planner.dispatch("attend", threads, axes, operands, count=threads, parts=parts, **shared)
    axes, threads = merged_axes(rows, walked[-1:]), count * depth
    sizes: dict[str, Any] = {"count": threads, "parts": parts, "depth": depth, "RANK": len(axes)}
    planner.dispatch("attend_merge", threads, axes, operands, **sizes)
