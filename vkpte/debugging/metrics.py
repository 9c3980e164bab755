"""How far one array is from another."""

import math
from dataclasses import dataclass

import numpy as np

_CHUNK = 1 << 18
_MASK = 1e30  # The lowest float stands for minus infinity in masks, and would drown all else.
_UNDEFINED = 2.0**62  # What an infinity becomes as an integer, which differs between processors.


@dataclass(frozen=True)
class Error:
    """The measures leave out the elements that are not finite on both sides."""

    max_error: float
    mse: float
    snr_db: float
    """Infinite if the two are equal."""
    cosine: float
    nans: int
    infinities: int
    """`nans` and `infinities` count the elements of the device's result."""
    stray: int
    """Elements that are NaN or infinite on one side, and not the same on the other."""
    peak: float
    """The reference's largest magnitude."""

    @property
    def relative(self) -> float:
        """The error's root mean square over the reference's. Infinite if any element is stray."""
        return math.inf if self.stray else math.pow(10, min(-self.snr_db / 20, 300))

    def exceeds(self, tolerance: float, floor: float = 0.0) -> bool:
        """Whether the error is above `floor` and too large, overall or in a few elements."""
        spread = self.relative > tolerance and math.sqrt(self.mse) > floor
        return bool(self.stray) or spread or self.max_error > 10 * (tolerance * self.peak + floor)


def measure(got: np.ndarray, expected: np.ndarray) -> Error:
    noise = signal = power = product = worst = peak = 0.0
    count = nans = infinities = stray = 0
    got, expected = _reals(got), _reals(expected)
    for start in range(0, got.size, _CHUNK):
        a, b = (side[start : start + _CHUNK].astype(np.float64) for side in (got, expected))
        if expected.dtype == np.int64:
            defined = np.abs(b) < _UNDEFINED
            a, b = a[defined], b[defined]
        plain = (np.abs(a) < _MASK) & (np.abs(b) < _MASK)
        if not plain.all():
            nans, infinities = nans + int(np.isnan(a).sum()), infinities + int(np.isinf(a).sum())
            same = (np.minimum(a, b) >= _MASK) | (np.maximum(a, b) <= -_MASK)
            same |= np.isnan(a) & np.isnan(b)
            finite = np.isfinite(a) & np.isfinite(b)
            stray += int((~finite & ~same).sum())
            a, b = (np.clip(side[finite & ~same], -1e100, 1e100) for side in (a, b))
        difference = a - b
        count += a.size
        # Not `dot`, whose threads cost more than they save on a chunk.
        noise, signal = noise + _inner(difference, difference), signal + _inner(b, b)
        power, product = power + _inner(a, a), product + _inner(a, b)
        worst = max(worst, float(np.abs(difference).max(initial=0)))
        peak = max(peak, float(np.abs(b).max(initial=0)))
    snr = 10 * (_log(signal) - _log(noise)) if noise else math.inf
    lengths = math.sqrt(signal) * math.sqrt(power)
    cosine = max(-1.0, min(product / lengths, 1.0)) if lengths else float(not noise)
    return Error(worst, noise / max(count, 1), snr, cosine, nans, infinities, stray, peak)


def _reals(array: np.ndarray) -> np.ndarray:
    flat = np.ravel(array)
    return flat.view(flat.real.dtype) if flat.dtype.kind == "c" else flat


def _inner(a: np.ndarray, b: np.ndarray) -> float:
    return float(np.einsum("i,i", a, b))


def _log(value: float) -> float:
    return math.log10(value) if value else -math.inf


def is_float(array: np.ndarray) -> bool:
    return array.dtype.kind not in "biu"


def comparable(got: np.ndarray, expected: np.ndarray) -> bool:
    """The device may hold a value in a narrower type of the same kind."""
    return got.shape == expected.shape and is_float(got) == is_float(expected)
