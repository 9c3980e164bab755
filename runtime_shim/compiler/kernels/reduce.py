"""Reductions and scans. Long lines are done in chunks, for accuracy and for loop caps."""

import math
from collections.abc import Sequence

from runtime_shim.compiler.kernels.elementwise import compute_into, copy_into, copy_of
from runtime_shim.compiler.kernels.splitting import shared_cuts, split, walk
from runtime_shim.compiler.kernels.teams import LineTeam
from runtime_shim.compiler.planner import Planner
from runtime_shim.compiler.symbolic import sym_min
from runtime_shim.compiler.tensor import F32, I64, Tensor, constant
from serialization.plan.packing import Encoding

CHUNK = 256
_IDENTITIES = {"sum": 0, "prod": 1}


def reduce(
    planner: Planner, x: Tensor, axes: Sequence[int], how: str, dtype: Encoding, mean: bool = False
) -> Tensor:
    """Reduce `axes` by sum, prod, max or min. They stay in the result, with size 1."""
    shape = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
    total = math.prod(x.shape[axis] for axis in axes)
    if total == 0:
        if how not in _IDENTITIES:
            raise ValueError(f"the {how} of no elements is undefined")
        return constant(math.nan if mean else _IDENTITIES[how], dtype, shape)
    kept = [axis for axis in range(x.rank) if axis not in axes]
    x = x.permute(kept + [axis for axis in x.order if axis in axes])
    outer = x.shape[: len(kept)]
    while (lines := x.try_reshape((*outer, math.prod(x.shape[len(kept) :])))) is None:
        x = _reduce_lines(planner, x, how, _partial_dtype(dtype), 1)
    result = _reduce_lines(planner, lines, how, dtype, total if mean else 1)
    for axis in sorted(axes):
        result = result.unsqueeze(axis)
    return result


