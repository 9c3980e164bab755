"""How elements are held on the device, and the layouts that weights take there.

A packing maps equal-sized units of device memory to consecutive ranges of the file, so a weight
can be converted a chunk at a time, and any part of it can be loaded alone. For `ScalePanels`, the
ranges are those of the transposed matrix.
"""

from enum import IntEnum

import msgspec
import numpy as np

from serialization.dtypes import ScalarType
from serialization.rounding import round_up

INT_MIN, INT_MAX = -(2**31), 2**31 - 1

PANEL = 16
"""The number of a product's output columns whose weights are stored side by side."""


class Record(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """A part of a plan. Its bytes list its fields in order, so a change needs a new version."""


class Encoding(IntEnum):
    """How elements are held on the device. The numbers match common.glsl.

    A tensor's dtype is one of F32, F16, I32, I64, BOOL, I8 and U8, and kernels write only those.
    Integers take a 32-bit word each, so threads never share one. The rest are only read.
    """

    ABSENT = 0
    F32 = 1
    F16 = 2
    BF16 = 3
    FLOAT_SCALAR = 4
    I32 = 5
    I64 = 6
    BOOL = 7
    I8 = 8
    U8 = 9
    PACKED_I8 = 10
    PACKED_U8 = 11
    PACKED_I4 = 12
    INT_SCALAR = 13
    IOTA = 14

    @property
    def is_float(self) -> bool:
        return self <= Encoding.FLOAT_SCALAR

    @property
    def bits(self) -> int:
        return _BITS.get(self, 32)

    @property
    def per_word(self) -> int:
        return 32 // self.bits

    @property
    def numpy(self) -> np.dtype:
        """The host type with the same bytes."""
        if self == Encoding.BF16:
            return ScalarType.bfloat16.numpy()
        return np.dtype(_NUMPY.get(self, np.int32))


_BITS = {Encoding.F16: 16, Encoding.BF16: 16, Encoding.PACKED_I8: 8, Encoding.PACKED_U8: 8}
_BITS[Encoding.PACKED_I4] = 4
_NUMPY = {
    Encoding.F32: np.float32,
    Encoding.F16: np.float16,
    Encoding.PACKED_I8: np.int8,
    Encoding.PACKED_U8: np.uint8,
    Encoding.PACKED_I4: np.uint8,
}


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


class Plain(Record, frozen=True, tag=True):
    """Keeps the elements in the file's order. A unit is one element."""

    source: ScalarType
    encoding: Encoding
    units: int

    @property
    def granule(self) -> int:
        return 1

    def source_offset(self, unit: int) -> int:
        return unit * self.source.itemsize

    def convert(self, raw: np.ndarray, first: int, last: int) -> np.ndarray:
        return narrowed(raw.view(self.source.numpy()), self.encoding.numpy)


class Panels(Record, frozen=True, tag=True):
    """The layout for matrix products and convolutions. A unit is one panel of 16 columns.

    The file holds [groups, columns, channels, taps * merged]. The device gets, for each group and
    each 16 columns, [taps][words][16]: a tap's run of `merged * channels` values, padded to whole
    32-bit words, with the columns' words interleaved. For int4, `channels` counts bytes.
    A tap is a position in a convolution's kernel, and `merged` neighbouring ones share a run.
    """

    source: ScalarType
    encoding: Encoding
    groups: int
    columns: int
    channels: int
    taps: int = 1
    merged: int = 1
    swap_nibbles: bool = False

    @property
    def run_words(self) -> int:
        return round_up(self.merged * self.channels * max(self.encoding.bits // 8, 1), 4) // 4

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
        values = narrowed(raw.view(self.source.numpy()), self.encoding.numpy)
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


class ScalePanels(Panels, frozen=True):
    """Panels of a matrix that the file holds transposed, as it does scales: [channels, columns]."""

    def ranges(self, first: int, last: int) -> list[tuple[int, int]]:
        """The file's bytes for some units: a range for each channel, or one if they all adjoin."""
        start, end = (self.source_offset(unit) // self.channels for unit in (first, last))
        row = self.groups * self.columns * self.source.itemsize
        if end - start == row:
            return [(0, row * self.channels)]
        return [(at + start, at + end) for at in range(0, row * self.channels, row)]

    def convert(self, raw: np.ndarray, first: int, last: int) -> np.ndarray:
        by_column = raw.view(self.source.numpy()).reshape(self.channels, -1).T
        return super().convert(by_column.flatten().view(np.uint8), first, last)


Packing = Plain | Panels | ScalePanels
