"""Cutting a dispatch into pieces whose operands each fit one binding."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from runtime_shim.compiler.planner import Planner
from runtime_shim.compiler.symbolic import sym_max
from runtime_shim.compiler.tensor import Axis, Tensor, merged_axes
from serialization.rounding import round_up

Operands = Mapping[str, Tensor]
_MAX_THREADS = 1 << 27
_WORK_PER_ELEMENT = 16


class Cut(NamedTuple):
    """An axis of the work: which axis it is of each operand that has it."""

    axes: Mapping[str, int]
    granule: int = 1
    is_last_resort: bool = False

    def narrow(self, operands: Operands, start: int, length: int) -> Operands:
        axes = self.axes
        return {
            n: t.narrow(axes[n], start, length) if n in axes else t for n, t in operands.items()
        }


def split(
    planner: Planner,
    operands: Operands,
    cuts: Sequence[Cut],
    most: int | None = None,
    fitting: bool = True,
) -> Iterator[Operands]:
    """Halve until every operand fits, and the first has at most `most` elements if it can."""
    first = next(iter(operands))
    if most is None:
        most = min(_MAX_THREADS, planner.limits.max_work // _WORK_PER_ELEMENT)
    if operands[first].count == 0:
        return
    unfit = next((name for name, t in operands.items() if fitting and not planner.fits(t)), None)
    if unfit is None and operands[first].count <= most:
        yield operands
        return
    planner.check_room(operands[first].count // sym_max(most, 1))
    name = unfit or first
    tensor = operands[name]
    options = [
        (not cut.is_last_resort, abs(tensor.strides[axis]), tensor.shape[axis], cut)
        for cut in cuts
        if (axis := cut.axes.get(name)) is not None
        and tensor.shape[axis] > cut.granule
        and (tensor.strides[axis] or not unfit)
    ]
    if not options:
        if unfit:
            raise planner.too_large(tensor)
        yield operands
        return
    *_, size, cut = max(options, key=lambda option: option[:3])
    half = round_up(size // 2, cut.granule)
    for start, length in ((0, half), (half, size - half)):
        yield from split(planner, cut.narrow(operands, start, length), cuts, most, fitting)


def shared_cuts(names: Sequence[str], rank: int) -> list[Cut]:
    """For operands whose first `rank` axes are the same."""
    return [Cut(dict.fromkeys(names, axis)) for axis in range(rank)]


def walk(tensors: Sequence[Tensor | None], rank: int) -> list[Axis]:
    """The first `rank` axes, ordered so that neighbouring threads touch the first tensor's
    neighbouring elements."""
    lead = tensors[0]
    assert lead is not None
    order = [axis for axis in lead.order if axis < rank]
    strides = [[t.strides[axis] if t else 0 for axis in order] for t in tensors]
    return merged_axes([lead.shape[axis] for axis in order], strides) or [(1, (0,) * len(tensors))]


def in_fours(axes: Sequence[Axis]) -> Sequence[Axis]:
    """A shader's axis has four strides. The operands after those get a second list of the axes."""
    if len(axes[0][1]) <= 4:
        return axes
    return [(size, strides[at : at + 4]) for at in (0, 4) for size, strides in axes]
