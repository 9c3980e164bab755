"""The matrix product behind linear layers, convolutions and attention; see gemm_operands.glsl."""

import math
from dataclasses import dataclass

from runtime_shim.free_list import round_up
from runtime_shim.kernels.elementwise import copy_into, copy_of
from runtime_shim.kernels.epilogue import NO_EPILOGUE, Activation, Epilogue
from runtime_shim.kernels.matrix import Matrix, in_memory_as_float32
from runtime_shim.kernels.splitting import Cut, Operands, split
from runtime_shim.planner import MAX_WORK, Planner, as_float32
from runtime_shim.tensor import F32, Axis, Tensor, merged_axes
from runtime_shim.weights.packing import PANEL
from runtime_shim.weights.weight import Weight
from serialization.errors import UnsupportedError

_NO_ACTIVATION = Activation("clamp")


@dataclass(frozen=True)
class Form:
    """How the axes of `a` divide: batch..., rows..., taps..., k, and if depthwise, channels."""

    batch_rank: int = 0
    tap_rank: int = 0
    depthwise: bool = False


@dataclass(frozen=True)
class Variant:
    shader: str
    tile: int
    """Rows to a thread."""
    step: int
    """The most values of k in one unrolled step."""
    threads: int
    """To a tile of one panel."""
    workgroup: int = 64
    team: int = 1


def _variant(planner: Planner, rows: int) -> Variant:
    if planner.limits.lanes:
        return Variant("gemm_lanes", 1 if rows == 1 else 6, 32, 8, workgroup=8)
    if rows > 1:
        return Variant("gemm", 8, 8, 4)
    return Variant("gemm", 1, 8, 64, team=16) if planner.limits.gpu else Variant("gemm", 1, 16, 4)


def gemm(
    planner: Planner,
    result: Tensor,
    a: Tensor,
    b: Matrix,
    bias: Tensor | None = None,
    epilogue: Epilogue = NO_EPILOGUE,
    form: Form = Form(),  # noqa: B008
) -> Tensor:
    """Fill `result`, [batch..., rows..., columns] with neighbouring columns, and return the
    finished product, which is another tensor if the epilogue could not be fused."""
    outer, batch_rank, columns = result.rank - 1, form.batch_rank, result.shape[-1]
    summed = a.shape[outer : a.rank - form.depthwise]
    per_word = 32 // b.data.storage.encoding.bits
    if (
        a.shape[:outer] != result.shape[:outer]
        or len(summed) != form.tap_rank + 1
        or b.data.shape[:-1] != (*result.shape[:batch_rank], columns)
        or b.data.shape[-1] != math.prod(summed[:-1]) * round_up(summed[-1], per_word)
    ):
        raise ValueError(f"shapes {a.shape} and {b.data.shape} cannot be multiplied")
    if 0 in summed:
        return epilogue.apply(planner, copy_into(planner, result, bias or 0))
    if not epilogue.suits(result):
        return epilogue.apply(planner, gemm(planner, result, a, b, bias, NO_EPILOGUE, form))
    if not in_memory_as_float32(a) or (a.strides[-1] != 1 and a.shape[-1] > 1):
        a = copy_of(planner, a, F32)

    given = {"result": result, "a": a, "b": b.data, "residual": epilogue.residual}
    given["bias"] = bias and bias.expand(b.data.shape[:-1])
    given["scales"] = b.scales
    operands = {name: tensor for name, tensor in given.items() if tensor is not None}
    by_row = ("result", "a", "residual")
    by_column = {"result": outer, "residual": outer, "b": batch_rank, "bias": batch_rank}
    by_column |= {"scales": 1} | ({"a": a.rank - 1} if form.depthwise else {})
    cuts = [dict.fromkeys((*by_row, "b", "bias"), axis) for axis in range(batch_rank)]
    cuts += [dict.fromkeys(by_row, axis) for axis in range(batch_rank, outer)]
    present = [
        Cut({name: axis for name, axis in axes.items() if name in operands}, granule)
        for axes, granule in [*((axes, 1) for axes in cuts), (by_column, PANEL)]
    ]
    # One variant for all pieces, so that a memory budget does not change the order of any sum.
    variant = _variant(planner, math.prod(result.shape[batch_rank:outer]))
    most = MAX_WORK // (2 * math.prod(summed))
    for piece in split(planner, operands, present, most):
        _dispatch(planner, piece, b.group, epilogue.activation or _NO_ACTIVATION, form, variant)
    return result


