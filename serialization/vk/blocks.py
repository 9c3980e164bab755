"""Block formats: how a matrix of narrow codes is stored. `blocks.glsl` is the device's decoder.

A row is cut into groups of neighbouring weights, and a weight is `scale * (code - zero)`. Each pair
of groups has a record of 32-bit words: one with their two headers, then the plane of their codes'
high bits, and then that of the low bits. A kernel so reads a row from end to end. If the last group
has no partner, the row ends with its last low bits. Any run of rows is a matrix in the same format.

A plane holds 1, 2 or 4 bits of each code, and is padded to whole words. A word has runs of eight
codes, and byte `j` has codes `2j` and `2j + 1` of each run, in order from its lowest bit. One shift
and one mask therefore leave four codes as bytes.

A header has 16 bits. From the top, they are the scale's exponent (6), the scale's mantissa (4), and
the zero (6), which counts 64ths of the codes' range.
"""

from dataclasses import dataclass

import numpy as np

from serialization.rounding import round_up

PLANES = {3: (2, 1), 4: (4,), 5: (4, 1), 6: (4, 2), 8: (4, 4)}
"""The widths of the low plane and of any high one, by the bits in a code."""
RUN = 8
"""A group is whole runs of this many codes."""
HEADER_BITS = 16
ZERO_STEPS = 64
DROPPED_BITS = 19
"""A scale is a float32 whose lowest bits, this many, are zeros."""
LEAST_SCALE, MOST_SCALE = 2.0**-40, 1.9375 * 2.0**23
_LEAST_SCALE_BITS = int(np.float32(LEAST_SCALE).view(np.uint32))


@dataclass(frozen=True)
class BlockFormat:
    bits: int
    group: int

    def __post_init__(self) -> None:
        if type(self.bits) is not int or self.bits not in PLANES:
            raise ValueError(f"no block format has codes of {self.bits!r} bits")
        if type(self.group) is not int or self.group <= 0 or self.group % RUN:
            raise ValueError(f"a group of {self.group!r} codes is not a multiple of {RUN}")

    def row_bytes(self, depth: int) -> int:
        if depth <= 0 or depth % self.group:
            raise ValueError(f"groups of {self.group} do not divide a row of {depth}")
        records, rest = divmod(depth, 2 * self.group)
        sizes = self._record_bytes
        last = sum(sizes[:-1]) + round_up(rest * PLANES[self.bits][0], 32) // 8 if rest else 0
        return records * sum(sizes) + last

    def pack(self, codes: np.ndarray, scales: np.ndarray, zeros: np.ndarray) -> np.ndarray:
        """uint8 codes [rows, depth], and float32 [rows, groups] that a header can hold exactly."""
        (count, depth), (low, *high) = codes.shape, PLANES[self.bits]
        headers = (scales.view(np.uint32) - _LEAST_SCALE_BITS >> DROPPED_BITS) * ZERO_STEPS
        headers += (zeros * (ZERO_STEPS / 2**self.bits)).astype(np.uint32)
        pairs = _padded(codes, 2 * self.group).reshape(-1, 2 * self.group)
        parts = [
            np.ascontiguousarray(_padded(headers, 2), "<u2").reshape(-1, 2).view("<u4"),
            *(_plane(pairs >> low, width) for width in high),
            _plane(pairs & (1 << low) - 1, low),
        ]
        rows = np.concatenate(parts, axis=1).reshape(count, -1).view(np.uint8)
        return rows[:, : self.row_bytes(depth)]

    def unpack(self, rows: np.ndarray, depth: int) -> np.ndarray:
        """The float32 weights that uint8 [rows, row_bytes] stands for."""
        sizes, (low, *high), pair = self._record_bytes, PLANES[self.bits], 2 * self.group
        records = _padded(rows, sum(sizes)).reshape(-1, sum(sizes))
        first, *high_plane, low_plane = np.split(records, np.cumsum(sizes)[:-1], axis=1)
        codes = _codes(low_plane, low)[:, :pair]
        for plane, width in zip(high_plane, high, strict=True):
            codes |= _codes(plane, width)[:, :pair] << low
        headers = np.ascontiguousarray(first).view("<u2")[..., None].astype(np.uint32)
        scales = ((headers // ZERO_STEPS << DROPPED_BITS) + _LEAST_SCALE_BITS).view(np.float32)
        zeros = (headers % ZERO_STEPS).astype(np.float32) * (2**self.bits / ZERO_STEPS)
        weights: np.ndarray = (codes.reshape(-1, 2, self.group) - zeros) * scales
        return weights.reshape(-1, round_up(depth, pair))[:, :depth]

    @property
    def _record_bytes(self) -> list[int]:
        widths = reversed(PLANES[self.bits])
        return [4, *(round_up(2 * self.group * width, 32) // 8 for width in widths)]


def _padded(rows: np.ndarray, step: int) -> np.ndarray:
    spare = -rows.shape[1] % step
    return np.pad(rows, [(0, 0), (0, spare)]) if spare else rows


def _plane(values: np.ndarray, width: int) -> np.ndarray:
    both = np.ascontiguousarray(_padded(values, 32 // width)).view("<u2")
    runs = (both | both >> 8 - width).astype(np.uint8).view("<u4")
    words = runs[:, :: 4 // width].copy()
    for run in range(1, 4 // width):
        words |= runs[:, run :: 4 // width] << 2 * width * run
    return words


def _codes(plane: np.ndarray, width: int) -> np.ndarray:
    words, mask = np.ascontiguousarray(plane).view("<u4"), (1 << width) - 1
    runs = np.stack([words >> 2 * width * run for run in range(4 // width)], -1)
    pairs = runs.view(np.uint8).astype("<u2")
    both: np.ndarray = pairs & mask | (pairs >> width & mask) << 8
    return both.view(np.uint8).reshape(len(plane), plane.shape[1] * 8 // width)
