"""Recognise attention that is written as two products around a softmax.

That is the only way to write soft-capping, `cap * tanh(scores / cap)`, and sinks, which are one
more column of scores that is dropped after the softmax.
"""

import math
from dataclasses import dataclass
from typing import Any

from serialization.operator_table import Trait, base_name, has_trait
from vulkan_backend.ir.graph import IrCall, IrTensor, Origin
from vulkan_backend.passes.attention.editor import ONE, Editor, size_along, sizes_of
from vulkan_backend.passes.attention.views import (
    EXPAND,
    SLICE,
    VIEW,
    rearranged,
    source_axes,
    unchanged,
    without_repeated_heads,
)

_BMM = "aten.bmm.default"
_ABSORBS = -1e30  # A bias this low replaces the score; see attention_rows.glsl.
_MAX_MASKS = 3


@dataclass
class Attention:
    query: IrTensor
    key: IrTensor
    value: IrTensor
    mask: IrTensor | None
    scale: float | None
    cap: float | None = None
    sink: IrTensor | None = None
    nan_if_unseen: bool = False
    origins: tuple[Origin, ...] = ()


def spelled_out(editor: Editor, call: IrCall) -> Attention | None:
    """The attention whose last step is `call`, if nothing else reads its scores."""
    if call.name not in (VIEW, _BMM) or not call.output.dtype.is_floating_point:
        return None
    return _Matcher(editor).match(call)


