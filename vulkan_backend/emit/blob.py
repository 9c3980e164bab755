"""A constant's bytes under their SHA256, streamed from the model's own memory."""

import ctypes
import hashlib
import sys
from collections.abc import Iterator
from typing import IO

import torch

from serialization.errors import IntegrityError
from vulkan_backend.ir.constant import Constant, chunks

_TRIM_BYTES = 1 << 20


class HashedConstant:
    """The elements of `constant`, row-major, converted to `dtype` a chunk at a time."""

    def __init__(self, constant: Constant, dtype: torch.dtype) -> None:
        self.constant, self.dtype, self.tag = constant, dtype, constant.tag
        digest, self.size, self.head = hashlib.sha256(), 0, b""
        for piece in self._pieces():
            digest.update(piece)
            self.size += len(piece)
            self.head += bytes(piece[: 64 - len(self.head)])
        self.key = digest.hexdigest()

    def write(self, file: IO[bytes]) -> None:
        """Hashes again on the way, since the model may have changed after it was lowered."""
        digest = hashlib.sha256()
        for piece in self._pieces():
            digest.update(piece)
            file.write(piece)
        if digest.hexdigest() != self.key:
            name = ", ".join(self.constant.names) or self.key
            raise IntegrityError(
                f"weight '{name}' changed between lowering and writing; leave the model "
                "untouched until the file is written, or lower it again"
            )

    def _pieces(self) -> Iterator[memoryview]:
        tensor = self.constant.load()
        if tensor.nbytes > _TRIM_BYTES and (self.constant.sources or tensor.dtype != self.dtype):
            _return_freed_memory()
        for chunk in chunks(tensor):
            if chunk.numel():
                dense = chunk.to("cpu", self.dtype).resolve_conj().resolve_neg().contiguous()
                # A one-element view counts as contiguous whatever its stride.
                flat = dense.as_strided((dense.numel(),), (1,))
                yield flat.view(torch.uint8).numpy().data


def _return_freed_memory() -> None:
    """glibc seldom reuses the holes that aligned temporaries leave, so they would add up."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)
