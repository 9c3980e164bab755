"""Keeps a model that is larger than memory in files, with only the part in use resident."""

import ctypes
import math
import mmap
import os
import sys
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TypeVar

import numpy as np
import torch

from serialization.errors import FileError
from serialization.rounding import round_up

Part = TypeVar("Part")

CHUNK_ELEMENTS = 1 << 18
_RESIDENT_CHUNKS = 16

LARGE_BYTES = 1 << 17
"""A smaller tensor is not worth a system call."""

_FILE_BYTES = 256 << 20
_PRESENT, _SWAPPED, _IN_FILE = 1 << 63, 1 << 62, 1 << 61  # The bits of an entry in Linux's pagemap.


def page_out(tensor: torch.Tensor) -> None:
    """If its storage lies in a mapped file, give up the pages. They come back when they are read.

    Other systems than Linux take such pages when they need them.
    """
    if sys.platform != "linux" or type(tensor.data) is not torch.Tensor or tensor.is_meta:
        return
    if tensor.layout != torch.strided or tensor.nbytes < LARGE_BYTES:
        return
    storage = tensor.untyped_storage()  # Reading one page maps its neighbours too.
    first = round_up(storage.data_ptr(), mmap.PAGESIZE) // mmap.PAGESIZE
    count = (storage.data_ptr() + storage.nbytes()) // mmap.PAGESIZE - first
    try:
        with open("/proc/self/pagemap", "rb", buffering=0) as pagemap:
            entries = os.pread(pagemap.fileno(), 8 * max(count, 0), 8 * first)
    except OSError:
        return
    pages = np.frombuffer(entries, np.uint64)
    held = pages[pages & np.uint64(_PRESENT | _SWAPPED) != 0]
    # A page that the file does not hold would be lost.
    if len(pages) == count and len(held) and np.all(held & np.uint64(_IN_FILE)):
        address, size = (ctypes.c_size_t(n * mmap.PAGESIZE) for n in (first, count))
        ctypes.CDLL(None).madvise(address, size, mmap.MADV_DONTNEED)


def return_freed_memory() -> None:
    """glibc seldom reuses the holes that aligned temporaries leave, so they would add up."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


def paged(parts: Iterable[Part], *tensors: torch.Tensor) -> Iterator[Part]:
    """Gives the parts, each a chunk of the tensors, and pages the tensors out on the way."""
    for number, part in enumerate(parts, 1):
        yield part
        for tensor in tensors if number % _RESIDENT_CHUNKS == 0 else ():
            page_out(tensor)
    for tensor in tensors:
        page_out(tensor)


def chunks(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    """Bounded views that cover the tensor's own elements in row-major order."""
    return paged(_chunks(tensor), tensor)


def _chunks(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    if tensor.numel() <= CHUNK_ELEMENTS:
        yield tensor
        return
    rows = CHUNK_ELEMENTS // (tensor.numel() // len(tensor))
    if rows:
        yield from tensor.split(rows)
    else:
        for row in tensor:
            yield from _chunks(row)


def copy_paged(target: torch.Tensor, source: torch.Tensor) -> torch.Tensor:
    for own, other in paged(zip(_chunks(target), _chunks(source), strict=True), target, source):
        own.copy_(other)
    return target


def untouched_zeros(shape: Sequence[int]) -> torch.Tensor:
    """float32 zeros that take no memory until they are written. An allocator's may."""
    if (size := 4 * math.prod(shape)) < LARGE_BYTES:
        return torch.zeros(tuple(shape), dtype=torch.float32)
    pages = mmap.mmap(-1, size, access=mmap.ACCESS_COPY)
    return torch.frombuffer(pages, dtype=torch.float32).view(tuple(shape))


class Spill:
    """Makes tensors in temporary files, which have no names and go when their tensors do.

    Args:
        folder: where they are. The system's own folder for such files may be in memory.
        in_memory: this many bytes are given plain memory first.
    """

    def __init__(self, folder: Path | None = None, in_memory: int = 0) -> None:
        self._folder, self._in_memory = folder, in_memory
        self._free: np.ndarray = np.empty(0, np.uint8)

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        size = math.prod(shape) * dtype.itemsize
        self._in_memory -= size
        if size < LARGE_BYTES or self._in_memory >= 0:
            return torch.empty(tuple(shape), dtype=dtype)
        if size > len(self._free):
            self._free = self._map(max(size, min(-2 * self._in_memory, _FILE_BYTES)))
        taken, self._free = self._free[:size], self._free[round_up(size, mmap.PAGESIZE) :]
        return torch.from_numpy(taken).view(dtype).view(tuple(shape))

    def copy(self, tensor: torch.Tensor, dtype: torch.dtype | None = None) -> torch.Tensor:
        return copy_paged(self.empty(tensor.shape, dtype or tensor.dtype), tensor)

    def _map(self, size: int) -> np.ndarray:
        try:
            with tempfile.TemporaryFile(dir=self._folder) as file:
                if hasattr(os, "posix_fallocate"):  # Or a full disk would be a crash.
                    os.posix_fallocate(file.fileno(), 0, size)
                return np.memmap(file, np.uint8, "w+", shape=(size,))
        except OSError as error:
            folder = self._folder or tempfile.gettempdir()
            raise FileError(
                f"{folder}: cannot write a temporary file of {size:,} bytes: {error.strerror}"
            ) from None
