"""The matrix product behind linear layers, convolutions and attention; see gemm_operands.glsl."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

from runtime_shim.device.limits import Limits
from runtime_shim.kernels.elementwise import copy_into, copy_of
from runtime_shim.kernels.matrix import Matrix, in_memory_as_float32
from runtime_shim.kernels.splitting import Cut, Operands, split
from runtime_shim.kernels.variants import Problem, Variant
from runtime_shim.planning.chain import Chain, in_registers, tensors_of
from runtime_shim.planning.launch import Launch
from runtime_shim.planning.planner import Planner
from runtime_shim.tensor import F16, F32, INT_MAX, Axis, Tensor, merged_axes
from runtime_shim.weights.packing import PANEL
from serialization.errors import UnsupportedError
from serialization.rounding import round_up

MAX_SIBLINGS = 3
OWN_OPERANDS = ("result", "b", "bias", "scales")
"""Those that each sibling has for itself."""

_UNBOUNDED = -math.inf, math.inf
_BINDINGS = 5  # The activations, three weights and the status word.


@dataclass(frozen=True)
class Form:
    """How the axes of `a` divide: batch..., rows..., taps..., k, and if depthwise, channels."""

    batch_rank: int = 0
    tap_rank: int = 0
    depthwise: bool = False


@dataclass(kw_only=True, eq=False)
class Product(Launch):
    """A matrix product. gemm_operands.glsl names its operands, and gives the formula."""

    form: Form
    group: int
    varies: bool
    variant: Variant
    """One serves all pieces, so that a memory budget changes the order of no sum."""
    adds_residual: bool = False
    bounds: tuple[float, float] = _UNBOUNDED
    chain: Chain = ()
    siblings: tuple["Product", ...] = ()
    """If it makes several products of one input, all of them."""

    @property
    def outputs(self) -> Sequence[str]:
        return "result", "result1", "result2"

    def is_one_pass(self, limits: Limits) -> bool:
        """Whether its sums are sure to be short enough for one dispatch."""
        return self.operands["b"].shape[-1] <= limits.max_loop // 2

    def split(self, planner: Planner) -> None:
        if self.siblings:
            _launch(planner, [each.operands for each in self.siblings], self)
            return
        operands = self.operands
        cuts = _cuts(self.form, operands["result"].rank - 1, operands["a"].rank)
        most = planner.limits.max_work // (2 * operands["b"].shape[-1])
        for piece in split(planner, operands, cuts, most):
            _launch(planner, [piece], self)


@cache
def _cuts(form: Form, outer: int, a_rank: int) -> Sequence[Cut]:
    """Along the batch, the rows and the columns. `outer` counts the result's axes but the last."""
    batch_rank, by_row = form.batch_rank, ("result", "a", "residual")
    by_column = {"result": outer, "residual": outer, "b": batch_rank, "bias": batch_rank}
    by_column |= {"scales": 1, "column": 0} | ({"a": a_rank - 1} if form.depthwise else {})
    return (
        *(Cut(dict.fromkeys((*by_row, "b", "bias"), axis)) for axis in range(batch_rank)),
        *(Cut(dict.fromkeys(by_row, axis)) for axis in range(batch_rank, outer)),
        Cut(by_column, PANEL),
    )


def with_stand_ins(operands: Operands) -> Operands:
    """An absent sibling gets the first one's operands, so that one pipeline serves any number."""
    absent = [number for number in range(1, MAX_SIBLINGS) if f"result{number}" not in operands]
    own = [name for name in OWN_OPERANDS if name in operands]
    return {**operands, **{f"{name}{n}": operands[name] for n in absent for name in own}}


def gemm(
    planner: Planner,
    result: Tensor,
    a: Tensor,
    b: Matrix,
    bias: Tensor | None = None,
    form: Form = Form(),
) -> Tensor:
    """Fill `result`, which is [batch..., rows..., columns] with neighbouring columns."""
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
        return copy_into(planner, result, bias or 0)
    limits = planner.limits
    if planner.call.checks_halves and result.dtype == F16 and limits.max_bindings < _BINDINGS:
        # No binding is left for the status word, so a copy narrows and checks the result.
        wide = gemm(planner, _float32_like(planner, result), a, b, bias, form)
        return copy_into(planner, result, wide)
    halves = a.dtype == result.dtype == F16
    if not in_memory_as_float32(a) or (a.strides[-1] != 1 and a.shape[-1] > 1):
        a = planner.once(partial(copy_of, planner, a, F32), a, "float32")
    if not result.count:
        return result

    given = {"result": result, "a": a, "b": b.data, "scales": b.scales}
    given["bias"] = bias and bias.expand(b.data.shape[:-1])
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
    product = planner.worklist.products[problem] = Product(
        operands={name: tensor for name, tensor in given.items() if tensor is not None},
        form=form,
        group=b.group,
        varies=b.varies,
        variant=problem.choose(limits, planner.tuned.get(str(problem)) if planner.tuned else None),
        **planner.origin,
    )
    planner.record(product)
    return result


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


