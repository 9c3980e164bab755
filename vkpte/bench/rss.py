"""Resident memory, from Linux's /proc. A software driver's device memory is part of it."""

import ctypes
import gc
from pathlib import Path

from serialization import UnsupportedError


def current(pid: int | str = "self") -> int:
    return _status(pid, "VmRSS")


def peak(pid: int | str = "self") -> int:
    return _status(pid, "VmHWM")


def reset_peak() -> int:
    """Start a new peak from here, and return the resident bytes."""
    gc.collect()
    # Freed memory that the allocator kept would absorb later growth, and hide it.
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
    try:
        Path("/proc/self/clear_refs").write_text("5")
    except OSError as error:
        raise UnsupportedError(f"this system cannot reset a process's peak RSS: {error}") from None
    return current()


def _status(pid: int | str, field: str) -> int:
    """One field of the process's status in bytes, or 0 if the process is exiting."""
    try:
        lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    except OSError as error:
        if pid == "self":
            raise UnsupportedError(f"measuring memory needs Linux's /proc: {error}") from None
        return 0
    return next((int(line.split()[1]) * 1024 for line in lines if line.startswith(field)), 0)
