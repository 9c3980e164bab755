"""A weight: a blob and a packing, with no memory until a dispatch needs it."""

from collections.abc import Hashable, Iterator, Sequence
from itertools import pairwise

import numpy as np

from runtime_shim.player.blob import Blob
from runtime_shim.player.device import Device
from runtime_shim.player.device.memory import Allocation
from serialization.errors import UnsupportedError
from serialization.plan import PackedWeight
from serialization.plan.packing import ScalePanels


class LazyWeight:
    def __init__(self, blob: Blob, record: PackedWeight) -> None:
        self.blob, self.packing, self.nbytes = blob, record.packing, record.nbytes
        self.identity: Hashable = blob.identity, record.packing
        """Equal for weights with the same bytes on the device."""

    def upload(self, device: Device, target: Allocation, start: int, size: int) -> None:
        """Read, check and pack bytes `start` to `start + size` of the device form into `target`."""
        packing, end = self.packing, min(start + size, self.nbytes)
        unit_bytes = packing.granule * packing.encoding.bits // 8
        first, last = start // unit_bytes, -(-end // unit_bytes)
        units = [*range(first, last, max(self.blob.chunk_bytes // unit_bytes, 1)), last]
        overflow = None
        for i, raw in enumerate(self._read(units)):
            try:
                packed = packing.convert(raw, units[i], units[i + 1]).reshape(-1).view(np.uint8)
            except OverflowError as error:
                overflow = error  # Keep reading: a wrong digest would be the better error.
                continue
            at = units[i] * unit_bytes
            skip = max(start - at, 0)
            device.transfer.write(target, at + skip - start, packed[skip : end - at])
        if overflow:
            raise UnsupportedError(f"{self.blob.data.origin}: {self.blob.label}: {overflow}")

    def _read(self, units: Sequence[int]) -> Iterator[np.ndarray]:
        """The file's bytes between consecutive units."""
        packing = self.packing
        if not isinstance(packing, ScalePanels):
            yield from self.blob.read([packing.source_offset(unit) for unit in units])
            return
        for first, last in pairwise(units):
            ranges = packing.ranges(first, last)
            yield np.concatenate([raw for bounds in ranges for raw in self.blob.read(bounds)])
