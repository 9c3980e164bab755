"""Flash attention, which stores no scores. attention_terms.py describes the operands."""

import math
from typing import Any, NamedTuple

from runtime_shim.compiler.kernels.attention_terms import (
    SHARED,
    Scoring,
    row_axes,
    row_cuts,
    seen_keys,
    with_keys,
    with_rows,
    within_bindings,
)
from runtime_shim.compiler.kernels.splitting import Operands, shared_cuts, split, walk
from runtime_shim.compiler.kernels.teams import is_in_quads
from runtime_shim.compiler.planner import Planner
from runtime_shim.compiler.symbolic import chunks, pinned, sym_max, sym_min
from runtime_shim.compiler.tensor import F32, Tensor
from runtime_shim.profiles import CPU, KernelProfile
from serialization.errors import UnsupportedError
from serialization.rounding import round_up

_FEW_ROWS = 16  # With fewer to a head of keys, most of a tile would be idle.
_MAX_COLUMNS = 256  # Of the sums that a workgroup keeps in registers.
_MAX_PARTIALS = 1 << 20


class _Tiling(NamedTuple):
    shader: str
    workgroup: int
    rows: int
    step: int
    """How many keys a workgroup takes at a time."""
    loops: int
    """The iterations in a step, for a driver that unrolls nothing."""
    least_keys: int
    """A part with fewer would cost more to start and to merge than it saves."""
    constants: dict[str, Any]


def attend(planner: Planner, operands: Operands, scoring: Scoring) -> None:
    rank = operands["result"].rank - 1
    # The heads of a group become neighbours, so that a tile's rows see much the same keys.
    operands = {
        name: tensor if name in SHARED else tensor.move(rank - 2, rank - 1)
        for name, tensor in within_bindings(planner, operands).items()
    }
    columns = operands["value"].shape[-1]
    for start in range(0, columns, _MAX_COLUMNS):
        count = min(_MAX_COLUMNS, columns - start)
        band = {name: operands[name].narrow(-1, start, count) for name in ("value", "result")}
        _attend(planner, with_rows({**operands, **band}), scoring)


