"""A mask as a truth table: its value for each answer to a few questions about a query and a key.

The table is computed by the mask's own operators, so it does not matter how the mask is spelled.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from serialization.operator_table import Trait, base_name, family, has_trait
from vulkan_backend.ir.graph import IrCall, IrTensor, Size, is_constant, map_values
from vulkan_backend.passes.attention.bounds import Line, behind_view, line_of, stored, through
from vulkan_backend.passes.attention.editor import ONE, POINTWISE, Editor, size_along
from vulkan_backend.passes.attention.views import repeated

_MAX_QUESTIONS = 8
_MAX_DEPTH = 40
_FILLS = {"full": "fill_value", "full_like": "fill_value", "scalar_tensor": "s"}
# Two values of a float that passes through these show what becomes of any other.
_PASS_FLOATS = ("add", "where", "masked_fill")
# Each comparison of `a` and `b`, from whether a < b and whether a <= b.
_COMPARISONS = {
    "lt": lambda less, _: less,
    "le": lambda _, at_most: at_most,
    "ge": lambda less, _: ~less,
    "gt": lambda _, at_most: ~at_most,
    "eq": lambda less, at_most: ~less & at_most,
    "ne": lambda less, at_most: less | ~at_most,
}

Question = Line | IrTensor
"""Whether the key's index is at most this line, which has no slope; or whether this tensor is true.

