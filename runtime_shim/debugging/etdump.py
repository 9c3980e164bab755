"""`ETDumpRecorder`: runs methods, and keeps their events for ExecuTorch's Inspector."""

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from runtime_shim.debugging.calls import CallTable, call_table, delegate_graphs
from runtime_shim.debugging.harness import Harness, harness
from runtime_shim.debugging.probe import play_by_call
from runtime_shim.debugging.samples import play_timed
from runtime_shim.delegate import Invocation, Tool
from runtime_shim.host.cpu_values import Frame
from runtime_shim.program import Program
from serialization import InputError, pte
from serialization.dtypes import ScalarType, kind_of
from serialization.io.atomic import AtomicGroup
from serialization.io.byte_range import StrPath
from serialization.stock.etdump import (
    NO_ID,
    DebugEvent,
    DumpedRun,
    DumpedTensor,
    ProfileEvent,
    etdump_bytes,
)
from serialization.vk.graph import VkGraph

_Place = tuple[int, int]
"""An instruction's position, and a call's in its delegate, or NO_ID for the instruction itself."""

_ALIGNMENT = 64
_READABLE = {"bool", "uint8", "int8", "int16", "int32", "int64", "float16", "float32", "float64"}


class ETDumpRecorder:
    """With a debug buffer, calls run unfused and their results are kept too. Without one, the
    dispatches are those of a normal run, and a fused one counts for its first call.

    Args:
        debug_buffer_size: the most bytes of results to keep. None is no limit.
    """

    def __init__(self, program: Program, debug_buffer_size: int | None = 0) -> None:
        size = debug_buffer_size
        if size is not None and not (isinstance(size, int | np.integer) and size >= 0):
            raise InputError(f"debug_buffer_size is {size!r}; give a number of bytes, or 0")
        self._program, self._limit = program, size
        self._runs: list[DumpedRun] = []
        self._buffer = bytearray()

    def run(
        self, inputs: Sequence[Any], method: str = "forward", *, by_capacity: bool = False
    ) -> list[np.ndarray]:
        """Run the method once, as `Program.run` does, and add its events."""
        with self._program.internals() as internals:
            method = internals.graph_for(method, inputs, {})
            found, table = internals.interpreter(method).method, call_table(internals.model, method)
            room = None if self._limit is None else self._limit - len(self._buffer)
            log = _Log(found, delegate_graphs(internals.model, found), self._limit != 0, room)
            with harness(
                self._program, method, Tool(log.play, fused=not log.keeps_values)
            ) as runner:
                log.follow(runner)
                outputs = internals.run(
                    method, inputs, {}, by_capacity=by_capacity, interpreter=runner.interpreter
                )
            if log.keeps_values:
                log.keep((NO_ID, NO_ID), outputs)
            if room is not None and log.nbytes > room:
                raise InputError(
                    f"{internals.model.origin}: {method!r} has run, but its results need a debug "
                    f"buffer of {len(self._buffer) + log.nbytes} bytes, and debug_buffer_size is "
                    f"{self._limit}"
                )
            self._runs += log.runs(table, self._store)
        return outputs

    def write(self, path: StrPath, debug_buffer_path: StrPath | None = None) -> None:
        """Write the runs since the last time, and start anew."""
        with self._program.internals():
            if not self._runs:
                raise InputError("there is no ETDump to write; run a method first")
            if self._limit != 0 and debug_buffer_path is None:
                raise InputError("results were kept, so give a path for the debug buffer too")
            with AtomicGroup() as group:
                if debug_buffer_path is not None:
                    with group.write(debug_buffer_path) as file:
                        file.write(self._buffer)
                with group.write(path) as file:
                    file.write(etdump_bytes(self._runs))
            self._runs, self._buffer = [], bytearray()

    def _store(self, value: Any) -> Any:
        if not isinstance(value, np.ndarray):
            return value
        tensor = DumpedTensor(ScalarType[value.dtype.name], value.shape, len(self._buffer))
        self._buffer += value.tobytes()
        self._buffer += bytes(-value.nbytes % _ALIGNMENT)
        return tensor


