"""What reading an image and reading audio have in common."""

import contextlib
import importlib
import os
from collections.abc import Iterator
from typing import Any, BinaryIO

from serialization.errors import FileError, FormatError, UnsupportedError
from serialization.io.byte_range import StrPath


def library(name: str) -> Any:
    """Imports a module of the `media` extra."""
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise UnsupportedError(
            f"images and audio need {error.name or name}; install vkpte's [media] extra"
        ) from error


@contextlib.contextmanager
def opened(path: StrPath) -> Iterator[BinaryIO]:
    """The file, which is not empty. Decoders do not tell a missing file from a damaged one."""
    with contextlib.ExitStack() as stack:
        try:
            file = stack.enter_context(open(path, "rb"))
            is_empty = not file.peek(1)
        except (OSError, ValueError) as error:
            cause = getattr(error, "strerror", None) or error
            raise FileError(f"{os.fspath(path)}: cannot open: {cause}") from None
        if is_empty:
            raise FormatError(f"{os.fspath(path)}: the file is empty")
        yield file
