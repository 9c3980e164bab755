"""A few bytes of memory where the device reports a kernel's failure and a run's progress."""

import struct

from runtime_shim.player.device.memory import Pool
from serialization.errors import InputError
from serialization.plan import Plan

_FAILURE = struct.Struct("<4i")
_PROGRESS = struct.Struct("<i")
_CLEAR = bytes(_FAILURE.size + _PROGRESS.size)


class KernelFailure(InputError):
    """A kernel met data that its operator refuses, such as an index out of range."""

    def __init__(self, plan: Plan, call: int, problem: str) -> None:
        super().__init__(f"{plan.calls.get(call, 'a call')}: {problem}")
        self.call, self.problem = call, problem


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

    def forgive(self, code: int) -> None:
        """Forget the failure, if it is of this kind."""
        self._words.invalidate()
        if _FAILURE.unpack_from(self.failure.mapped)[0] == code:
            self.failure.mapped[:] = bytes(_FAILURE.size)
            self._words.flush()

    def check(self, plan: Plan) -> None:
        """Raise the first failure of a run that has ended."""
        self._words.invalidate()
        code, call, value, limit = _FAILURE.unpack_from(self.failure.mapped)
        if code:
            (number,) = struct.unpack("<f", struct.pack("<i", value))
            problem = plan.errors[code].format(value=value, number=number, limit=limit)
            raise KernelFailure(plan, call, problem)
