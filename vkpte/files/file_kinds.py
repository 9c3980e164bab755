"""Recognises what users hand over by mistake, so that an error can name it."""

import contextlib
import zipfile

from serialization.io.byte_range import StrPath


def mistaken_kind(path: StrPath) -> str:
    """What the file is, as a clause, or nothing if it is none of the usual mistakes."""
    with contextlib.suppress(OSError, zipfile.BadZipFile), open(path, "rb") as file:
        start = file.read(64)
        if not start:
            return "it is empty"
        if start.startswith(b"version https://git-lfs"):
            return "it is a Git LFS pointer; fetch the file itself with `git lfs pull`"
        if start.lstrip().lower().startswith((b"<!doctype html", b"<html")):
            return "it is a web page; download the file itself"
        if start.startswith(b"PK"):
            names = [name.partition("/")[2] for name in zipfile.ZipFile(file).namelist()]
            if "data.pkl" in names:
                return f"it is from torch.{'jit.' * ('constants.pkl' in names)}save"
    return ""
