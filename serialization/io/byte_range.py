"""Lazy windows on a file or on bytes.

Files are read by position and never mapped: a mapping counts towards the process's memory, and
turns a file that is truncated later into SIGBUS instead of an error.
"""

import hashlib
import io
import os
import stat
import threading
import weakref
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from typing import BinaryIO, Protocol

from serialization.errors import FileError, FormatError

CHUNK_BYTES = 2**20
StrPath = str | os.PathLike[str]


class _Source(Protocol):
    origin: str

    def fill(self, buffer: memoryview, offset: int) -> None: ...
    def stamp(self) -> Hashable: ...
    def close(self) -> None: ...


class _Memory:
    def __init__(self, view: memoryview, origin: str) -> None:
        self._view = view
        self.origin = origin

    def fill(self, buffer: memoryview, offset: int) -> None:
        buffer[:] = self._view[offset : offset + len(buffer)]

    def stamp(self) -> Hashable:
        return len(self._view)

    def close(self) -> None:
        """The bytes belong to the caller."""


class _File:
    def __init__(self, path: StrPath) -> None:
        self.origin = os.fsdecode(path)
        try:
            # Checked before opening, because opening a pipe blocks.
            if not stat.S_ISREG(os.stat(path).st_mode):
                raise FileError(f"{self.origin}: not a regular file")
            self._file = io.FileIO(path, "r")
        except OSError as error:
            raise FileError(f"{self.origin}: cannot open: {error.strerror}") from None
        except ValueError as error:
            raise FileError(f"{self.origin!r}: not a usable path: {error}") from None
        self._finalizer = weakref.finalize(self, self._file.close)
        self._seek_lock = threading.Lock()

    def fill(self, buffer: memoryview, offset: int) -> None:
        done = 0
        while done < len(buffer):
            try:
                count = self._read(buffer[done : done + 2**30], offset + done)
            except (OSError, ValueError) as error:
                raise FileError(f"{self.origin}: cannot read: {error}") from None
            if not count:
                raise FileError(
                    f"{self.origin}: ends before byte {offset + len(buffer)}; "
                    "it was truncated after it was opened, so load it again"
                )
            done += count

    def _read(self, buffer: memoryview, offset: int) -> int | None:
        if hasattr(os, "preadv"):
            return os.preadv(self._file.fileno(), [buffer], offset)
        with self._seek_lock:
            self._file.seek(offset)
            return self._file.readinto(buffer)

    def stamp(self) -> tuple[int, int]:
        try:
            status = os.fstat(self._file.fileno())
        except (OSError, ValueError) as error:
            raise FileError(f"{self.origin}: cannot read: {error}") from None
        return status.st_size, status.st_mtime_ns

    def close(self) -> None:
        self._finalizer()


@dataclass(frozen=True, slots=True)
class ByteRange:
    """`size` bytes at `offset` of a file or buffer, read only on request. Thread-safe."""

    _source: _Source
    offset: int
    size: int

    @classmethod
    def open(cls, path: StrPath) -> "ByteRange":
        """The whole file. It stays open until `close()`, or until its last range is dropped."""
        file = _File(path)
        return cls(file, 0, file.stamp()[0])

    @classmethod
    def from_bytes(
        cls, data: bytes | bytearray | memoryview, origin: str = "<bytes>"
    ) -> "ByteRange":
        view = memoryview(data)
        view = view.cast("B") if view.c_contiguous and view.nbytes else memoryview(view.tobytes())
        return cls(_Memory(view, origin), 0, len(view))

    @property
    def origin(self) -> str:
        """The file's path, for messages."""
        return self._source.origin

    def slice(self, offset: int, size: int, what: str = "data") -> "ByteRange":
        self._check(offset, size, what)
        return ByteRange(self._source, self.offset + offset, size)

    def read_into(self, buffer: memoryview, offset: int = 0) -> None:
        """Fill all of a contiguous `buffer`, starting `offset` bytes into the range."""
        view = memoryview(buffer)
        self._check(offset, view.nbytes, "data")
        if view.nbytes:
            self._source.fill(view.cast("B"), self.offset + offset)

    def read(self) -> bytes:
        # BytesIO hands over its storage as bytes without the copy that a bytearray would need.
        storage = io.BytesIO(bytes(self.size))
        with storage.getbuffer() as view:
            self.read_into(view)
        return storage.getvalue()

    def chunks(self) -> Iterator[memoryview]:
        """The bytes in order. Each chunk is valid only until the next one is asked for."""
        buffer = memoryview(bytearray(min(self.size, CHUNK_BYTES)))
        for offset in range(0, self.size, CHUNK_BYTES):
            chunk = buffer[: self.size - offset]
            self.read_into(chunk, offset)
            yield chunk

    def write_to(self, file: BinaryIO) -> None:
        for chunk in self.chunks():
            file.write(chunk)

    def sha256(self) -> str:
        digest = hashlib.sha256()
        for chunk in self.chunks():
            digest.update(chunk)
        return digest.hexdigest()

    def stamp(self) -> Hashable:
        """A value that changes when the underlying file is modified."""
        return self._source.stamp()

    def close(self) -> None:
        """Close the underlying file, for every range of it."""
        self._source.close()

    def _check(self, offset: int, size: int, what: str) -> None:
        if offset < 0 or size < 0 or offset + size > self.size:
            raise FormatError(
                f"{self.origin}: {what} needs {size} bytes at offset {self.offset + offset}, but "
                f"its region ends at {self.offset + self.size}; the file is truncated or damaged"
            )
