"""Estimates how long work takes, so that no submit runs into a driver's watchdog.

A driver resets the device when one submit runs for too long, which on some is 500 ms.
"""

import os
from dataclasses import dataclass
from numbers import Integral

from serialization.errors import InputError
from serialization.plan import Dispatch

DEFAULT_SUBMIT_MS = 400
_VARIABLE = "VKPTE_MAX_SUBMIT_MS"
_MAX_SUBMIT_MS = 3_600_000
_MAX_BYTES_PER_OPERATION = 4
_MARGIN = 4  # For work of another kind than was timed, and for a device that slows down.
_LEAST_TIMED_SECONDS = 0.02  # As estimated. Shorter work says more about the host than the device.


@dataclass(frozen=True)
class Speed:
    """What a slow member of a class of devices achieves."""

    operations_per_second: float
    bytes_per_second: float
    seconds_per_dispatch: float

    def seconds(self, dispatch: Dispatch) -> float:
        """A cautious estimate: arithmetic and memory traffic are assumed not to overlap."""
        # A gather or a scatter binds a whole table, but touches only a few of its rows.
        most = _MAX_BYTES_PER_OPERATION * dispatch.work
        traffic = sum([min(each.size, most) for each in set(dispatch.operands) if each])
        return (
            self.seconds_per_dispatch
            + dispatch.work / self.operations_per_second
            + traffic / self.bytes_per_second
        )


_ENTRY_LEVEL_CARD = Speed(50e9, 10e9, 20e-6)
_PHONE = Speed(10e9, 4e9, 50e-6)


def speed_of(kind: str) -> Speed:
    """The speed to assume for a `DeviceInfo.kind`. Any but a discrete device may be a phone."""
    return _ENTRY_LEVEL_CARD if kind == "discrete" else _PHONE


class Pace:
    """How a device's real times compare with the cautious estimates."""

    def __init__(self) -> None:
        self._slowest = 0.0

    def learn(self, estimated: float, measured: float) -> None:
        """From submits that had nothing to wait for. The slowest counts, and fades slowly."""
        if estimated >= _LEAST_TIMED_SECONDS:
            self._slowest = max(measured / estimated, 0.98 * self._slowest)

    @property
    def stretch(self) -> int:
        """How many times the estimated bound a submit may be: 1 at first, and a power of two."""
        times = int(1 / (_MARGIN * self._slowest)) if self._slowest else 1
        return 1 << max(times.bit_length() - 1, 0)


def submit_bound_ms(given: int | None) -> int:
    """The checked bound on one submit: the argument, else the environment's, else the default."""
    value: object = given
    name = "max_submit_ms"
    if given is None:
        name, text = _VARIABLE, os.environ.get(_VARIABLE, "").strip()
        if not text:
            return DEFAULT_SUBMIT_MS
        value = int(text) if text.isdecimal() and len(text) < 20 else text
    if (
        isinstance(value, Integral)
        and not isinstance(value, bool)
        and 1 <= int(value) <= _MAX_SUBMIT_MS
    ):
        return int(value)
    raise InputError(
        f"{name} is {value!r}; give a whole number of milliseconds from 1 to {_MAX_SUBMIT_MS:,}"
    )
