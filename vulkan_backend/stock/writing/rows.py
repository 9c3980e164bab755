"""Reductions of the last axis, which is kept with a size of 1.

The runtime's own `sum`, `mean`, `amax` and `amin` clamp every result to the range of half, so they
serve only where the result is known to be small.
"""

import math
from collections.abc import Callable, Iterable

from vulkan_backend.ir.graph import IrTensor, Size
from vulkan_backend.stock.writing.arithmetic import BOOL, I32, add, div, is_nan, sub, unary, where
from vulkan_backend.stock.writing.shapes import (
    cast,
    expand,
    fixed,
    gather,
    pad,
    permute,
    rank,
    reshape,
    span,
)
from vulkan_backend.stock.writing.writer import Refused, Writer

# A reduction takes a work group for each row, and Vulkan promises no more than this.
_MAX_ROWS = 65535
_CLAMP = 65504
# One thread adds up a row, so a longer one is added in pieces, for speed and for precision.
_PIECE = 1024


def as_rows(w: Writer, x: IrTensor, axes: Iterable[int]) -> IrTensor:
    """`x` with those axes joined into its last one."""
    axes, dims = sorted(axes), w.dims(x)
    kept = [axis for axis in range(rank(x)) if axis not in axes]
    joined = w.product(dims[axis] for axis in axes)
    return reshape(w, permute(w, x, kept + axes), [*(dims[axis] for axis in kept), joined])


def fits_rows(x: IrTensor) -> bool:
    return math.prod(x.shape[:-1]) <= _MAX_ROWS


def _native(w: Writer, name: str, x: IrTensor, *args: object) -> IrTensor:
    if not fits_rows(x):
        raise Refused(f"it reduces at most {_MAX_ROWS} rows")
    dtype = I32 if name.startswith("arg") else x.dtype
    return w.write(f"aten.{name}", x, *args, dims=[*w.dims(x)[:-1], 1], dtype=dtype)


def total(w: Writer, x: IrTensor) -> IrTensor:
    *batch, length = w.dims(x)
    if x.dtype == I32:
        if isinstance(length, Size):
            return span(w, running_total(w, x, -1), -1, w.size("sub", length, 1), length)
        return in_halves(w, x, add, 0)
    if isinstance(length, int) and length > _PIECE:
        pieces = reshape(
            w, pad(w, x, [0, -length % _PIECE]), [*batch, -(-length // _PIECE), _PIECE]
        )
        return total(w, reshape(w, total(w, pieces), w.dims(pieces)[:-1]))
    ones = expand(w, w.constant(1, x.dtype), [length, 1])
    flat = reshape(w, x, [height := w.product(batch), length])
    sums = w.write("aten.mm.default", flat, ones, dims=[height, 1], dtype=x.dtype)
    return reshape(w, sums, [*batch, 1])


def count(w: Writer, mask: IrTensor) -> IrTensor:
    x = cast(w, mask, I32)
    if x.shape[-1] > _CLAMP or not fits_rows(x):
        return total(w, x)
    return _native(w, "sum.dim_IntList", x, [rank(x) - 1], True, None)


def mean(w: Writer, x: IrTensor) -> IrTensor:
    return div(w, total(w, x), w.dims(x)[-1])


def any_of(w: Writer, mask: IrTensor) -> IrTensor:
    return cast(w, count(w, mask), BOOL)


def in_halves(w: Writer, x: IrTensor, combine: Callable[..., IrTensor], neutral: int) -> IrTensor:
    while (length := fixed(x, -1)) > 1:
        x, half = pad(w, x, [0, length % 2], neutral), (length + 1) // 2
        x = combine(w, span(w, x, -1, 0, half), span(w, x, -1, half, 2 * half))
    return x


def running_total(w: Writer, x: IrTensor, axis: int) -> IrTensor:
    """A cumulative sum in log2(n) rounds. Each round adds the elements twice as far back."""
    later = [0, 0] * (rank(x) - 1 - axis % rank(x))
    for doubling in range((x.shape[axis] - 1).bit_length()):
        x = add(w, x, pad(w, x, [*later, 2**doubling, -(2**doubling)]))
    return x


def place_of(w: Writer, side: str, x: IrTensor, sees_nan: bool = True) -> IrTensor:
    """`argmax` if `side` is "max", and `argmin` if it is "min". The first NaN wins."""
    x = cast(w, x, I32) if x.dtype == BOOL else x
    place = _native(w, f"arg{side}.default", x, rank(x) - 1, True)
    if not (sees_nan and w.exact and x.dtype.is_floating_point):
        return place
    marks = is_nan(w, x)
    return where(w, any_of(w, marks), place_of(w, "max", marks), place)


def extreme(w: Writer, side: str, x: IrTensor, sees_nan: bool = True) -> IrTensor:
    return gather(w, x, -1, place_of(w, side, x, sees_nan))


def below_peak(w: Writer, x: IrTensor) -> IrTensor:
    """`x` minus each row's maximum. NaNs need no care here, because they reach the later sum."""
    return sub(w, x, extreme(w, "max", x, sees_nan=False))


def softmax(w: Writer, x: IrTensor) -> IrTensor:
    """Built from parts when exact, because the runtime's kernel gives 0 where PyTorch gives NaN."""
    if rank(x) <= 4 and not w.exact:
        return w.write("aten._softmax.default", x, -1, False, dims=w.dims(x), dtype=x.dtype)
    powers = unary(w, "exp", below_peak(w, x))
    return div(w, powers, total(w, powers))