class _Log:
    """One run. What a loop repeats has the sum of its times, and its last results."""

    def __init__(
        self,
        method: pte.PteMethod,
        graphs: Mapping[int, VkGraph],
        keeps_values: bool,
        room: int | None,
    ) -> None:
        self._method, self._graphs, self._room = method, graphs, room
        self.keeps_values = keeps_values
        self._seconds: dict[int, dict[int, float]] = defaultdict(lambda: defaultdict(float))
        self._values: dict[_Place, list[Any]] = {}
        self._sizes: dict[_Place, int] = {}
        self.nbytes = 0

    def follow(self, runner: Harness) -> None:
        self._runner = runner
        runner.after_step = self._add_step

    def play(self, run: Invocation) -> None:
        if self.keeps_values:
            for position, seconds in play_by_call(run, self._add_results, timed=True).items():
                self._add_time(run.compilation.launches[position].calls[0], seconds)
        else:
            for sample in play_timed(run):
                self._add_time(sample.calls[0], sample.seconds)

    def keep(self, place: _Place, values: Sequence[Any]) -> None:
        """Past the room that there is, only the size is counted."""
        kept = [found for value in values if (found := _dumpable(value)) is not None]
        size = sum(n + -n % _ALIGNMENT for n in (getattr(value, "nbytes", 0) for value in kept))
        self.nbytes += size - self._sizes.get(place, 0)
        self._sizes[place] = size
        if kept and (self._room is None or self.nbytes <= self._room):
            self._values[place] = kept

    def _add_time(self, call: int, seconds: float) -> None:
        self._seconds[self._runner.position][call] += seconds

    def _add_results(self, calls: tuple[int, ...], values: dict[int, np.ndarray]) -> None:
        if calls and values:
            self._add_time(calls[-1], 0.0)
            self.keep((self._runner.position, calls[-1]), list(values.values()))

    def _add_step(self, position: int, seconds: float, frame: Frame) -> None:
        if isinstance(self._method.instructions[position], pte.KernelCall | pte.DelegateCall):
            self._add_time(NO_ID, seconds)
            if self.keeps_values:
                self.keep((position, NO_ID), self._runner.interpreter.results_of(position, frame))

    def runs(self, table: CallTable, store: Callable[[Any], Any]) -> list[DumpedRun]:
        """The run with its events end to end, after a block of shared results if it needs one."""
        values = {place: list(map(store, kept)) for place, kept in self._values.items()}
        run, now = DumpedRun("Execute"), 0

        def results(place: _Place) -> list[DebugEvent]:
            ids = place[0], self._call_id(place)
            return [DebugEvent(value, *ids, place[0] == NO_ID) for value in values.get(place, ())]

        for position, times in self._seconds.items():
            start, whole = now, _nanoseconds(times[NO_ID])
            for call in sorted(times.keys() - {NO_ID}):
                end, name = now + _nanoseconds(times[call]), self._graphs[position].chain[call].name
                call_id = self._call_id((position, call))
                run.events += [ProfileEvent(name, now, end, position, call_id)]
                run.events += results((position, call))
                now = end
            now = max(now, start + whole)
            run.events += [ProfileEvent(n, start, now, position) for n in self._names(position)]
            run.events += results((position, NO_ID))
        run.events += [ProfileEvent("Method::execute", 0, now), *results((NO_ID, NO_ID))]

        # Of a delegate's calls that share a debug handle, the Inspector judges the one that it
        # meets first, although only the last gives the operation's result.
        uses = Counter((call.delegate, handle) for call in table.calls for handle in call.handles)
        shared = [
            event
            for call in reversed(table.calls)
            if not table.operations or any(uses[call.delegate, h] > 1 for h in call.handles)
            for event in results((call.delegate, call.index))
        ]
        return [DumpedRun("Results, last first", [*shared]), run] if shared else [run]

    def _call_id(self, place: _Place) -> int:
        position, call = place
        return NO_ID if call == NO_ID else self._graphs[position].chain[call].node_id % 2**31

    def _names(self, position: int) -> list[str]:
        """As ExecuTorch's runtime names the events of an instruction."""
        step = self._method.instructions[position]
        if not isinstance(step, pte.KernelCall):
            return ["DELEGATE_CALL"]
        operator = self._method.operators[step.operator].partition("::")[2]
        return [f"native_call_{operator}", "OPERATOR_CALL"]


def _dumpable(value: Any) -> Any:
    """A copy in a type that the Inspector can read, or None if there is none."""
    if not isinstance(value, np.ndarray):
        return value if type(value) in (bool, int, float) else None
    if value.dtype.name in _READABLE:
        return value.copy()
    wide = {"f": np.float32, "i": np.int64}.get(kind_of(value.dtype))
    return None if wide is None else value.astype(wide)


def _nanoseconds(seconds: float) -> int:
    return max(0, round(seconds * 1e9))