def integer_scan(planner: Planner, x: Tensor, how: str, dtype: Encoding) -> Tensor:
    """The cumulative sum or prod along the last axis."""
    length = x.shape[-1]
    if length <= CHUNK:
        result = planner.empty(x.shape, dtype)
        _dispatch(planner, result, x, how, scan=True)
        return result
    chunks = -(-length // CHUNK)
    padded = planner.empty((*x.shape[:-1], chunks * CHUNK), dtype)
    copy_into(planner, padded.narrow(-1, 0, length), x)
    copy_into(planner, padded.narrow(-1, length, chunks * CHUNK - length), 0)
    grid = padded.unflatten(-1, chunks, CHUNK)
    _dispatch(planner, grid, grid, how, scan=True)
    carried = integer_scan(
        planner, grid.select(-1, CHUNK - 1).narrow(-1, 0, chunks - 1), how, dtype
    )
    later = grid.narrow(-2, 1, chunks - 1)
    compute_into(planner, "add" if how == "sum" else "mul", later, later, carried.unsqueeze(-1))
    return padded.narrow(-1, 0, length)


def bindable_lines(planner: Planner, x: Tensor, length: int) -> Tensor:
    """`x`, copied if `length` neighbours along its last axis are too far apart for one binding."""
    line = x.view([length], x.strides[-1:])
    return x if x.count == 0 or planner.fits(line) else copy_of(planner, x)


def _partial_dtype(dtype: Encoding) -> Encoding:
    return F32 if dtype.is_float else dtype


def _reduce_lines(planner: Planner, x: Tensor, how: str, dtype: Encoding, divisor: int) -> Tensor:
    while (length := x.shape[-1]) > CHUNK:
        chunks, rest = divmod(length, CHUNK)
        shape = (*x.shape[:-1], -(-length // CHUNK))
        partial = planner.empty(shape, _partial_dtype(dtype), x.order)
        grid = x.narrow(-1, 0, chunks * CHUNK).unflatten(-1, chunks, CHUNK)
        _dispatch(planner, partial.narrow(-1, 0, chunks).unsqueeze(-1), grid, how)
        if rest:
            tail = x.narrow(-1, length - rest, rest)
            _dispatch(planner, partial.narrow(-1, chunks, 1), tail, how)
        x = partial
    order = [axis for axis in x.order if axis < x.rank - 1]
    result = planner.empty(x.shape[:-1], dtype, order)
    _dispatch(planner, result.unsqueeze(-1), x, how, divisor=divisor)
    return result


def _dispatch(
    planner: Planner, result: Tensor, x: Tensor, how: str, scan: bool = False, divisor: int = 1
) -> None:
    steps, outer = x.shape[-1], x.rank - 1
    operands = {"source": bindable_lines(planner, x, steps), "result": result}
    team = LineTeam() if scan else LineTeam.for_lines(planner.limits, operands["source"])
    for piece in split(planner, operands, shared_cuts(list(operands), outer)):
        axes = walk([piece["result"], piece["source"]], outer)
        count = piece["source"].count // steps
        planner.launch(
            team.shader("reduce", planner.limits),
            count * team.size,
            axes,
            piece,
            work=count * steps * 8,
            can_fail=result.dtype == I64,
            count=count,
            steps=steps,
            source_stride=piece["source"].strides[-1],
            result_stride=result.strides[-1] if scan else 0,
            divisor=divisor,
            RANK=len(axes),
            REDUCE=how,
            SCAN=scan,
            **team.constants,
        )


def float_scan(planner: Planner, x: Tensor, how: str, dtype: Encoding) -> Tensor:
    """Along the last axis, and as close to exact as torch's; see reduce_scan.comp."""
    result = planner.empty(x.shape, dtype)
    _float_scan(
        planner,
        result.unsqueeze(-1),
        bindable_lines(planner, x, sym_min(x.shape[-1], CHUNK)).unsqueeze(-1),
        how,
    )
    return result


def _float_scan(planner: Planner, result: Tensor, x: Tensor, how: str) -> None:
    """Both are [..., length, 1], or for pairs [..., length, 2].

    A long line goes in chunks, each of which starts from the scan of the others' totals.
    """
    outer, length, identity = x.shape[:-2], x.shape[-2], _IDENTITIES[how]
    if length <= CHUNK:
        _launch_float_scan(planner, result, x, constant(identity, F32, (*outer, 2)), how)
        return
    chunks, rest = divmod(length, CHUNK)

    def grid(tensor: Tensor) -> Tensor:
        return tensor.narrow(-2, 0, chunks * CHUNK).unflatten(-2, chunks, CHUNK)

    totals, starts = (planner.empty((*outer, count, 2), F32) for count in (chunks, chunks + 1))
    _launch_float_scan(
        planner, totals.unsqueeze(-2), grid(x), constant(identity, F32, totals.shape), how
    )
    copy_into(planner, starts.select(-2, 0), identity)
    _float_scan(planner, starts.narrow(-2, 1, chunks), totals, how)
    _launch_float_scan(planner, grid(result), grid(x), starts.narrow(-2, 0, chunks), how)
    tails = (tensor.narrow(-2, length - rest, rest) for tensor in (result, x))
    _launch_float_scan(planner, next(tails), next(tails), starts.select(-2, chunks), how)


def _launch_float_scan(
    planner: Planner, result: Tensor, x: Tensor, carry: Tensor, how: str
) -> None:
    """A result of length one gets only each line's total."""
    outer, (steps, width) = x.rank - 2, x.shape[-2:]
    operands = {"source": x, "result": result, "carry": carry}
    for piece in split(planner, operands, shared_cuts(list(operands), outer)):
        axes = walk([piece[name] for name in ("result", "source", "carry")], outer)
        count, total_only = piece["carry"].count // 2, result.shape[-2] < steps
        planner.launch(
            "reduce_scan",
            count,
            axes,
            piece,
            work=count * steps * 24,
            count=count,
            steps=steps,
            source_stride=x.strides[-2],
            result_stride=0 if total_only else result.strides[-2],
            RANK=len(axes),
            READS_PAIRS=width == 2,
            WRITES_PAIRS=result.shape[-1] == 2,
            TOTAL_ONLY=total_only,
            PRODUCT=how == "prod",
        )
