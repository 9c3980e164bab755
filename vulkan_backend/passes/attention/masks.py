"""Turns a mask into each row's range of keys, and the bias that is left."""

import math
from typing import NamedTuple

import torch

from vulkan_backend.ir.graph import IrTensor
from vulkan_backend.passes.attention.bounds import Line, computed
from vulkan_backend.passes.attention.editor import Editor, Extent, size_along
from vulkan_backend.passes.attention.tables import Question, Tabulator, TruthTable, is_bias

# The lowest float16. Beside any key that is seen, a key with this bias has no weight.
_HIDES = -65504.0


class Visibility(NamedTuple):
    """Each broadcasts against the scores."""

    bias: IrTensor | None = None
    first: IrTensor | None = None
    last: IrTensor | None = None


class MaskReader:
    """The layers of a model share a mask, and so they share what it becomes."""

    def __init__(self, editor: Editor) -> None:
        self._editor = editor
        self._tabulator = Tabulator(editor)
        self._read: dict[tuple[IrTensor, Extent], Visibility] = {}

    def visibility(self, mask: IrTensor, key: IrTensor) -> Visibility:
        keys = size_along(key, -2)
        if (mask, keys) not in self._read:
            found = self._of_table(mask, self._tabulator.table(mask, -1), keys)
            if found.bias is mask:
                measured = self._of_table(mask, self._tabulator.measured(mask, -1), keys)
                found = found if measured.bias is mask else measured
            self._read[mask, keys] = found
        return self._read[mask, keys]

    def _of_table(self, mask: IrTensor, table: TruthTable | None, keys: Extent) -> Visibility:
        if table is None or not table.questions or size_along(mask, -1)[0] == 1:
            return Visibility(mask)
        values = table.values.double()
        if mask.dtype == torch.bool:
            values = values.log()
        if not (seen := ~(values <= _HIDES)).any():
            return Visibility(mask)
        # The answers that every seen key gives.
        answers = {
            question: bool(answer)
            for axis, question in enumerate(table.questions)
            for answer in (0, 1)
            if not seen.select(axis, 1 - answer).any()
        }
        lines = [(q, answer) for q, answer in answers.items() if isinstance(q, Line)]
        first = self._tightest("maximum", [q + Line(offset=1) for q, yes in lines if not yes])
        last = self._tightest("minimum", [q for q, yes in lines if yes])
        bias = self._rest(mask, table, values, answers)
        # A finite bias hides nothing in a row that has no better key.
        if (values[~seen] > -math.inf).any() and (bias or not self._all_see(first, last, keys)):
            return Visibility(mask)
        return Visibility(bias, first, last)

    def _tightest(self, name: str, lines: list[Line]) -> IrTensor | None:
        bound = None
        for tensor in (computed(self._editor, line) for line in lines):
            if bound is not None:
                dtype = torch.promote_types(bound.dtype, tensor.dtype)
                tensor = self._editor.pointwise(f"{name}.default", dtype, self=bound, other=tensor)
            bound = tensor
        return bound

    def _rest(
        self, mask: IrTensor, table: TruthTable, values: torch.Tensor, answers: dict[Question, bool]
    ) -> IrTensor | None:
        """What the mask does within the ranges: nothing, what one of its parts does, or more."""
        left = [q for q in table.questions if not (isinstance(q, Line) and q in answers)]
        within = values[
            tuple(slice(None) if q in left else int(answers[q]) for q in table.questions)
        ]
        if not within.any():
            return None
        if len(left) != 1 or isinstance(part := left[0], Line):
            return mask
        if within.tolist() == ([0, 1] if is_bias(part) else [-math.inf, 0]):
            return part
        if within.tolist() == [0, -math.inf] and not is_bias(part):
            return self._editor.pointwise("logical_not.default", torch.bool, self=part)
        return mask

    def _all_see(self, first: IrTensor | None, last: IrTensor | None, keys: Extent) -> bool:
        """Whether every row is sure to see a key, whatever the inputs and their sizes."""
        count, varies = keys
        low = self._editor.known(first) if first else torch.tensor(0)
        high = self._editor.known(last) if last else torch.tensor(count)
        if low is None or high is None:
            return False
        return bool((low.clamp(min=0) <= high.clamp(max=0 if varies else count - 1)).all())
