"""Turns a matrix product into launches of its variant's shader."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any

from runtime_shim.compiler.kernels.matrix import panel_words
from runtime_shim.compiler.kernels.splitting import Operands
from runtime_shim.compiler.kernels.teams import is_in_quads
from runtime_shim.compiler.kernels.variants import ROUNDED_GROUP
from runtime_shim.compiler.launch import Chain, in_registers, tensors_of
from runtime_shim.compiler.planner import Planner
from runtime_shim.compiler.shaders import manifest
from runtime_shim.compiler.symbolic import chunks, sym_max, sym_min
from runtime_shim.compiler.tensor import F32, I32, Axis, Tensor, merged_axes
from runtime_shim.limits import DOT, LANES
from serialization.errors import UnsupportedError
from serialization.plan.packing import INT_MAX, PANEL, Encoding
from serialization.rounding import round_up

if TYPE_CHECKING:
    from runtime_shim.compiler.kernels.gemm import Matmul

MAX_SIBLINGS = 3
OWN_OPERANDS = ("result", "b", "bias", "scales")
"""Those that each sibling has for itself."""

UNBOUNDED = -math.inf, math.inf
_ROUNDED_WORDS = 10  # For one group of one row: its codes, its scale and its sum.


@dataclass(frozen=True)
class Form:
    """How the axes of `a` divide: batch..., rows..., taps..., k, and if depthwise, channels."""

    batch_rank: int = 0
    tap_rank: int = 0
    depthwise: bool = False
    window: bool = False
    """Whether `a` is every 3x3 patch of dense images: [1, images, y, x, 3, 3 * channels]."""
    routed: bool = False
    """Whether `column` says which of b's batch each of a's takes; see gemm_team.glsl."""


def _step(run: int, most: int, matmul: "Matmul") -> tuple[int, bool]:
    """How many values of k to unroll, and whether some are left over."""
    group, b = matmul.group, matmul.operands["b"]
    if matmul.bits:
        return min(most, group & -group), False  # The decoder needs a power of two.
    if matmul.varies:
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


def as_read(piece: Operands, form: Form) -> dict[str, Tensor]:
    """The operands, widened to the whole panels that a kernel reads."""
    operands, b, at = dict(piece), piece["b"], form.batch_rank
    if b.shape[at] % PANEL == 0:
        return operands
    operands["b"] = b.with_axis(at, [round_up(b.shape[at], PANEL)], [b.strides[at]])
    for name in ("scales", "a") if form.depthwise else ("scales",):
        if name in piece:
            operands[name] = _whole_panels(piece[name])
    return operands


def _sibling_arguments(pieces: Sequence[Operands], matmul: "Matmul") -> dict[str, Any]:
    """Each sibling's panels begin at a whole unit of work."""
    arguments, panels = {}, 0
    for number in range(MAX_SIBLINGS):
        suffix, piece = number or "", pieces[number] if number < len(pieces) else None
        columns = piece["result"].shape[-1] if piece else 0
        arguments[f"columns{suffix}"] = columns
        arguments[f"scale_stride{suffix}"] = (
            piece["scales"].strides[-1] if piece and "scales" in piece else 0
        )
        arguments[f"panel_words{suffix}"] = panel_words(piece["b"]) if piece and "b" in piece else 0
        arguments[f"BITS{suffix}"] = (matmul.siblings[number] if number and piece else matmul).bits
        if number:
            panels = round_up(panels, matmul.variant.panels) if piece else panels
            arguments[f"first_panel{number}"] = panels if piece else INT_MAX
            arguments[f"call{number}"] = matmul.siblings[number].calls[0] if piece else 0
        panels += -(-columns // PANEL)
    return arguments | {"panels": panels}


def launch_whole(
    planner: Planner, pieces: Sequence[Operands], matmul: "Matmul", parts: int = 1
) -> None:
    """`pieces` has the operands of each sibling. The first batch axis counts any `parts`."""
    piece, form, variant = pieces[0], matmul.form, matmul.variant
    result, a, b = piece["result"], piece["a"], piece["b"]
    batch_rank, outer = form.batch_rank, result.rank - 1
    k_axis = outer + form.tap_rank
    run, pitch = a.shape[k_axis], a.strides[k_axis] if form.depthwise else 1
    per_word = b.storage.encoding.per_word
    run_words = round_up(run, per_word) // per_word
    operands, siblings = as_read(piece, form), _sibling_arguments(pieces, matmul)
    for number, other in enumerate(pieces[1:], 1):
        own = as_read(other, form)
        operands |= {f"{name}{number}": own[name] for name in OWN_OPERANDS if name in own}
    if variant.rounds_to == "i8":
        rows_of_a = a.select(0, 0) if parts > 1 else a
        by_parity = variant.feature == DOT and b.storage.encoding == Encoding.PACKED_I4
        make = partial(_rounded, planner, rows_of_a, by_parity)
        operands["a"] = planner.once(make, rows_of_a, "rounded", by_parity)
    # Siblings differ in the length of their rows, so their axes count rows.
    row_stride, by_row = 1, result
    if matmul.siblings:
        row_stride = result.shape[-1]
        by_row = result.view(result.shape, [stride // row_stride for stride in result.strides])
    batch_axes = _axes(result, 0, batch_rank, result, a, b, piece.get("bias"))
    row_axes = _axes(result, batch_rank, outer, by_row, a) or [(1, ())]
    taps = a.shape[outer:k_axis]
    tap_words = [PANEL * run_words * math.prod(taps[i + 1 :]) for i in range(len(taps))]
    tap_axes = merged_axes(taps, [[0] * len(taps), a.strides[outer:k_axis], tap_words])
    step, tail = _step(run, variant.longest_step(per_word), matmul)
    step_axis = sym_max(run // step, 1), (step, step * pitch, step // per_word * PANEL)
    rows, tap_count = math.prod(result.shape[batch_rank:outer]), math.prod(taps)
    tiles = -(-rows // variant.tile)
    units = math.prod(result.shape[:batch_rank]) * tiles * -(-siblings["panels"] // variant.panels)
    walked = [strides[1] for _, strides in batch_axes + row_axes + tap_axes if strides]
    # The kernel for CPU drivers has no vector loads, so its plans need no guard on this.
    aligned = variant.feature != LANES and all(n % 4 == 0 for n in (a.offset, step, *walked))
    constants: dict[str, Any] = dict(
        variant.constants(planner.limits, aligned, step, per_word, matmul.bits)
    )

    axes = [*batch_axes, *row_axes, *tap_axes, step_axis]
    if form.routed:
        constants["ROUTED"] = True
        scale_stride = piece["scales"].strides[1] if "scales" in piece else 0
        axes.append((b.shape[0], (b.strides[0], scale_stride)))

    # A sum too long for one shader's loops is added up over several dispatches.
    total, budget = tap_count * (run // step), planner.limits.max_loop // 2
    if tail and tap_count * (run % step + 1) > budget:
        raise UnsupportedError(f"a kernel of {tap_count:,} positions is too large for this device")
    starts = [first for first, _ in chunks(sym_max(total, 1), budget)]
    for first in starts:
        final = first == starts[-1]
        if not final:
            operands["result"] = float32_like(planner, result)
        given = {name: t for name, t in operands.items() if final or name != "bias"}
        given.setdefault("residual", given["result"])
        if "WHOLE_FOURS" in manifest()[variant.shader].constants:
            stored = (t for name, t in given.items() if name.startswith(("result", "residual")))
            constants["WHOLE_FOURS"] = not matmul.varies and all(map(_in_whole_fours, stored))
        planner.launch(
            variant.shader,
            units * variant.threads,
            axes,
            given,
            workgroup=variant.workgroup,
            chain=_chain(matmul) if final else (),
            shares=matmul.shares,
            work=2
            * sum(each["result"].count for each in pieces)
            * tap_count
            * run
            // (len(starts) * parts * variant.speedup),
            units=units,
            rows=rows,
            tiles=tiles,
            first_step=first,
            last_step=sym_min(first + budget, total),
            taps=tap_count if final else 0,
            part_steps=-(-total // parts),
            part_batches=math.prod(result.shape[:batch_rank]) // parts,
            tail_start=run // step * step,
            run=run,
            pitch=pitch,
            row_stride=row_stride,
            adds_residual=int(matmul.adds_residual or first > 0),
            **_finishing(piece, matmul.bounds if final else UNBOUNDED),
            **siblings,
            BATCH_RANK=len(batch_axes),
            ROW_RANK=len(row_axes),
            TAP_RANK=len(tap_axes),
            STEP=step,
            TAIL=tail,
            TILE=variant.tile,
            DEPTHWISE=form.depthwise,
            GROUP=matmul.group,
            SIBLINGS=bool(matmul.siblings),
            **constants,
        )
        operands["residual"], operands["result"] = operands["result"], result


def _rounded(planner: Planner, a: Tensor, by_parity: bool) -> Tensor:
    """`a` in int8, as rounded.glsl lays it out."""
    rows, depth = math.prod(a.shape[:-1]), a.shape[-1]
    count = round_up(rows, 4) * (depth // ROUNDED_GROUP)
    result = planner.empty([count * _ROUNDED_WORDS], I32)
    axes = merged_axes(a.shape[:-1], [a.strides[:-1]]) or [(1, ())]
    planner.launch(
        "round_rows",
        count,
        axes,
        {"result": result, "source": a},
        work=8 * a.count,
        count=count,
        rows=rows,
        depth=depth,
        RANK=len(axes),
        ALIGNED=is_in_quads(a),
        BY_PARITY=by_parity,
    )
    return result


def launch_split_k(planner: Planner, piece: Operands, matmul: "Matmul") -> None:
    """Workgroups share each sum, and leave their parts for a second dispatch to add up."""
    result, form, parts = piece["result"], matmul.form, matmul.variant.split_k
    partials = planner.empty((parts, *result.shape), F32)
    first = {n: piece[n].unsqueeze(0).expand((parts, *piece[n].shape)) for n in ("a", "b")}
    first |= {"result": partials} | ({"scales": piece["scales"]} if "scales" in piece else {})
    bare = without_epilogue(matmul, form=replace(form, batch_rank=form.batch_rank + 1))
    launch_whole(planner, [first], bare, parts)

    part, bias, at = partials.select(0, 0), piece.get("bias"), form.batch_rank
    batch_axes = _axes(result, 0, at, result, part, None, bias)
    row_axes = _axes(result, at, result.rank - 1, result, part) or [(1, ())]
    launch_finisher(
        planner,
        "gemm_join",
        result.count,
        [*batch_axes, *row_axes],
        {name: t for name, t in piece.items() if name not in ("b", "scales")} | {"a": partials},
        matmul,
        rows=math.prod(result.shape[at:-1]),
        run=parts,
        pitch=partials.strides[0],
        BATCH_RANK=len(batch_axes),
        ROW_RANK=len(row_axes),
    )


def without_epilogue(matmul: "Matmul", **changes: Any) -> "Matmul":
    return matmul.replace(adds_residual=False, bounds=UNBOUNDED, chain=(), **changes)


def launch_finisher(
    planner: Planner,
    shader: str,
    threads: int,
    axes: Sequence[Axis],
    piece: Operands,
    matmul: "Matmul",
    **own: Any,
) -> None:
    """Launch a shader that gets its sums from `a`, and gives them the matmul's epilogue."""
    arguments: dict[str, Any] = dict.fromkeys(manifest()[shader].arguments, 0)
    arguments |= _finishing(piece, matmul.bounds) | _sibling_arguments([piece], matmul)
    arguments |= {"units": threads, "row_stride": 1, "adds_residual": int(matmul.adds_residual)}
    operands = {"residual": piece["result"], **piece}
    planner.launch(shader, threads, axes, operands, chain=_chain(matmul), **arguments | own)


def _in_whole_fours(x: Tensor) -> bool:
    walked = (stride for size, stride in zip(x.shape[:-1], x.strides, strict=False) if size > 1)
    return x.storage.encoding == F32 and all(n % 4 == 0 for n in (x.offset, x.shape[-1], *walked))


def _axes(result: Tensor, start: int, end: int, *tensors: Tensor | None) -> list[Axis]:
    if math.prod(result.shape[start:end]) == 1:
        return []
    strides = [t.strides[start:end] if t else [0] * (end - start) for t in tensors]
    return merged_axes(result.shape[start:end], strides)


def _chain(matmul: "Matmul") -> Chain:
    residual = matmul.operands.get("residual")
    return in_registers(matmul.chain, {t: int(t != residual) for t in tensors_of(matmul.chain)})


def _finishing(piece: Operands, bounds: tuple[float, float]) -> dict[str, Any]:
    """The arguments of what follows the sum."""
    return {
        "bias_stride": piece["bias"].strides[-1] if "bias" in piece else 1,
        "column_stride": piece["column"].strides[0] if "column" in piece else 0,
        "low": bounds[0],
        "high": bounds[1],
        "skips_chain": 0,
    }


def float32_like(planner: Planner, x: Tensor) -> Tensor:
    low, high = x.span()
    return planner.empty([high - low], F32).view(x.shape, x.strides, x.offset - low)