def _as_read(piece: Operands, form: Form) -> dict[str, Tensor]:
    """The operands, widened to the whole panels that a kernel reads."""
    operands, b, at = dict(piece), piece["b"], form.batch_rank
    if b.shape[at] % PANEL == 0:
        return operands
    operands["b"] = b.with_axis(at, [round_up(b.shape[at], PANEL)], [b.strides[at]])
    for name in ("scales", "a") if form.depthwise else ("scales",):
        if name in piece:
            operands[name] = _whole_panels(piece[name])
    return operands


def _sibling_arguments(pieces: Sequence[Operands], product: Product) -> dict[str, Any]:
    """Each sibling's panels begin at a whole unit of work."""
    arguments, panels = {}, 0
    for number in range(MAX_SIBLINGS):
        suffix, piece = number or "", pieces[number] if number < len(pieces) else None
        columns = piece["result"].shape[-1] if piece else 0
        arguments[f"columns{suffix}"] = columns
        arguments[f"scale_stride{suffix}"] = (
            piece["scales"].strides[0] if piece and "scales" in piece else 0
        )
        if number:
            panels = round_up(panels, product.variant.panels) if piece else panels
            arguments[f"first_panel{number}"] = panels if piece else INT_MAX
            arguments[f"call{number}"] = product.siblings[number].calls[0] if piece else 0
        panels += -(-columns // PANEL)
    return arguments | {"panels": panels}


def _launch(planner: Planner, pieces: Sequence[Operands], product: Product) -> None:
    """`pieces` has the operands of each sibling."""
    piece, form, variant = pieces[0], product.form, product.variant
    result, a, b = piece["result"], piece["a"], piece["b"]
    batch_rank, outer = form.batch_rank, result.rank - 1
    k_axis = outer + form.tap_rank
    run, pitch = a.shape[k_axis], a.strides[k_axis] if form.depthwise else 1
    per_word = b.storage.encoding.per_word
    run_words = round_up(run, per_word) // per_word
    operands, siblings = _as_read(piece, form), _sibling_arguments(pieces, product)
    for number, other in enumerate(pieces[1:], 1):
        own = _as_read(other, form)
        operands |= {f"{name}{number}": own[name] for name in OWN_OPERANDS if name in own}
    # Siblings differ in the length of their rows, so their axes count rows.
    row_stride, by_row = 1, result
    if product.siblings:
        row_stride = result.shape[-1]
        by_row = result.view(result.shape, [stride // row_stride for stride in result.strides])
    residual = product.operands.get("residual")
    chain = in_registers(product.chain, {t: int(t != residual) for t in tensors_of(product.chain)})

    def axes_of(start: int, end: int, *tensors: Tensor | None) -> list[Axis]:
        if math.prod(result.shape[start:end]) == 1:
            return []
        strides = [t.strides[start:end] if t else [0] * (end - start) for t in tensors]
        return merged_axes(result.shape[start:end], strides)

    batch_axes = axes_of(0, batch_rank, result, a, b, piece.get("bias"))
    row_axes = axes_of(batch_rank, outer, by_row, a) or [(1, ())]
    taps = a.shape[outer:k_axis]
    tap_words = [PANEL * run_words * math.prod(taps[i + 1 :]) for i in range(len(taps))]
    tap_axes = merged_axes(taps, [[0] * len(taps), a.strides[outer:k_axis], tap_words])
    step, tail = _step(run, variant.step, product)
    step_axis = max(run // step, 1), (step, step * pitch, step // per_word * PANEL)
    rows, tap_count = math.prod(result.shape[batch_rank:outer]), math.prod(taps)
    tiles = -(-rows // variant.tile)
    units = math.prod(result.shape[:batch_rank]) * tiles * -(-siblings["panels"] // variant.panels)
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
        low, high = product.bounds if final else _UNBOUNDED
        planner.launch(
            variant.shader,
            units * variant.threads,
            [*batch_axes, *row_axes, *tap_axes, step_axis],
            {"residual": given["result"], **given},
            workgroup=variant.workgroup,
            chain=chain if final else (),
            shares=product.shares,
            work=2 * sum(each["result"].count for each in pieces) * tap_count * run // len(starts),
            units=units,
            rows=rows,
            tiles=tiles,
            panel_words=PANEL * tap_count * run_words,
            first_step=first,
            last_step=min(first + budget, total),
            taps=tap_count if final else 0,
            tail_start=run // step * step,
            run=run,
            pitch=pitch,
            bias_stride=piece["bias"].strides[-1] if "bias" in piece else 1,
            column_stride=piece["column"].strides[0] if "column" in piece else 0,
            row_stride=row_stride,
            low=low,
            high=high,
            adds_residual=int(product.adds_residual or first > 0),
            skips_chain=0,
            **siblings,
            BATCH_RANK=len(batch_axes),
            ROW_RANK=len(row_axes),
            TAP_RANK=len(tap_axes),
            STEP=step,
            TAIL=tail,
            TILE=variant.tile,
            DEPTHWISE=form.depthwise,
            GROUP=product.group,
            SIBLINGS=bool(product.siblings),
            **constants,
        )
        operands["residual"], operands["result"] = operands["result"], result


def _float32_like(planner: Planner, x: Tensor) -> Tensor:
    low, high = x.span()
    return planner.empty([high - low], F32).view(x.shape, x.strides, x.offset - low)
