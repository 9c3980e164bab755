"""Checks a call's inputs against what tracing assumed of their sizes, beyond their bounds."""

from collections.abc import Iterable, Sequence
from typing import Any

from serialization import FormatError, InputError
from serialization.extras.conditions import Condition, Size, in_names, size_name


class SizeConditions:
    def __init__(
        self, texts: Iterable[str], names: Sequence[str], known: set[Size], label: str
    ) -> None:
        """`names` are the inputs' names, and `known` lists their sizes as (input, axis) pairs."""
        self._label = label
        self._names = names
        try:
            self._conditions = [Condition(text) for text in texts]
        except ValueError as error:
            raise FormatError(f"{label}: a condition on its sizes is damaged: {error}") from None
        self._sizes = list({size for each in self._conditions for size in each.sizes})
        if unknown := set(self._sizes) - known:
            name = min(size_name(*size) for size in unknown)
            raise FormatError(f"{label}: a condition names the size {name}, which no input has")
        self._accepted: list[int] | None = None

    def check(self, inputs: Sequence[Any]) -> None:
        values = [inputs[position].shape[axis] for position, axis in self._sizes]
        if values == self._accepted:
            return
        sizes = dict(zip(self._sizes, values, strict=True))
        for condition in self._conditions:
            if not condition.holds(sizes):
                found = " and ".join(f"{size_name(*s)} is {sizes[s]}" for s in condition.sizes)
                problem = in_names(f"{condition.text}, but {found}", self._names)
                raise InputError(
                    f"{self._label} was traced only for {problem}; give such sizes, or export it "
                    "again with examples like these"
                )
        self._accepted = values