class _Matcher:
    """Walks back from the result. `at` is the value that is next to be explained."""

    def __init__(self, editor: Editor) -> None:
        self.editor = editor
        self.steps: list[IrCall] = []
        self.at: Any = None

    def match(self, call: IrCall) -> Attention | None:
        if (value := self.product(call)) is None:
            return None
        self.skip_copies()
        has_sink = self.drop_of_last_column()
        softmax = self.peek("_softmax")
        if not softmax or not _is_last(softmax):
            return None
        self.take(softmax)
        self.skip_copies()
        self.shift_by_maximum()
        sink = self.last_column() if has_sink else None
        if has_sink and sink is None:
            return None
        masks = self.masks(_MAX_MASKS) or []
        scale, cap = self.factor(), None
        if tanh := self.peek("tanh"):
            self.take(tanh)
            scale, cap = scale * self.factor(), scale
        scores = self.peek("view_copy", "bmm")
        if not scores or (turned := self.product(scores)) is None:
            return None
        # With a negative cap or none, the kernels would compute something else.
        if not math.isfinite(scale) or (cap is not None and not 0 < cap < math.inf):
            return None
        key, value = without_repeated_heads(self.editor, self.transposed(turned), value)
        origins = tuple(origin for step in reversed(self.steps) for origin in step.origins)
        return Attention(self.at, key, value, self.sum_of(masks), scale, cap, sink, True, origins)

    def peek(self, *bases: str) -> IrCall | None:
        """The call that makes `at`, if only the steps so far read that."""
        call = self.editor.producer(self.at)
        if call is None or any(user not in self.steps for user in self.editor.users(self.at)):
            return None
        return call if not bases or base_name(call.name) in bases else None

    def take(self, call: IrCall, argument: str = "self") -> None:
        self.steps.append(call)
        self.at = call.args[argument]

    def product(self, call: IrCall) -> IrTensor | None:
        """Goes to the left side of a `matmul`, which has one batch axis inside. Gives the right."""
        sizes = sizes_of(call.output)
        if call.name == VIEW:
            self.take(call)
            if not (inner := self.peek("bmm")) or sizes_of(inner.output)[-2:] != sizes[-2:]:
                return None
            call = inner
        self.steps.append(call)
        sides: list[IrTensor] = []
        for side in (call.args["self"], call.args["mat2"]):
            wanted = [*sizes[:-2], *sizes_of(side)[-2:]]
            view = self.editor.producer(side, VIEW)
            if view and sizes_of(view.args["self"]) == wanted:
                sides.append(view.args["self"])
                self.steps.append(view)
            elif sizes_of(side) == wanted:
                sides.append(side)
            else:
                return None
        self.at = sides[0]
        return sides[1]

    def skip_copies(self) -> None:
        """Casts between floats, and broadcasts to the same shape."""
        while (call := self.peek()) and (call.name == EXPAND or has_trait(call.name, Trait.CAST)):
            source = call.args["self"]
            if not source.dtype.is_floating_point or sizes_of(source) != sizes_of(self.at):
                return
            self.take(call)

    def drop_of_last_column(self) -> bool:
        call = self.peek()
        if not call or call.name != SLICE or not _is_last(call):
            return False
        size, varies = size_along(call.args["self"], -1)
        ends = (-1,) if varies else (-1, size - 1)
        if call.args["start"] or call.args["step"] != 1 or call.args["end"] not in ends:
            return False
        self.take(call)
        self.skip_copies()
        return True

    def shift_by_maximum(self) -> None:
        """Subtracting a row's maximum changes no softmax."""
        if not (sub := self.peek("sub")) or sub.args["alpha"] != 1:
            return
        top = self.editor.producer(sub.args["other"], "aten.max.dim", "aten.amax.default")
        if not top or top.args["self"] is not sub.args["self"] or not top.args["keepdim"]:
            return
        readers = [user for output in top.outputs for user in self.editor.users(output)]
        if _is_last(top) and readers == [sub]:
            self.take(sub)
            self.steps.append(top)

    def last_column(self) -> IrTensor | None:
        cat = self.peek("cat")
        if not cat or not _is_last(cat) or len(cat.args["tensors"]) != 2:
            return None
        self.steps.append(cat)
        self.at, column = cat.args["tensors"]
        return column if size_along(column, -1) == ONE else None

    def masks(self, most: int) -> list[tuple[IrCall, str]] | None:
        """The steps that mask the scores, each with the argument that holds the scores."""
        self.skip_copies()
        call = self.peek("add", "masked_fill", "where")
        if call is None:
            return [] if self.peek("mul", "div", "tanh", "view_copy", "bmm") else None
        before = len(self.steps), self.at
        for scores in ("self", "other") if most else ():
            source = call.args.get(scores)
            if not isinstance(source, IrTensor) or sizes_of(source) != sizes_of(call.output):
                continue
            if self.is_mask(call, scores):
                self.take(call, scores)
                if (earlier := self.masks(most - 1)) is not None and self.leads_to_product():
                    return [*earlier, (call, scores)]
                self.steps, self.at = self.steps[: before[0]], before[1]
        return None

    def leads_to_product(self) -> bool:
        value = self.at
        while (call := self.editor.producer(value)) and call.name != _BMM:
            value = call.args.get("self") if len(self.editor.users(value)) == 1 else None
        return call is not None

    def is_mask(self, call: IrCall, scores: str) -> bool:
        other = call.args.get("value", call.args.get("other" if scores == "self" else "self"))
        if base_name(call.name) == "add":
            is_float = isinstance(other, IrTensor) and other.dtype.is_floating_point
            return is_float and call.args["alpha"] == 1
        fill = self.editor.number(other)
        return fill is not None and fill <= _ABSORBS

    def sum_of(self, masks: list[tuple[IrCall, str]]) -> IrTensor | None:
        """The bias that has the effect of all the steps."""
        editor, total = self.editor, None
        for call, scores in masks:
            base, dtype = base_name(call.name), call.output.dtype
            if base == "add":
                other = call.args["other" if scores == "self" else "self"]
                args = {"self": total, "other": other, "alpha": 1}
                total = editor.pointwise("add.Tensor", dtype, **args) if total else other
                continue
            args = {**call.args, scores: total or editor.scalar(0.0, dtype)}
            if base == "masked_fill":
                fill = editor.scalar(call.args["value"], dtype)
                args = {"condition": args["mask"], "self": fill, "other": args["self"]}
            total = editor.pointwise("where.self", dtype, **args)
        return total

    def factor(self) -> float:
        """The product of the numbers that multiply or divide the scores here."""
        product = 1.0
        self.skip_copies()
        while (call := self.peek("mul", "div")) and not call.args.get("rounding_mode"):
            divides = base_name(call.name) == "div"
            scores = "other" if not divides and not call.args["self"].shape else "self"
            number = self.editor.number(call.args["other" if scores == "self" else "self"])
            if not number:
                break
            product *= 1 / number if divides else number
            self.take(call, scores)
            self.skip_copies()
        return product

    def transposed(self, turned: IrTensor) -> IrTensor:
        rank = len(turned.shape)
        order = [*range(rank - 2), rank - 1, rank - 2]
        view = self.editor.producer(unchanged(self.editor, turned), "aten.permute_copy.default")
        if view and source_axes(view) == order:
            source: IrTensor = view.args["self"]
            return source
        return rearranged(self.editor, turned, order)


def _is_last(call: IrCall) -> bool:
    dim = call.args["dim"]
    return (dim if isinstance(dim, list) else [dim]) in ([-1], [len(call.output.shape) - 1])
