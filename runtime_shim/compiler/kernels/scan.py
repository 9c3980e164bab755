"""Running sums of floats that are as close to exact as torch's; see reduce_scan.comp."""

from runtime_shim.compiler.kernels.elementwise import copy_into
from runtime_shim.compiler.kernels.reduce import CHUNK, bindable_lines
from runtime_shim.compiler.kernels.splitting import shared_cuts, split, walk
from runtime_shim.compiler.planner import Planner
from runtime_shim.compiler.tensor import F32, Encoding, Tensor, constant


def running_float_sum(planner: Planner, x: Tensor, dtype: Encoding) -> Tensor:
    """Along the last axis."""
    result = planner.empty(x.shape, dtype)
    _scan(
        planner,
        result.unsqueeze(-1),
        bindable_lines(planner, x, min(x.shape[-1], CHUNK)).unsqueeze(-1),
    )
    return result


def _scan(planner: Planner, result: Tensor, x: Tensor) -> None:
    """Both are [..., length, 1], or for pairs [..., length, 2].

    A long line goes in chunks, each of which starts from the running sum of the others' totals.
    """
    outer, length = x.shape[:-2], x.shape[-2]
    if length <= CHUNK:
        _dispatch(planner, result, x, constant(0, F32, (*outer, 2)))
        return
    chunks, rest = divmod(length, CHUNK)

    def grid(tensor: Tensor) -> Tensor:
        return tensor.narrow(-2, 0, chunks * CHUNK).unflatten(-2, chunks, CHUNK)

    totals, starts = (planner.empty((*outer, count, 2), F32) for count in (chunks, chunks + 1))
    _dispatch(planner, totals.unsqueeze(-2), grid(x), constant(0, F32, totals.shape))
    copy_into(planner, starts.select(-2, 0), 0)
    _scan(planner, starts.narrow(-2, 1, chunks), totals)
    _dispatch(planner, grid(result), grid(x), starts.narrow(-2, 0, chunks))
    tails = (tensor.narrow(-2, length - rest, rest) for tensor in (result, x))
    _dispatch(planner, next(tails), next(tails), starts.select(-2, chunks))


def _dispatch(planner: Planner, result: Tensor, x: Tensor, carry: Tensor) -> None:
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
        )
