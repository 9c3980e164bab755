"""Files that appear whole or not at all."""

import contextlib
import os
import secrets
import stat
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import BinaryIO

from serialization.errors import FileError
from serialization.io.byte_range import StrPath


class AtomicGroup:
    """Files that replace their targets only once all are written, in the order of writing.

    Each keeps the mode of the file that it replaces. A symbolic link is replaced and not followed,
    since what it points to may be shared, as in Hugging Face's cache.

    Windows cannot replace a file that is open. So where a target may be among the files that are
    being read, `close_sources` must close those; it is called once everything has been written.
    """

    def __init__(self, close_sources: Callable[[], object] | None = None) -> None:
        self._close_sources = close_sources
        self._pending: list[tuple[Path, Path]] = []

    @contextlib.contextmanager
    def write(self, path: StrPath) -> Iterator[BinaryIO]:
        target = Path(path)
        check_replaceable(target)
        temporary = target.with_name(f".{target.name[:48]}.{secrets.token_hex(4)}.tmp")
        # Listed before it exists, so that an interrupt cannot come between the two.
        self._pending.append((temporary, target))
        with (
            write_errors(target),
            open(temporary, "xb", opener=partial(_open_like, target)) as file,
        ):
            yield file
            file.flush()
            os.fsync(file.fileno())

    def adopt(self, written: Path, target: Path) -> None:
        """Take a file that is already written, on the target's file system."""
        check_replaceable(target)
        if target.exists():
            with write_errors(target):
                copy_permissions(target, written)
        self._pending.append((written, target))

    def __enter__(self) -> "AtomicGroup":
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        try:
            if error_type is None:
                if self._close_sources:
                    self._close_sources()
                for temporary, target in self._pending:
                    with write_errors(target):
                        os.replace(temporary, target)
        finally:
            for temporary, _target in self._pending:
                with contextlib.suppress(OSError):
                    temporary.unlink()


@contextlib.contextmanager
def atomic_write(
    path: StrPath, close_sources: Callable[[], object] | None = None
) -> Iterator[BinaryIO]:
    """A binary file that replaces `path` when the block ends without an error."""
    with AtomicGroup(close_sources) as group, group.write(path) as file:
        yield file


def check_target(path: Path) -> None:
    """Raise if `path` cannot be written. Call it before long work, whose result would be lost."""
    if path.is_dir():
        raise FileError(f"{path}: cannot write: it is a folder")
    if not path.parent.is_dir():
        raise FileError(f"{path}: cannot write: the folder {path.parent} does not exist")


def check_replaceable(path: Path) -> None:
    if path.exists() and not path.is_file():
        raise FileError(f"{path}: cannot write: it exists and is not a regular file")


def copy_permissions(old: Path, new: Path | int) -> None:
    """Give a path or a descriptor the mode of `old`, and its owner as far as that is permitted."""
    status = old.stat()
    if os.name == "posix":
        # Anyone may choose among their own groups, but only root may give a file away.
        for owner in ((-1, status.st_gid), (status.st_uid, -1)):
            with contextlib.suppress(OSError):
                os.chown(new, *owner)
    with contextlib.suppress(OSError):  # Some file systems have no modes.
        os.chmod(new, stat.S_IMODE(status.st_mode))


def _open_like(old: Path, path: str, flags: int) -> int:
    """Create `path`, never readable by more users than `old` is."""
    if not old.exists():
        return os.open(path, flags, 0o666)
    descriptor = os.open(path, flags, stat.S_IMODE(old.stat().st_mode))
    if os.name == "posix":
        copy_permissions(old, descriptor)
    return descriptor


@contextlib.contextmanager
def write_errors(path: Path) -> Iterator[None]:
    """Report an OSError as a failure to write `path`."""
    try:
        yield
    except OSError as error:
        raise FileError(f"{path}: cannot write: {error.strerror or error}") from None
