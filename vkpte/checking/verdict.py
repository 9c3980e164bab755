"""How far a file's outputs are from the model's, whether that is too far, and the verdict."""

import itertools
import sys
from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from serialization import ExportError
from vkpte.debugging.metrics import comparable, is_float, measure
from vkpte.debugging.tolerances import OUTPUT_FLOOR

_FLIPS = 0.5
"""The share of an integer output that may differ, where a tie or rounding can decide it."""


@dataclass(frozen=True)
class Verdict:
    """A gap is the error's root mean square over the model's, in the output where it is largest."""

    checked: bool = False
    reason: str | None = None
    """Why the file was not checked."""
    device: str | None = None
    inputs: str | None = None
    gap: float | None = None
    """The gap to the original model, with activations rounded if the file allows that."""
    tolerance: float | None = None
    gap_after_rounding: float | None = None
    """The gap to the model with the file's quantised weights. If it is set, it decides."""
    sizes: tuple[str, ...] = ()
    """The smallest and largest shapes of the first input that were checked beside the sample's."""

    def __str__(self) -> str:
        if not self.checked:
            return f"not checked: {self.reason}"
        gap = f"a gap of {self.gap:.1e} to the model"
        if self.gap_after_rounding is not None:
            gap += f", and {self.gap_after_rounding:.1e} once its weights are rounded alike"
        resized = f", also resized to {', '.join(self.sizes)}" if self.sizes else ""
        inputs = f"{self.inputs}{resized}"
        return f"checked: {gap} (limit {self.tolerance:g}), with {inputs}, on {self.device}"


class _Sides(NamedTuple):
    sizes: str
    got: np.ndarray
    expected: np.ndarray
    drifted: np.ndarray
    """What a GPU that rounds activations would give in place of `got`."""
    untouched: np.ndarray


class Gaps:
    """Pools each output over the calls that give it, since a single number's error says little.

    Args:
        are_logits: leave out each row's mean. Softmax ignores it, and GPT-2's would hide any error.
    """

    def __init__(self, are_logits: bool) -> None:
        self._are_logits = are_logits
        self.tolerances: dict[str, float] = {}
        """By label, the wider tolerances of the outputs that are rounded further than others."""
        self._outputs: dict[str, list[_Sides]] = defaultdict(list)

    @property
    def sizes(self) -> tuple[str, ...]:
        """The sizes that were compared, beside the sample's own."""
        found = (sides.sizes for calls in self._outputs.values() for sides in calls)
        return tuple(dict.fromkeys(filter(None, found)))

    def add(
        self,
        label: str,
        sizes: str,
        got: np.ndarray,
        expected: np.ndarray,
        drifted: np.ndarray,
        untouched: np.ndarray,
    ) -> None:
        """`sizes` names the call's sizes, unless they are the sample's own."""
        if not comparable(got, expected):
            raise ExportError(
                f"{label} is {got.dtype.name}{list(got.shape)}, and the model's is "
                f"{expected.dtype.name}{list(expected.shape)}"
            )
        sides = [got, expected, drifted, untouched]
        if self._are_logits:
            sides = [side - side.mean(-1, keepdims=True) for side in sides]
        self._outputs[label].append(_Sides(sizes, *map(np.ravel, sides)))

    def judge(self, usual: float, is_exact: bool) -> tuple[float, float] | None:
        """The largest gap to what was expected, and the largest to the untouched model.

        None if no output could show a fault. Raises ExportError if one does.
        """
        gaps = []
        # The sample comes first. Each other size is pooled with it, so that a fault has its size.
        for sizes, (label, calls) in itertools.product(("", *self.sizes), self._outputs.items()):
            if not any(sides.sizes == sizes for sides in calls):
                continue
            pooled = [sides for sides in calls if sides.sizes in ("", sizes)]
            place = f"{label} with an input of {sizes}" if sizes else label
            if gap := _judge(place, pooled, max(usual, self.tolerances.get(label, 0)), is_exact):
                gaps.append((gap[0], 0.0 if sizes else gap[1]))
        if not gaps:
            return None
        return max(gap for gap, _ in gaps), max(whole for _, whole in gaps)


def _judge(
    label: str, calls: list[_Sides], tolerance: float, is_exact: bool
) -> tuple[float, float] | None:
    columns = zip(*(sides[1:] for sides in calls), strict=True)
    got, expected, drifted, untouched = map(np.concatenate, columns)
    if not np.isfinite(expected).any() and not np.isfinite(got).any():
        return None
    if not is_float(expected):
        flips = int(np.sum(got != expected))
        if flips > got.size * (tolerance if is_exact else _FLIPS):
            raise ExportError(f"{flips} of the {got.size} elements of {label} differ")
        return flips / got.size, float(np.mean(got != untouched))
    error = measure(got, expected)
    if error.stray:
        raise ExportError(f"{error.stray} elements of {label} are not finite on one side")
    if error.exceeds(tolerance, OUTPUT_FLOOR):
        raise ExportError(
            f"the gap in {label} is {error.relative:.1e}, and {error.max_error:.3g} in one "
            f"element, where {tolerance:g} is allowed"
        )
    if error.relative > tolerance:
        return None  # It is only noise around zero, with no size to be measured against.
    return error.relative, min(measure(drifted, untouched).relative, sys.float_info.max)
