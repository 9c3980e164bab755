"""A weight that the file holds in parts, each under its own key: experts, or blocks of rows."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from itertools import pairwise

import numpy as np

from runtime_shim.player.blob import Blob


class JoinedBlob(Blob):
    """Reading a range reads and checks only the parts in it. All but the last have one size."""

    def __init__(self, parts: Sequence[Blob], part_rows: int) -> None:
        vars(self).update(vars(parts[0]))
        self._parts, self._part_bytes = parts, parts[0].size
        self.size = sum(part.size for part in parts)
        self.part_rows = part_rows
        self.identity = frozenset(enumerate(part.identity for part in parts))  # It keeps its hash.

    def read(self, bounds: Sequence[int]) -> Iterator[np.ndarray]:
        pieces = self._pieces(bounds)
        buffer = np.empty(max((b - a for a, b in pairwise(bounds)), default=0), np.uint8)
        for start, end in pairwise(bounds):
            filled = 0
            while filled < end - start:
                piece = next(pieces)
                buffer[filled : filled + len(piece)] = piece
                filled += len(piece)
            yield buffer[:filled]
        for _ in pieces:  # The last part is checked when its reading ends.
            pass

    def _pieces(self, bounds: Sequence[int]) -> Iterator[np.ndarray]:
        """The bytes, cut at the bounds and between the parts."""
        step = self._part_bytes
        for number in range(bounds[0] // step, -(-bounds[-1] // step)):
            low, high = max(number * step, bounds[0]), min((number + 1) * step, bounds[-1])
            inner = bounds[bisect_right(bounds, low) : bisect_left(bounds, high)]
            yield from self._parts[number].read([at - number * step for at in (low, *inner, high)])
