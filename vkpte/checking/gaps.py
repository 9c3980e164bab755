"""How far a file's outputs are from the model's, and whether that is too far."""

import sys
from collections import defaultdict

import numpy as np

from serialization import ExportError
from vkpte.debugging.metrics import comparable, is_float, measure
from vkpte.debugging.tolerances import OUTPUT_FLOOR

_FLIPS = 0.5
"""The share of an integer output that may differ, where a tie or rounding can decide it."""


class Gaps:
    """Pools each output over the calls that give it, since a single number's error says little.

    Args:
        are_logits: leave out each row's mean. Softmax ignores it, and GPT-2's would hide any error.
    """

    def __init__(self, are_logits: bool) -> None:
        self._are_logits = are_logits
        self.tolerances: dict[str, float] = {}
        """For the outputs that are rounded further than the others."""
        self._outputs: dict[str, list[list[np.ndarray]]] = defaultdict(list)

    def add(self, label: str, got: np.ndarray, expected: np.ndarray, untouched: np.ndarray) -> None:
        if not comparable(got, expected):
            raise ExportError(
                f"{label} is {got.dtype.name}{list(got.shape)}, and the model's is "
                f"{expected.dtype.name}{list(expected.shape)}"
            )
        sides = [got, expected, untouched]
        if self._are_logits:
            sides = [side - side.mean(-1, keepdims=True) for side in sides]
        self._outputs[label].append([np.ravel(side) for side in sides])

    def judge(self, usual: float, is_exact: bool) -> tuple[float, float] | None:
        """The largest gap to what was expected, and the largest to the untouched model.

        None if no output could show a fault. Raises ExportError if one does.
        """
        gaps = []
        for label, calls in self._outputs.items():
            tolerance = max(usual, self.tolerances.get(label, 0))
            got, expected, untouched = map(np.concatenate, zip(*calls, strict=True))
            if not np.isfinite(expected).any() and not np.isfinite(got).any():
                continue
            if not is_float(expected):
                flips = int(np.sum(got != expected))
                if flips > got.size * (tolerance if is_exact else _FLIPS):
                    raise ExportError(f"{flips} of the {got.size} elements of {label} differ")
                gaps.append((flips / got.size, float(np.mean(got != untouched))))
                continue
            error = measure(got, expected)
            if error.stray:
                raise ExportError(f"{error.stray} elements of {label} are not finite on one side")
            if error.exceeds(tolerance, OUTPUT_FLOOR):
                raise ExportError(
                    f"the gap in {label} is {error.relative:.1e}, and {error.max_error:.3g} in one "
                    f"element, where {tolerance:g} is allowed"
                )
            # Otherwise it is only noise around zero, with no size to be measured against.
            if error.relative <= tolerance:
                whole = measure(got, untouched).relative
                gaps.append((error.relative, min(whole, sys.float_info.max)))
        return (max(gap for gap, _ in gaps), max(whole for _, whole in gaps)) if gaps else None
