"""Attention for CPU drivers, which emulate shared memory and barriers at a high price.

attention_terms.py describes the operands.
"""

from runtime_shim.compiler.kernels.attention_terms import (
    MODIFIERS,
    SHARED,
    Scoring,
    row_axes,
    row_cuts,
    with_rows,
    within_bindings,
)
from runtime_shim.compiler.kernels.gemm import Form, gemm
from runtime_shim.compiler.kernels.matrix import Matrix, in_memory_as_float32, repacked
from runtime_shim.compiler.kernels.splitting import Operands, shared_cuts, split
from runtime_shim.compiler.planner import Planner
from runtime_shim.compiler.tensor import F16, F32, Tensor, merged_axes

_MAX_SCORES = 1 << 20  # Held at once, so that memory does not grow with the square of the length.
_FEW_QUERIES, _MANY_KEYS = 4, 64  # Then packing the keys costs more than all of flash attention.


def suits_products(planner: Planner, operands: Operands) -> bool:
    keys, bias = operands["key"].shape[-2], operands.get("bias")
    if planner.limits.gpu or (operands["query"].shape[-2] <= _FEW_QUERIES and keys >= _MANY_KEYS):
        return False
    # One thread walks a row of scores twice, through one binding.
    if 2 * keys > planner.limits.max_loop or 8 * keys > planner.limits.max_binding_bytes:
        return False
    return bias is None or planner.fits(bias.view([keys], bias.strides[-1:]))


def attend_by_products(planner: Planner, operands: Operands, scoring: Scoring) -> None:
    """Two matrix products around a softmax, for some of the rows at a time."""
    keys, form = operands["key"].shape[-2], Form(batch_rank=operands["key"].rank - 2)
    modifiers = within_bindings(planner, {n: t for n, t in operands.items() if n in MODIFIERS})
    panels = {
        "key": repacked(planner, operands["key"], form.batch_rank).data,
        "value": repacked(planner, operands["value"].move(-1, -2), form.batch_rank).data,
    }
    operands = with_rows({**operands, **modifiers, **panels})
    # The products split themselves to fit bindings, so only the number of scores matters here.
    for piece in split(planner, operands, row_cuts(operands), _MAX_SCORES // keys, fitting=False):
        scores = planner.empty((*piece["rows"].shape, keys), F32)
        gemm(planner, scores, piece["query"], Matrix(piece["key"], varies=True), form=form)
        _weigh(planner, {"result": scores} | {name: piece[name] for name in modifiers}, scoring)
        gemm(planner, piece["result"], scores, Matrix(piece["value"], varies=True), form=form)


def _weigh(planner: Planner, operands: Operands, scoring: Scoring) -> None:
    for piece in split(planner, operands, row_cuts(operands)):
        scores, axes = piece["result"], row_axes(piece)
        count = scores.count // scores.shape[-1]
        planner.launch(
            "attend_weights",
            count,
            axes,
            piece,
            work=32 * scores.count,
            count=count,
            keys=scores.shape[-1],
            key_start=0,
            bias_stride=piece["bias"].strides[-1] if "bias" in piece else 0,
            RANK=len(axes) // 2,
            **scoring.arguments,
        )


def suits_lanes(planner: Planner, operands: Operands, scoring: Scoring) -> bool:
    query, key, value = (operands[name] for name in ("query", *SHARED))
    return (
        planner.limits.lanes
        and operands.keys() & MODIFIERS == {"last"}
        and scoring == Scoring(scoring.scale)
        and key.shape == value.shape
        and key.strided_as(value.strides)
        and key.shape[-1] in range(8, 257, 8)  # A workgroup holds a whole head in registers.
        and key.shape[-2] <= 8 * planner.limits.max_loop
        and in_memory_as_float32(query)
        and key.storage.encoding == value.storage.encoding in (F32, F16)
        and all(map(_loads_as_vectors, (query, key, value)))
        and all(planner.fits(t.view(t.shape[-2:], t.strides[-2:])) for t in (key, value))
    )


def _loads_as_vectors(x: Tensor) -> bool:
    starts = x.offset, *x.strides[:-1]
    return x.strides[-1] == 1 and all(n * x.storage.bits % 128 == 0 for n in starts)


def attend_in_lanes(planner: Planner, operands: Operands, scale: float) -> None:
    """See attend_lanes.comp."""
    rows, (keys, depth) = operands["last"].shape, operands["key"].shape[-2:]
    by_row = {
        "position": operands["last"],
        **{name: operands[name] for name in ("result", "query")},
        **{n: operands[n].unsqueeze(-3).unsqueeze(-3).expand((*rows, keys, depth)) for n in SHARED},
    }
    most = planner.limits.max_work // (4 * keys * depth)
    for piece in split(planner, by_row, shared_cuts(list(by_row), len(rows)), most):
        count = piece["position"].count
        walked = [piece[n].strides[: len(rows)] for n in ("query", "key", "position", "result")]
        axes = merged_axes(piece["position"].shape, walked)
        axes += [(1, (0, 0, 0, 0))] * (3 - len(axes))  # One pipeline serves prompts and steps.
        planner.launch(
            "attend_lanes",
            8 * count,
            axes,
            piece,
            workgroup=8,
            work=4 * count * keys * depth,
            count=count,
            keys=keys,
            key_stride=piece["key"].strides[-2],
            scale=scale,
            DEPTH=depth,
            RANK=len(axes),
        )
