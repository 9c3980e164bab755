"""What a run is compared with: a model, or a capture from another device."""

from collections import defaultdict, deque
from collections.abc import Mapping
from typing import Protocol

import numpy as np

from runtime_shim.debugging.calls import Call, CallTable
from runtime_shim.debugging.captures import Capture
from runtime_shim.debugging.probe import LiveRun, Stop
from serialization import InputError
from serialization.debug_info import Operation
from vkpte.debugging.overlap import Handles

Subject = LiveRun | Capture


class Pass(Protocol):
    """One run of the reference, in step with one of the subject."""

    def values(self, stop: Stop) -> Mapping[Handles, np.ndarray]:
        """The results that the stop's values may stand for, in the order of execution."""

    def replace(self, stop: Stop, values: Mapping[int, np.ndarray]) -> None:
        """Go on from these values instead, if that is possible."""

    def outputs(self) -> list[np.ndarray]: ...


class Reference(Protocol):
    name: str
    table: CallTable
    """The subject's call table, with the reference's names for the modules."""
    can_follow: bool
    """Whether `Pass.replace` has an effect."""
    notes: list[str]

    def handles(self, delegate: int, index: int) -> Handles:
        """The reference's results that one of the subject's values stands for, in rising order."""

    def start(self, *, fused: bool, as_stored: bool) -> Pass:
        """With `as_stored`, weights are quantised as the file's are, where `explains` says so."""

    def explains(self, call: Call) -> bool:
        """Whether the reference can have the same quantised weight as this call."""

    def coarsest(self, call: Call) -> str:
        """The precision in which the reference computes the call."""

    def changed(self, call: Call) -> Operation | None:
        """An operation that was folded into the call with other parameters than it has here."""


class CaptureReference:
    can_follow = False

    def __init__(self, capture: Capture, subject: Subject) -> None:
        if (capture.table.method, capture.table.wiring) != (
            subject.table.method,
            subject.table.wiring,
        ):
            raise InputError(
                f"{capture.origin} and {subject.origin} do not have the same calls; capture one "
                "method of one file on both devices"
            )
        if len(capture.inputs) != len(subject.inputs) or not all(
            map(_same, capture.inputs, subject.inputs)
        ):
            raise InputError(f"{capture.origin} was made from other inputs than {subject.origin}")
        self.name = f"{capture.origin} ({capture.device})"
        self.table = subject.table if subject.table.operations else capture.table
        self.notes = list[str]()
        if not self.table.operations:
            self.notes.append("the file has no debug information, so calls have no module names")
        self._capture, self._calls = capture, capture.table.by_place()

    def handles(self, delegate: int, index: int) -> Handles:
        return (index,)

    def start(self, *, fused: bool, as_stored: bool) -> Pass:
        return _CapturePass(self._capture, fused)

    def explains(self, call: Call) -> bool:
        return self._twin(call).quantised == call.quantised

    def coarsest(self, call: Call) -> str:
        return "fp16" if self._twin(call).half else "fp32"

    def changed(self, call: Call) -> Operation | None:
        return None

    def _twin(self, call: Call) -> Call:
        return self._calls.get((call.delegate, call.index), call)


class _CapturePass:
    def __init__(self, capture: Capture, fused: bool) -> None:
        self._capture, self._fused = capture, fused
        # A loop visits a call many times.
        self._stops: dict[tuple[int, tuple[int, ...]], deque[Stop]] = defaultdict(deque)
        for stop in capture.stops(fused=fused):
            self._stops[stop.delegate, stop.calls[-1:]].append(stop)

    def values(self, stop: Stop) -> Mapping[Handles, np.ndarray]:
        waiting = self._stops[stop.delegate, stop.calls[-1:]]
        found = waiting.popleft().values if waiting else {}
        return {(index,): found[index] for index in found if index in stop.values}

    def replace(self, stop: Stop, values: Mapping[int, np.ndarray]) -> None:
        pass

    def outputs(self) -> list[np.ndarray]:
        return self._capture.outputs(fused=self._fused)


def _same(a: object, b: object) -> bool:
    if not (isinstance(a, np.ndarray) and isinstance(b, np.ndarray)):
        return a is b or bool(np.all(a == b))
    return np.array_equal(a, b.astype(a.dtype), equal_nan=True)
