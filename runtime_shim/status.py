"""The words in which a kernel reports a bad index or an integer overflow."""

import struct
from collections.abc import Callable

from runtime_shim.device.memory import Pool
from serialization.errors import InputError

_WORDS = struct.Struct("<4i")
_CLEAR = bytes(_WORDS.size)
_MESSAGES = {  # By the codes in common.glsl.
    1: "index {value} is out of range for an axis of size {limit}",
    2: "an int64 result does not fit the device's 32-bit integers",
    3: "integer division by zero",
}


class Status:
    def __init__(self, host_pool: Pool) -> None:
        self.allocation = host_pool.allocate(_WORDS.size)

    def clear(self) -> None:
        self.allocation.mapped[: _WORDS.size] = _CLEAR
        self.allocation.flush()

    def check(self, describe_call: Callable[[int], str]) -> None:
        """Raise the first failure of a run that has ended."""
        self.allocation.invalidate()
        code, call, value, limit = _WORDS.unpack_from(self.allocation.mapped)
        if code:
            message = _MESSAGES[code].format(value=value, limit=limit)
            raise InputError(f"{describe_call(call)}: {message}")