A tensor of floats stands in a table as 0 and 1.
"""


@dataclass(frozen=True)
class TruthTable:
    questions: tuple[Question, ...]
    values: torch.Tensor
    """An axis for each question, with no and then yes."""

    def over(self, questions: tuple[Question, ...]) -> torch.Tensor:
        """The values, laid out to broadcast in a table of these questions, which has its own."""
        places = [questions.index(question) for question in self.questions]
        order = sorted(range(len(places)), key=places.__getitem__)
        shape = [2 if at in places else 1 for at in range(len(questions))] if places else []
        return self.values.permute(order).reshape(shape)


def is_bias(question: Question) -> bool:
    return isinstance(question, IrTensor) and question.dtype.is_floating_point


class Tabulator:
    """Axes are the keys' axis of a value, counted from the end."""

    def __init__(self, editor: Editor) -> None:
        self._editor = editor
        self._tables: dict[tuple[IrTensor, int], TruthTable | None] = {}

    def table(self, value: IrTensor, axis: int, depth: int = _MAX_DEPTH) -> TruthTable | None:
        if (value, axis) not in self._tables:
            call = self._editor.producer(value) if depth else None
            found = call and self._of_call(call, axis, depth - 1)
            if not found and (is_constant(value) or value.dtype == torch.bool or not value.shape):
                found = self.measured(value, axis)
            # Only what leads to a range is worth taking apart.
            if not found or (found.questions and not _has_lines(found)):
                is_asked = value.dtype == torch.bool or value.dtype.is_floating_point
                found = (
                    TruthTable((value,), torch.tensor([0, 1]).to(value.dtype)) if is_asked else None
                )
            self._tables[value, axis] = found
        return self._tables[value, axis]

    def _of_call(self, call: IrCall, axis: int, depth: int) -> TruthTable | None:
        base = base_name(call.name)
        if base in _FILLS:
            fill = call.args[_FILLS[base]]
            return (
                None if isinstance(fill, Size) else TruthTable((), _scalar(fill, call.output.dtype))
            )
        if family(call.name) in POINTWISE or has_trait(call.name, Trait.CAST):
            compared = self._compared(call, axis) if base in _COMPARISONS else None
            return compared or self._combined(call, axis, depth)
        if size_along(call.output, axis) == ONE or not (behind := behind_view(call, axis)):
            return None
        if (table := self.table(call.args["self"], behind[0], depth)) is None:
            return None
        questions = tuple(
            through(self._editor, call, question - Line(offset=behind[1]))
            if isinstance(question, Line)
            else repeated(self._editor, call, question)
            for question in table.questions
        )
        return TruthTable(questions, table.values)

    def _compared(self, call: IrCall, axis: int) -> TruthTable | None:
        base, left, right = base_name(call.name), call.args["self"], call.args["other"]
        absolute = self._editor.producer(left, "aten.abs.default")
        if absolute and base not in ("eq", "ne"):
            # |a| < b is a < b and -a < b, and so on.
            sides = [self._ordered(base, absolute.args["self"], right, axis, s) for s in (1, -1)]
            if sides[0] and sides[1]:
                questions = tuple(dict.fromkeys(sides[0].questions + sides[1].questions))
                first, second = sides[0].over(questions), sides[1].over(questions)
                return TruthTable(questions, first & second if base[0] == "l" else first | second)
        return self._ordered(base, left, right, axis, 1)

    def _ordered(self, base: str, left: Any, right: Any, axis: int, sign: int) -> TruthTable | None:
        a, b = (line_of(self._editor, side, axis) for side in (left, right))
        if a is None or b is None or abs((gap := a * sign - b).slope) != 1:
            return None
        # The gap is zero at this index, and grows with the index if its slope is positive.
        zero = Line(0, gap.offset, gap.terms) * -gap.slope
        before, up_to = torch.tensor([[False], [True]]), torch.tensor([[False, True]])
        less, at_most = (before, up_to) if gap.slope > 0 else (~up_to, ~before)
        values = _COMPARISONS[base](less, at_most)
        both = zero - Line(offset=1), zero
        return TruthTable(
            tuple(q for q, size in zip(both, values.shape, strict=True) if size > 1),
            values.squeeze(),
        )

    def _combined(self, call: IrCall, axis: int, depth: int) -> TruthTable | None:
        tables: dict[Any, TruthTable] = {}
        for source in call.inputs():
            if isinstance(source, Size) or not (table := self.table(source, axis, depth)):
                return None
            tables[source] = table
        questions = tuple(dict.fromkeys(q for table in tables.values() for q in table.questions))
        if len(questions) > _MAX_QUESTIONS or call.evaluate is None:
            return None
        if any(map(is_bias, questions)) and base_name(call.name) not in _PASS_FLOATS:
            return None
        values = call.evaluate(map_values(call.args, lambda value: tables[value].over(questions)))
        return TruthTable(questions, values.to(call.output.dtype).expand([2] * len(questions)))

    def measured(self, value: IrTensor, axis: int) -> TruthTable | None:
        """For a tensor that no input decides: one value within a range of keys, another outside."""
        held = self._editor.known(value) if value.numel else None
        if held is None:
            return None
        flat = held.detach().flatten()
        same = flat == flat[0]
        if same.all():
            return TruthTable((), flat[0].clone())
        other = flat[same.numpy().argmin()]
        if value.dynamic or size_along(value, axis) == ONE or not (same | (flat == other)).all():
            return None
        for inside, outside in ((flat[0], other), (other, flat[0])):
            if ends := _ends((held == inside).numpy(), axis):
                is_inside = torch.tensor([[False, True], [False, False]])
                values, questions = torch.where(is_inside, inside, outside), []
                if (ends[1] == held.shape[axis] - 1).all():
                    values = values[..., 1]
                else:
                    questions.append(Line(terms=((1, stored(ends[1])),)))
                if not ends[0].any():
                    return TruthTable(tuple(questions), values[0])
                return TruthTable((Line(0, -1, ((1, stored(ends[0])),)), *questions), values)
        return None


def _has_lines(table: TruthTable) -> bool:
    return any(isinstance(question, Line) for question in table.questions)


def _scalar(number: float, dtype: torch.dtype) -> torch.Tensor:
    return torch.tensor(number, dtype=torch.float64 if type(number) is float else None).to(dtype)


def _ends(inside: np.ndarray, axis: int) -> tuple[torch.Tensor, torch.Tensor] | None:
    """The first and the last true place along the axis, if no false one lies between them."""
    count = np.count_nonzero(inside, axis, keepdims=True)
    first = inside.argmax(axis, keepdims=True)
    last = inside.shape[axis] - 1 - np.flip(inside, axis).argmax(axis, keepdims=True)
    last[count == 0] = -1
    if (last - first + 1 != count).any():
        return None
    return torch.from_numpy(first).int(), torch.from_numpy(last).int()
