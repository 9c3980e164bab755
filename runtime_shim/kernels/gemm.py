"""The matrix product behind linear layers, convolutions and attention; see gemm_operands.glsl."""

import math
from dataclasses import dataclass
from typing import Any

from runtime_shim.kernels.elementwise import copy_into, copy_of
from runtime_shim.kernels.epilogue import NO_EPILOGUE, Activation, Epilogue
from runtime_shim.kernels.matrix import Matrix, in_memory_as_float32
from runtime_shim.kernels.splitting import Cut, Operands, split
from runtime_shim.kernels.variants import Problem, Variant
from runtime_shim.planning.planner import Planner, as_float32
from runtime_shim.tensor import F16, F32, Axis, Tensor, merged_axes
from runtime_shim.weights.packing import PANEL
from serialization.errors import UnsupportedError
from serialization.rounding import round_up

_NO_ACTIVATION = Activation("clamp")
_BINDINGS = 7  # Six operands and the status word.


@dataclass(frozen=True)
class Form:
    """How the axes of `a` divide: batch..., rows..., taps..., k, and if depthwise, channels."""

    batch_rank: int = 0
    tap_rank: int = 0
    depthwise: bool = False


@dataclass(frozen=True)
class Product:
    """A checked product. The operands have their names in gemm_operands.glsl."""

    operands: Operands
    form: Form
    group: int
    varies: bool
    activation: Activation


def gemm(
    planner: Planner,
    result: Tensor,
    a: Tensor,
    b: Matrix,
    bias: Tensor | None = None,
    epilogue: Epilogue = NO_EPILOGUE,
    form: Form = Form(),
) -> Tensor:
    """Fill `result`, [batch..., rows..., columns] with neighbouring columns, and return the
    finished product, which is another tensor if the epilogue could not be fused."""
    outer, batch_rank, columns = result.rank - 1, form.batch_rank, result.shape[-1]
    summed = a.shape[outer : a.rank - form.depthwise]
    per_word = b.data.storage.encoding.per_word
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
    if planner.checks_halves and result.dtype == F16 and planner.limits.max_bindings < _BINDINGS:
        # No binding is left for the status word, so a copy narrows and checks the result.
        wide = gemm(planner, _float32_like(planner, result), a, b, bias, epilogue, form)
        return copy_into(planner, result, wide)
    halves = a.dtype == result.dtype == F16
    if not in_memory_as_float32(a) or (a.strides[-1] != 1 and a.shape[-1] > 1):
        a = copy_of(planner, a, F32)

    given = {"result": result, "a": a, "b": b.data, "residual": epilogue.residual}
    given["bias"] = bias and bias.expand(b.data.shape[:-1])
    given["scales"] = b.scales
    operands = {name: tensor for name, tensor in given.items() if tensor is not None}
    product = Product(operands, form, b.group, b.varies, epilogue.activation or _NO_ACTIVATION)
    weights = b.data.storage.encoding
    problem = Problem(
        math.prod(result.shape[:batch_rank]),
        math.prod(result.shape[batch_rank:outer]),
        columns,
        math.prod(summed),
        weights.name.lower(),
        halves and weights == F16,
        form.depthwise,
    )
    planner.products[problem] = product
    multiply(planner, product, problem.choose(planner.limits, planner.tuned.get(str(problem))))
    return result


def multiply(planner: Planner, product: Product, variant: Variant) -> None:
    """One variant serves all pieces, so that a memory budget changes the order of no sum."""
    operands, form = product.operands, product.form
    a, batch_rank, outer = operands["a"], form.batch_rank, operands["result"].rank - 1
    by_row = ("result", "a", "residual")
    by_column = {"result": outer, "residual": outer, "b": batch_rank, "bias": batch_rank}
    by_column |= {"scales": 1} | ({"a": a.rank - 1} if form.depthwise else {})
    cuts = [Cut(dict.fromkeys((*by_row, "b", "bias"), axis)) for axis in range(batch_rank)]
    cuts += [Cut(dict.fromkeys(by_row, axis)) for axis in range(batch_rank, outer)]
    most = planner.limits.max_work // (2 * operands["b"].shape[-1])
    for piece in split(planner, operands, [*cuts, Cut(by_column, PANEL)], most):
        _dispatch(planner, piece, product, variant)


def _step(run: int, most: int, product: Product) -> tuple[int, bool]:
    """How many values of k to unroll, and whether some are left over."""
    group, b = product.group, product.operands["b"]
    if product.varies:
        return min(most, 16), True  # A new length must not need a new pipeline.
    if run <= most and not 0 < group < run:
        return run, False
    unit = max(4, b.storage.encoding.per_word)
    steps = [s for s in range(most, unit - 1, -unit) if not 0 < group < run or group % s == 0]
    if not steps:
        raise UnsupportedError(f"quantisation groups of {group} are not a multiple of {unit}")
    even = [step for step in steps if run % step == 0 and step >= most // 4]
    return (even[0], False) if even else (steps[0], True)


def _whole_panels(x: Tensor) -> Tensor:
    """Kernels read all 16 columns of the last panel."""
    return x.view((*x.shape[:-1], round_up(x.shape[-1], PANEL)), x.strides)


def _dispatch(planner: Planner, piece: Operands, product: Product, variant: Variant) -> None:
    operands, form = dict(piece), product.form
    result, a, b = piece["result"], piece["a"], piece["b"]
    batch_rank, outer, columns = form.batch_rank, result.rank - 1, result.shape[-1]
    k_axis = outer + form.tap_rank
    run, pitch = a.shape[k_axis], a.strides[k_axis] if form.depthwise else 1
    per_word = b.storage.encoding.per_word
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
    step, tail = _step(run, variant.step, product)
    step_axis = max(run // step, 1), (step, step * pitch, step // per_word * PANEL)
    rows, tap_count = math.prod(result.shape[batch_rank:outer]), math.prod(taps)
    tiles = -(-rows // variant.tile)
    units = math.prod(result.shape[:batch_rank]) * tiles * -(-panels // variant.panels)
    walked = [strides[1] for _, strides in batch_axes + row_axes + tap_axes if strides]
    aligned = not tail and all(n % 4 == 0 for n in (a.offset, step, *walked))
    constants: dict[str, Any] = dict(variant.constants(planner.limits, aligned))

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
        last = product.activation if final else _NO_ACTIVATION
        planner.dispatch(
            variant.shader,
            units * variant.threads,
            [*batch_axes, *row_axes, *tap_axes, step_axis],
            {"residual": given["result"], **given},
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
            GROUP=product.group,
            ACTIVATION=last.op,
            **constants,
            has_residual=int("residual" in given),
            only_clamps=int(last.op == _NO_ACTIVATION.op),
        )
        operands["residual"], operands["result"] = operands["result"], result


def _float32_like(planner: Planner, x: Tensor) -> Tensor:
    low, high = x.span()
    return planner.empty([high - low], F32).view(x.shape, x.strides, x.offset - low)