def _tiling(length: int, group: int, depth: int, columns: int, profile: KernelProfile) -> _Tiling:
    is_few = length * group < _FEW_ROWS
    fits_tile = profile.shared_memory and not is_few and columns <= 2 * profile.sums
    if profile != CPU and profile.sums < 64 and not fits_tile and depth <= _MAX_COLUMNS:
        width = 1 << (-(-columns // 4) - 1).bit_length()
        most = 8 if max(depth, columns) <= 128 else 4
        rows = 1 << int((sym_min(length * group, most) - 1).bit_length())
        loops = depth // 4 * (5 * rows + 1) + 64 * 6 + 64
        return _Tiling("attend_lean", 64, rows, 64, loops, 256, {"ROWS": rows, "WIDTH": width})
    if is_few and depth <= _MAX_COLUMNS:
        rows = -(-group // -(-group // 8))
        held = 2 if rows <= 4 and max(depth, columns) > 32 else 1
        width = max(8, 1 << (-(-max(depth, columns) // (4 * held)) - 1).bit_length())
        keys = 8 if rows <= 4 else 4
        loops = keys * (2 * held + 3 * rows * (held + 1)) + 64
        constants = {"ROWS": rows, "WIDTH": width, "HELD": held, "KEYS": keys}
        step = 64 // width * keys
        return _Tiling("attend", 64, rows, step, loops, 4 * step, constants)
    width = 8 if columns <= 128 else 16
    held = -(-columns // (4 * width))
    loops = depth // 2 + 4 * width * (held + 2)
    constants = {"WIDTH": width, "HELD": held}
    return _Tiling("attend_tile", 128, 512 // width, 4 * width, loops, 512, constants)


def _attend(planner: Planner, operands: Operands, scoring: Scoring) -> None:
    limits, rows = planner.limits, operands["rows"]
    (keys, depth), columns = operands["key"].shape[-2:], operands["value"].shape[-1]
    group, depth, columns = map(pinned, (rows.shape[-1], depth, columns))
    tiling = _tiling(rows.shape[-2], group, depth, columns, limits.profile)
    span = _bindable_keys(planner, operands)
    # The ends of a workgroup's work take about as many iterations as two steps.
    longest = max(limits.max_loop // tiling.loops - 2, 1) * tiling.step
    parts = -(-span // longest)
    if limits.gpu:
        threads = _blocks(rows, tiling) * tiling.workgroup
        parts = sym_max(
            parts, sym_min(limits.profile.threads // threads, span // tiling.least_keys)
        )
    all_parts = parts * -(-keys // span)
    if sym_max(all_parts, depth // 2) > limits.max_loop:
        raise UnsupportedError(f"{keys:,} keys of {depth:,} need longer loops than the device runs")
    most = limits.max_work // (2 * span * (round_up(depth, 32) + round_up(columns, 32)))
    if all_parts > 1:
        floats = min(_MAX_PARTIALS, limits.max_binding_bytes // 8)
        most = sym_min(most, floats // (all_parts * (columns + 2)))
    # No part may be longer than the loops allow.
    tiling = tiling._replace(least_keys=min(tiling.least_keys, longest))
    for piece in split(planner, operands, row_cuts(operands), most, fitting=False):
        start, count = seen_keys(piece, keys)
        if all_parts == 1:
            _dispatch(planner, with_keys(piece, start, count), scoring, tiling, start, 0)
            continue
        spans = list(chunks(count, span))
        partial = planner.empty((*piece["rows"].shape, len(spans), parts * (columns + 2)), F32)
        inputs = {name: tensor for name, tensor in piece.items() if name != "sink"}
        for number, (skipped, length) in enumerate(spans):
            at = start + skipped
            own = with_keys(inputs, at, length)
            _dispatch(
                planner, {**own, "result": partial.select(-2, number)}, scoring, tiling, at, parts
            )
        _merge(planner, piece, partial, scoring)


def _bindable_keys(planner: Planner, operands: Operands) -> int:
    """How many of one head's keys, values and biases fit a binding, wherever they start."""
    count: int = operands["key"].shape[-2]
    for name, axes in (("key", 2), ("value", 2), ("bias", 1)):
        if (x := operands.get(name)) is None or planner.fits(x):
            continue
        room = (planner.binding_bytes(x.storage) - planner.limits.alignment - 128) * 8
        across = (x.shape[-1] - 1) * abs(x.strides[-1]) if axes == 2 else 0
        fitting = (room // x.storage.bits - across) // max(abs(x.strides[-axes]), 1)
        count = sym_min(count, sym_max(fitting, 1))
    return count


def _blocks(rows: Tensor, tiling: _Tiling) -> int:
    return math.prod(rows.shape[:-2]) * -(-math.prod(rows.shape[-2:]) // tiling.rows)


def _dispatch(
    planner: Planner, operands: Operands, scoring: Scoring, tiling: _Tiling, start: int, parts: int
) -> None:
    for piece in split(planner, operands, row_cuts(operands), operands["rows"].count):
        rows, key, value, axes = piece["rows"], piece["key"], piece["value"], row_axes(piece)
        (keys, depth), columns = key.shape[-2:], value.shape[-1]
        loads: dict[str, Any] = {}
        for name in ("query", *SHARED):
            loads[f"{name}_step"] = piece[name].strides[-1]
            loads[f"{name.upper()}_ALIGNED"] = is_in_quads(piece[name])
        planner.launch(
            tiling.shader,
            _blocks(rows, tiling) * sym_max(parts, 1) * tiling.workgroup,
            axes,
            {name: tensor for name, tensor in piece.items() if name != "rows"},
            workgroup=tiling.workgroup,
            work=2 * rows.count * keys * (depth + columns),
            shared_rows=math.prod(rows.shape[-2:]),
            keys=keys,
            key_start=start,
            parts=parts,
            least_keys=tiling.least_keys,
            key_stride=key.strides[-2],
            value_stride=value.strides[-2],
            bias_stride=piece["bias"].strides[-1] if "bias" in piece else 0,
            RANK=len(axes) // 2,
            DEPTH=depth,
            VALUE_DEPTH=columns,
            **loads,
            **scoring.arguments,
            **tiling.constants,
        )


def _merge(planner: Planner, operands: Operands, partial: Tensor, scoring: Scoring) -> None:
    rank, depth = operands["rows"].rank, operands["result"].shape[-1]
    merged = {"result": operands["result"], "partial": partial}
    merged |= {"sink": operands["sink"]} if "sink" in operands else {}
    for piece in split(planner, merged, shared_cuts(list(merged), rank)):
        axes = walk(list(piece.values()), rank)
        count = piece["result"].count // depth * -(-depth // 4)
        planner.launch(
            "attend_merge",
            count,
            axes,
            piece,
            work=4 * piece["partial"].count,
            count=count,
            parts=math.prod(partial.shape[-2:]) // (depth + 2),
            depth=depth,
            unseen=scoring.unseen,
            RANK=len(axes),
        )
