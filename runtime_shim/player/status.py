"""A few bytes of memory where the device reports a kernel's failure and a run's progress."""

import struct
from collections.abc import Callable

from runtime_shim.player.device.memory import Pool
from serialization.errors import InputError

_FAILURE = struct.Struct("<4i")
_PROGRESS = struct.Struct("<i")
_CLEAR = bytes(_FAILURE.size + _PROGRESS.size)
_HALF_OVERFLOW = 4
_MESSAGES = {  # By the codes in common.glsl and formulas.glsl.
    1: "index {value} is out of range for an axis of size {limit}",
    2: "an int64 result does not fit the device's 32-bit integers",
    3: "integer division by zero",
    _HALF_OVERFLOW: "a result of {number:.3g} is past float16's 65,504; export again with "
    "example inputs like these, or without precision='fp16' and with cache_precision='fp32'",
    5: "the condition is false",
}


class Status:
    def __init__(self, host_pool: Pool) -> None:
        self._words = host_pool.allocate(len(_CLEAR))
        self.failure = self._words.part(0, _FAILURE.size)
        self.progress = self._words.part(_FAILURE.size, _PROGRESS.size)

    def clear(self) -> None:
        self._words.mapped[: len(_CLEAR)] = _CLEAR
        self._words.flush()

    def dispatches_done(self) -> int:
        """How many dispatches have run. After Ctrl-C, only the device knows."""
        self._words.invalidate()
        return int(_PROGRESS.unpack_from(self.progress.mapped)[0])

    def forgive_half_overflow(self) -> None:
        self._words.invalidate()
        if _FAILURE.unpack_from(self.failure.mapped)[0] == _HALF_OVERFLOW:
            self.clear()

    def check(self, describe_call: Callable[[int], str]) -> None:
        """Raise the first failure of a run that has ended."""
        self._words.invalidate()
        code, call, value, limit = _FAILURE.unpack_from(self.failure.mapped)
        if code:
            (number,) = struct.unpack("<f", struct.pack("<i", value))
            message = _MESSAGES[code].format(value=value, number=number, limit=limit)
            raise InputError(f"{describe_call(call)}: {message}")
