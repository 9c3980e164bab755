"""How far a runtime's answer may be from the expected one."""

from collections.abc import Sequence

import numpy as np

TOLERANCE = 1e-3
ROUNDED_TOLERANCE = 0.02
"""For a runtime that rounds activations to 16 bits or to 8."""


def relative_error(outputs: Sequence[np.ndarray], expected: Sequence[np.ndarray]) -> float:
    """The largest gap over the largest expected value, in the worst output. NaN is infinite."""
    if [output.shape for output in outputs] != [output.shape for output in expected]:
        return float("inf")
    gaps = [
        np.abs(got.astype("f8") - want).max(initial=0) / (np.abs(want).max(initial=0) or 1)
        for got, want in zip(outputs, expected, strict=True)
    ]
    return float("inf") if np.isnan(gaps).any() else float(max(gaps, default=0))