def _step(run: int, most: int, b: Tensor, group: int) -> tuple[int, bool]:
    """How many values of k to unroll, and whether some are left over."""
    if not isinstance(b.storage, Weight):
        return min(most, 16), True  # k may be a dynamic size, which must not need a new pipeline.
    if run <= most and not 0 < group < run:
        return run, False
    unit = max(4, 32 // b.storage.encoding.bits)
    steps = [s for s in range(most, unit - 1, -unit) if not 0 < group < run or group % s == 0]
    if not steps:
        raise UnsupportedError(f"quantisation groups of {group} are not a multiple of {unit}")
    even = [step for step in steps if run % step == 0 and step >= most // 4]
    return (even[0], False) if even else (steps[0], True)


def _whole_panels(x: Tensor) -> Tensor:
    """Kernels read all 16 columns of the last panel."""
    return x.view((*x.shape[:-1], round_up(x.shape[-1], PANEL)), x.strides)


def _dispatch(
    planner: Planner, piece: Operands, group: int, act: Activation, form: Form, variant: Variant
) -> None:
    operands = dict(piece)
    result, a, b = piece["result"], piece["a"], piece["b"]
    batch_rank, outer, columns = form.batch_rank, result.rank - 1, result.shape[-1]
    k_axis = outer + form.tap_rank
    run, pitch = a.shape[k_axis], a.strides[k_axis] if form.depthwise else 1
    per_word = 32 // b.storage.encoding.bits
    panels, run_words = round_up(columns, PANEL) // PANEL, round_up(run, per_word) // per_word
    operands["b"] = b.with_axis(batch_rank, [panels * PANEL], [b.strides[batch_rank]])
    if form.depthwise:
        operands["a"] = _whole_panels(a)
    if scales := piece.get("scales"):
        operands["scales"] = _whole_panels(scales)

    def axes_of(start: int, end: int, *tensors: Tensor | None) -> list[Axis]:
        strides = [t.strides[start:end] if t else [0] * (end - start) for t in tensors]
        return merged_axes(result.shape[start:end], strides)

    batch_axes = axes_of(0, batch_rank, result, a, b, piece.get("bias"))
    row_axes = axes_of(batch_rank, outer, result, a) or [(1, ())]
    taps = a.shape[outer:k_axis]
    tap_words = [PANEL * run_words * math.prod(taps[i + 1 :]) for i in range(len(taps))]
    tap_axes = merged_axes(taps, [[0] * len(taps), a.strides[outer:k_axis], tap_words])
    step, tail = _step(run, variant.step, b, group)
    step_axis = max(run // step, 1), (step, step * pitch, step // per_word * PANEL)
    rows, tap_count = math.prod(result.shape[batch_rank:outer]), math.prod(taps)
    tiles = -(-rows // variant.tile)
    units = math.prod(result.shape[:batch_rank]) * tiles * panels
    constants = {}
    if variant.shader == "gemm":
        walked = [strides[1] for _, strides in batch_axes + row_axes + tap_axes if strides]
        aligned = not tail and all(n % 4 == 0 for n in (a.offset, step, *walked))
        constants = {"ALIGNED": aligned, "TEAM": variant.team}

    # A sum too long for one shader's loops is added up over several dispatches.
    total, budget = tap_count * (run // step), planner.limits.max_loop // 2
    if tail and tap_count * (run % step + 1) > budget:
        raise UnsupportedError(f"a kernel of {tap_count:,} positions is too large for this device")
    starts = range(0, max(total, 1), budget)
    for first in starts:
        final = first == starts[-1]
        if not final:
            operands["result"] = _float32_like(planner, result)
        given = {name: t for name, t in operands.items() if final or name != "bias"}
        last = act if final else _NO_ACTIVATION
        planner.dispatch(
            variant.shader,
            units * variant.threads,
            [*batch_axes, *row_axes, *tap_axes, step_axis],
            workgroup=variant.workgroup,
            work=2 * result.count * tap_count * run // len(starts),
            units=units,
            rows=rows,
            columns=columns,
            tiles=tiles,
            panels=panels,
            panel_words=PANEL * tap_count * run_words,
            first_step=first,
            last_step=min(first + budget, total),
            taps=tap_count if final else 0,
            tail_start=run // step * step,
            run=run,
            pitch=pitch,
            bias_stride=piece["bias"].strides[-1] if "bias" in piece else 0,
            scale_stride=scales.strides[0] if scales else 0,
            low=as_float32(last.low),
            high=as_float32(last.high),
            BATCH_RANK=len(batch_axes),
            ROW_RANK=len(row_axes),
            TAP_RANK=len(tap_axes),
            STEP=step,
            TAIL=tail,
            TILE=variant.tile,
            DEPTHWISE=form.depthwise,
            GROUP=group,
            ACTIVATION=last.op,
            **constants,
            has_residual=int("residual" in given),
            **{"residual": given["result"], **given},
        )
        operands["residual"], operands["result"] = operands["result"], result


def _float32_like(planner: Planner, x: Tensor) -> Tensor:
    low, high = x.span()
    return planner.empty([high - low], F32).view(x.shape, x.strides, x.offset - low)
