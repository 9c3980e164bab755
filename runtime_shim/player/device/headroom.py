"""Keeps some of the host's address space free, because drivers crash when it runs out.

lavapipe and its LLVM do not check the result of `malloc`, which can fail under `ulimit -v`.
"""

import mmap
import os

from serialization.errors import DeviceMemoryError

RESERVE_BYTES = 64 << 20
"""Room for what a driver allocates as it compiles and runs a shader."""

LIBRARY_BYTES = 256 << 20
"""The address space that a driver's libraries take, including its compiler."""

_STACK_BYTES = 8 << 20


def require_headroom(doing: str, size: int = RESERVE_BYTES) -> None:
    """Raise unless `size` more bytes can be mapped. No page is touched."""
    try:
        mmap.mmap(-1, size, access=mmap.ACCESS_COPY).close()
    except OSError:
        raise DeviceMemoryError(
            f"the host is out of memory: {doing} needs {size >> 20} MiB to spare; "
            "raise `ulimit -v`, or set a memory budget"
        ) from None


def software_device_bytes() -> int:
    """The address space that lavapipe needs: it starts two threads a core, and a few more."""
    return RESERVE_BYTES + (2 * min(os.cpu_count() or 1, 32) + 4) * _STACK_BYTES
