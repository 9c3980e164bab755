"""Weights that a caller may replace. They are known by name, since equal contents share a key."""

import difflib
import hashlib
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise

import numpy as np

from runtime_shim.player.blob import Blob
from serialization.dtypes import kind_of
from serialization.errors import InputError
from serialization.plan import PackedWeight
from serialization.plan.packing import narrowed


class ReplaceableBlob(Blob):
    """The caller's values if there are any, and else the file's. No other program shares it."""

    def __init__(self, original: Blob, weight: PackedWeight, owner: "Replacements") -> None:
        assert weight.replaceable_as is not None
        name, self.shape = weight.replaceable_as
        super().__init__(original.data, "", [name], False)
        self._original, self._owner = original, owner
        self.size, self.packing = original.size, weight.packing

    def read(self, bounds: Sequence[int]) -> Iterator[np.ndarray]:
        if (values := self._owner.values.get(self)) is None:
            return self._original.read(bounds)
        return (values[start:end] for start, end in pairwise(bounds))

    def stored(self, given: np.ndarray) -> np.ndarray:
        """A copy of the values, as the bytes that the file would have for them."""
        dtype = self.packing.source.numpy()
        if given.shape != self.shape:
            raise InputError(
                f"{self.label} has the shape {list(self.shape)}, and not {list(given.shape)}"
            )
        if kind_of(given.dtype) != kind_of(dtype):
            raise InputError(f"{self.label} holds {dtype}, and not {given.dtype}")
        with np.errstate(over="ignore", invalid="ignore"):
            values = np.array(given, dtype, order="C")
            try:
                held = narrowed(values, self.packing.encoding.numpy)
            except OverflowError as error:
                raise InputError(f"{self.label}: {error}") from None
            kept = (
                np.isfinite(held) == np.isfinite(given) if kind_of(dtype) == "f" else held == given
            )
        if not np.all(kept):
            raise InputError(f"{self.label} is held as {held.dtype}, and a value does not fit that")
        return values.reshape(-1).view(np.uint8)


class Replacements:
    """One program's replaceable weights."""

    def __init__(self) -> None:
        self._blobs: dict[tuple[object, ...], ReplaceableBlob] = {}
        self._by_name: dict[str, list[ReplaceableBlob]] = {}
        self.values: dict[Blob, np.ndarray] = {}
        self._digest: str | None = None
        self.stale: set[Blob] = set()
        """Those whose copies on the device may be out of date."""

    def declare(self, names: Sequence[str], weight: PackedWeight, original: Blob) -> None:
        """Tied weights have several names. Two methods may hold one weight in different types."""
        if (key := _key(weight)) not in self._blobs:
            self._blobs[key] = ReplaceableBlob(original, weight, self)
            for name in names:
                self._by_name.setdefault(name, []).append(self._blobs[key])

    def blob_of(self, weight: PackedWeight) -> Blob:
        """For a declared weight, in any packing."""
        return self._blobs[_key(weight)]

    def layouts(self) -> dict[str, tuple[np.dtype, tuple[int, ...]]]:
        return {n: (b[0].packing.source.numpy(), b[0].shape) for n, b in self._by_name.items()}

    def digest(self) -> str:
        """A SHA256 of the caller's values, which tells one adapter from another."""
        if self._digest is None:
            total = hashlib.sha256()
            for blob in sorted(self.values, key=lambda blob: blob.label):
                total.update(blob.label.encode())
                total.update(self.values[blob].data)
            self._digest = total.hexdigest()
        return self._digest

    def bind(self, given: Mapping[str, np.ndarray | None]) -> None:
        """All are checked before any takes effect. None restores the file's values."""
        changes: dict[Blob, np.ndarray | None] = {}
        for name, array in given.items():
            if name not in self._by_name:
                close = difflib.get_close_matches(str(name), self._by_name, cutoff=0)
                raise InputError(f"{name!r} is not replaceable; some that are: {close}")
            for blob in self._by_name[name]:
                new = None if array is None else blob.stored(array)
                if blob in changes and not np.array_equal(changes[blob], new):  # type: ignore[arg-type]
                    raise InputError(f"{name!r} is tied to a weight that is given other values")
                changes[blob] = new
        self.stale.update(b for b, new in changes.items() if new is not None or b in self.values)
        self._digest = None
        self.values = {b: new for b, new in (self.values | changes).items() if new is not None}


def _key(weight: PackedWeight) -> tuple[object, ...]:
    return weight.replaceable_as, weight.keys, weight.packing.source
