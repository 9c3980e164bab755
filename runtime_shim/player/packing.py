"""The layouts that weights take on the device.

A packing maps equal-sized units of device memory to consecutive ranges of the file, so a weight
can be converted a chunk at a time, and any part of it can be loaded alone. For `ScalePanels`, the
ranges are those of the transposed matrix.
"""

from dataclasses import dataclass

import numpy as np

from runtime_shim.compiler.tensor import INT_MAX, INT_MIN, Encoding
from serialization.rounding import round_up

PANEL = 16
"""The number of a product's output columns whose weights are stored side by side."""


def narrowed(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Contiguous values in a device dtype. An integer that does not fit is an OverflowError."""
    if values.dtype.kind in "iu" and not np.can_cast(values.dtype, np.int32) and values.size:
        for extreme in (int(values.min()), int(values.max())):
            if not INT_MIN <= extreme <= INT_MAX:
                raise OverflowError(f"{extreme} does not fit the device's 32-bit integers")
    if values.dtype == dtype:
        return np.asarray(values, order="C")
    with np.errstate(over="ignore", invalid="ignore"):
        return np.asarray(values, dtype, order="C")


@dataclass(frozen=True)
class Plain:
    """Keeps the elements in the file's order. A unit is one element."""

    source: np.dtype
    encoding: Encoding
    units: int
    granule = 1

    def source_offset(self, unit: int) -> int:
        return unit * self.source.itemsize

    def convert(self, raw: np.ndarray, first: int, last: int) -> np.ndarray:
        return narrowed(raw.view(self.source), self.encoding.numpy)


@dataclass(frozen=True)
class Panels:
    """The layout for matrix products and convolutions. A unit is one panel of 16 columns.

    The file holds [groups, columns, channels, taps * merged]. The device gets, for each group and
    each 16 columns, [taps][words][16]: a tap's run of `merged * channels` values, padded to whole
    32-bit words, with the columns' words interleaved. For int4, `channels` counts bytes.
    A tap is a position in a convolution's kernel, and `merged` neighbouring ones share a run.
    """

    source: np.dtype
    encoding: Encoding
    groups: int
    columns: int
    channels: int
    taps: int = 1
    merged: int = 1
    swap_nibbles: bool = False

    @property
    def run_words(self) -> int:
        return round_up(self.merged * self.channels * self.encoding.numpy.itemsize, 4) // 4

    @property
    def granule(self) -> int:
        return PANEL * self.taps * self.run_words * 32 // self.encoding.bits

    @property
    def units(self) -> int:
        return self.groups * self._panels

    @property
    def _panels(self) -> int:
        return round_up(self.columns, PANEL) // PANEL

    def source_offset(self, unit: int) -> int:
        group, panel = divmod(unit, self._panels)
        row_bytes = self.channels * self.taps * self.merged * self.source.itemsize
        return (group * self.columns + panel * PANEL) * row_bytes

    def convert(self, raw: np.ndarray, first: int, last: int) -> np.ndarray:
        values = narrowed(raw.view(self.source), self.encoding.numpy)
        if self.swap_nibbles:
            values = values << 4 | values >> 4
        runs = values.reshape(-1, self.channels, self.taps * self.merged).swapaxes(1, 2)
        runs = runs.reshape(len(runs), self.taps, -1)
        rows, width = (last - first) * PANEL, self.run_words * 4 // runs.itemsize
        if runs.shape != (rows, self.taps, width):
            real = np.arange(first * PANEL, last * PANEL) % (self._panels * PANEL) < self.columns
            padded = np.zeros((rows, self.taps, width), runs.dtype)
            padded[real, :, : runs.shape[2]] = runs
            runs = padded
        words = np.ascontiguousarray(runs).view(np.uint32).reshape(last - first, PANEL, -1)
        return np.ascontiguousarray(words.swapaxes(1, 2))


@dataclass(frozen=True)
class ScalePanels(Panels):
    """Panels of a matrix that the file holds transposed, as it does scales: [channels, columns]."""

    def ranges(self, first: int, last: int) -> list[tuple[int, int]]:
        """The file's bytes for some units: a range for each channel, or one if they all adjoin."""
        start, end = (self.source_offset(unit) // self.channels for unit in (first, last))
        row = self.groups * self.columns * self.source.itemsize
        if end - start == row:
            return [(0, row * self.channels)]
        return [(at + start, at + end) for at in range(0, row * self.channels, row)]

    def convert(self, raw: np.ndarray, first: int, last: int) -> np.ndarray:
        by_column = raw.view(self.source).reshape(self.channels, -1).T
        return super().convert(by_column.flatten().view(np.uint8), first, last)


Packing = Plain | Panels
