"""A constant's bytes in the file, read in bounded chunks and checked against their key."""

import hashlib
from bisect import bisect_left, bisect_right
from collections.abc import Hashable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import numpy as np

from serialization.errors import FileError, IntegrityError
from serialization.io.byte_range import ByteRange
from serialization.named_data import is_digest

_OVERLAP_BYTES = 2 << 20
"""For a blob of at least this size, another thread hashes each chunk while the caller packs it."""


class Blob:
    def __init__(
        self, data: ByteRange, key: str, names: Sequence[str], verify: bool, model_bytes: int = 0
    ) -> None:
        self.data, self.size = data, data.size
        self.chunk_bytes = 1 << 20 if model_bytes >= 200 << 20 else 1 << 18
        """Large chunks load faster but malloc holds on to a few, so small models avoid them."""
        self.label = f"weight {' / '.join(map(repr, names))}" if names else f"constant {key!r}"
        self.bytes_read = 0
        self._key = key
        self._verify = verify and is_digest(key)
        self._stamp = data.stamp()
        self._checked = False
        # Programs share a blob only if its key is a SHA256. One that verifies its weights never
        # shares with one that does not.
        self.identity: Hashable = (key, data.size, verify) if is_digest(key) else object()

    def read(self, bounds: Sequence[int]) -> Iterator[np.ndarray]:
        """The bytes between consecutive offsets. Each array is valid until the next is asked for.

        They can be trusted only once the iteration has ended without an error. The digest is
        computed once, and again if the file is modified.
        """
        stamp = self.data.stamp()
        if stamp != self._stamp and self._verify:
            self._stamp, self._checked = stamp, False
        digest = None
        if self._verify and not self._checked:
            if bounds[0] == 0 and bounds[-1] == self.data.size:
                digest = hashlib.sha256()
            else:
                self._check(self.data.sha256())
        buffer = np.empty(max((b - a for a, b in pairwise(bounds)), default=0), np.uint8)
        with ThreadPoolExecutor(1) as hasher:  # It starts no thread until it is given work.
            for start, end in pairwise(bounds):
                chunk, hashing = buffer[: end - start], None
                self.data.read_into(chunk.data, start)
                self.bytes_read += end - start
                if digest and self.data.size >= _OVERLAP_BYTES:
                    hashing = hasher.submit(digest.update, chunk.data)
                elif digest:
                    digest.update(chunk.data)
                yield chunk
                if hashing:
                    hashing.result()
        if digest:
            self._check(digest.hexdigest())
        elif self.data.stamp() != self._stamp:
            raise FileError(f"{self.data.origin}: changed after it was loaded; load it again")

    def _check(self, digest: str) -> None:
        if digest != self._key:
            raise IntegrityError(
                f"{self.data.origin}: {self.label} does not match its SHA256 {self._key[:12]}...; "
                "the file is damaged or was overwritten, so copy or export it again"
            )
        self._checked = True


class JoinedBlob(Blob):
    """A weight that the file holds in parts, each under its own key: experts, or blocks of rows.

    Reading a range reads and checks only the parts in it. All but the last have one size.
    """

    def __init__(self, parts: Sequence[Blob]) -> None:
        vars(self).update(vars(parts[0]))
        self._parts, self._part_bytes = parts, parts[0].size
        self.size = sum(part.size for part in parts)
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
