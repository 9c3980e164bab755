"""A constant's bytes under their SHA256, streamed from the model's own memory."""

import hashlib
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, replace
from typing import IO

import torch

from serialization.errors import IntegrityError
from vulkan_backend.ir.constant import Constant, chunks, identity
from vulkan_backend.ir.paging import Spill, return_freed_memory

_TRIM_BYTES = 1 << 20


@dataclass(eq=False)
class HashedConstant:
    """Some `rows` of a constant or all of it, row-major, converted a chunk at a time."""

    constant: Constant
    dtype: torch.dtype
    rows: slice | None
    key: str
    size: int
    head: bytes
    tag: str | None

    def write(self, file: IO[bytes]) -> None:
        """Hashes again on the way, since the model may have changed after it was lowered."""
        digest, tensor = hashlib.sha256(), _load(self.constant, self.dtype)
        for piece in _pieces(tensor[self.rows] if self.rows else tensor, self.dtype):
            digest.update(piece)
            file.write(piece)
        if digest.hexdigest() != self.key:
            name = ", ".join(self.constant.names) or self.key
            raise IntegrityError(
                f"weight '{name}' changed between lowering and writing; leave the model "
                "untouched until the file is written, or lower it again"
            )


class Hashes:
    """Hashes a tensor once, however many partitions and methods read it."""

    def __init__(self, spill: Spill | None = None) -> None:
        self._spill = spill or Spill()
        self._known: dict[Hashable, list[HashedConstant]] = {}

    def of(
        self, constant: Constant, dtype: torch.dtype, part_rows: int = 0
    ) -> list[HashedConstant]:
        """One blob, or one for each `part_rows` rows."""
        tensor = _load(constant, dtype)
        if part_rows and not constant.holds(tensor):  # Or each part would compute all of it again.
            tensor = self._spill.copy(tensor)
            constant = Constant.of(tensor, constant.names, constant.tag)
        key = (identity(tensor) if constant.holds(tensor) else constant), dtype, part_rows
        if key not in self._known:
            starts = range(0, len(tensor), part_rows) if part_rows else ()
            parts: list[slice | None] = [slice(start, start + part_rows) for start in starts]
            self._known[key] = [_hashed(constant, tensor, dtype, rows) for rows in parts or [None]]
        return [replace(blob, constant=constant, tag=constant.tag) for blob in self._known[key]]


def _hashed(
    constant: Constant, tensor: torch.Tensor, dtype: torch.dtype, rows: slice | None
) -> HashedConstant:
    digest, size, head = hashlib.sha256(), 0, b""
    for piece in _pieces(tensor[rows] if rows else tensor, dtype):
        digest.update(piece)
        size += len(piece)
        head += bytes(piece[: 64 - len(head)])
    return HashedConstant(constant, dtype, rows, digest.hexdigest(), size, head, constant.tag)


def _load(constant: Constant, dtype: torch.dtype) -> torch.Tensor:
    tensor = constant.load()
    if tensor.nbytes > _TRIM_BYTES and (constant.sources or tensor.dtype != dtype):
        return_freed_memory()
    return tensor


def _pieces(tensor: torch.Tensor, dtype: torch.dtype) -> Iterator[memoryview]:
    for chunk in chunks(tensor):
        if chunk.numel():
            dense = chunk.to("cpu", dtype).resolve_conj().resolve_neg().contiguous()
            # A one-element view counts as contiguous whatever its stride.
            flat = dense.as_strided((dense.numel(),), (1,))
            yield flat.view(torch.uint8).numpy().data
