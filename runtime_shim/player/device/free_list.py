"""Best-fit bookkeeping of the free ranges in a block of memory."""

import bisect

from serialization.rounding import round_up

__all__ = ["FreeList", "round_up"]


class FreeList:
    def __init__(self, size: int) -> None:
        self.size = size
        self._ranges = [(0, size)]  # (start, end), sorted and never touching.

    @property
    def unused(self) -> bool:
        return self._ranges == [(0, self.size)]

    def take(self, size: int) -> int | None:
        """Take `size` bytes from the smallest range that fits. Returns the offset, or None."""
        fits = [
            (end - start, i) for i, (start, end) in enumerate(self._ranges) if end - start >= size
        ]
        if not fits:
            return None
        room, index = min(fits)
        start, end = self._ranges[index]
        self._ranges[index : index + 1] = [(start + size, end)] if room > size else []
        return start

    def give(self, start: int, size: int) -> None:
        """Free a range, and merge it with its free neighbours."""
        end = start + size
        first = last = bisect.bisect(self._ranges, (start, end))
        if first and self._ranges[first - 1][1] == start:
            first -= 1
            start = self._ranges[first][0]
        if last < len(self._ranges) and self._ranges[last][0] == end:
            end = self._ranges[last][1]
            last += 1
        self._ranges[first:last] = [(start, end)]
