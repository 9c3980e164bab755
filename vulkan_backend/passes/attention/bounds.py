"""Integer tensors that are the key's index times a slope, plus what is equal for all keys."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from serialization.operator_table import Trait, base_name, has_trait
from vulkan_backend.ir.constant import SMALL_BYTES, Constant
from vulkan_backend.ir.graph import IrCall, IrTensor, Size, is_constant
from vulkan_backend.passes.attention.editor import ONE, Editor, size_along
from vulkan_backend.passes.attention.views import SLICE, picked_axis, repeated, source_axes

_INTEGERS = (torch.int32, torch.int64)
_MAX_OFFSET = 2**30  # The device's integers have 32 bits.


@dataclass(frozen=True)
class Line:
    """slope * index + offset + the sum of factor * tensor."""

    slope: int = 0
    offset: int = 0
    terms: tuple[tuple[int, IrTensor], ...] = ()

    def __add__(self, other: "Line") -> "Line":
        return Line(self.slope + other.slope, self.offset + other.offset, self.terms + other.terms)

    def __mul__(self, factor: int) -> "Line":
        terms = tuple((factor * own, tensor) for own, tensor in self.terms)
        return Line(factor * self.slope, factor * self.offset, terms)

    def __sub__(self, other: "Line") -> "Line":
        return self + other * -1

    def with_terms(self, change: Callable[[IrTensor], IrTensor]) -> "Line":
        return Line(self.slope, self.offset, tuple((n, change(t)) for n, t in self.terms))


def behind_view(call: IrCall, axis: int) -> tuple[int, int] | None:
    """For a view that keeps the keys in order: their axis in its source, and the first one's index.

    Axes count from the end here, as they do in broadcasting.
    """
    if (axes := source_axes(call)) is not None:
        return None if (own := axes[axis]) is None else (own - len(call.args["self"].shape), 0)
    if (picked := picked_axis(call)) is None:
        return None
    if picked != axis % len(call.output.shape):
        return axis, 0
    if call.name != SLICE or call.args["step"] != 1:
        return None
    start = call.args["start"] or 0
    return (axis, start) if type(start) is int and start >= 0 else None


def line_of(editor: Editor, value: Any, axis: int) -> Line | None:
    """`axis` is the keys' axis, counted from the end."""
    if isinstance(value, Size):
        return Line(terms=((1, editor.scalar(value, torch.int64)),))
    if not isinstance(value, IrTensor):
        return Line(offset=value) if type(value) is int and abs(value) < _MAX_OFFSET else None
    if value.dtype not in _INTEGERS:
        return None
    if size_along(value, axis) == ONE:
        return Line(terms=((1, value),))
    if is_constant(value):
        return _stored_line(editor, value, axis)
    if (call := editor.producer(value)) is None:
        return None
    if behind := behind_view(call, axis):
        line = line_of(editor, call.args["self"], behind[0])
        return line and through(editor, call, line + Line(offset=line.slope * behind[1]))
    return _computed_line(editor, call, axis)


def through(editor: Editor, view: IrCall, line: Line) -> Line:
    return line.with_terms(lambda tensor: repeated(editor, view, tensor))


def _computed_line(editor: Editor, call: IrCall, axis: int) -> Line | None:
    base, args = base_name(call.name), call.args
    if base == "arange":
        start = line_of(editor, args["start"], axis) if type(args["step"]) is int else None
        return start and start + Line(slope=args["step"])
    if base not in ("add", "sub", "neg", "mul") and not has_trait(call.name, Trait.CAST):
        return None
    if (line := line_of(editor, args["self"], axis)) is None or "other" not in args:
        return line and line * (-1 if base == "neg" else 1)
    if base == "mul":
        return line * args["other"] if args["other"] in (1, -1) else None
    other = line_of(editor, args["other"], axis) if args["alpha"] == 1 else None
    return other and (line + other if base == "add" else line - other)


def _stored_line(editor: Editor, value: IrTensor, axis: int) -> Line | None:
    held = editor.known(value) if 0 < value.nbytes <= 64 * SMALL_BYTES else None
    if held is None or len(slopes := held.diff(dim=axis).unique()) != 1:
        return None
    starts = held.narrow(axis, 0, 1)
    if len(starts.unique()) == 1 and abs(start := int(starts.flatten()[0])) < _MAX_OFFSET:
        return Line(int(slopes), start)
    return Line(int(slopes), terms=((1, stored(starts)),))


def stored(values: torch.Tensor) -> IrTensor:
    return IrTensor(values.dtype, tuple(values.shape), constant=Constant.of(values.clone(), ()))


def computed(editor: Editor, line: Line) -> IrTensor:
    """A line without a slope, as a tensor. Its factors are 1 or -1."""
    terms, offset = sorted(line.terms, key=lambda term: -term[0]), line.offset
    if terms and terms[0][0] > 0:
        total = terms.pop(0)[1]
    else:
        total, offset = editor.scalar(offset, torch.int64), 0
    for factor, other in [*terms, (1, offset)] if offset else terms:
        name = "add.Tensor" if factor > 0 else "sub.Tensor"
        dtype = torch.promote_types(total.dtype, getattr(other, "dtype", total.dtype))
        total = editor.pointwise(name, dtype, self=total, other=other, alpha=1)
    return total
