"""Stops a method after each call, to show its results and perhaps to replace them.

The dispatches, their layouts and the reuse of memory are those of a normal run.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from runtime_shim.compiler.compilation import Shapes, trace
from runtime_shim.compiler.graph import Graph
from runtime_shim.compiler.tensor import Encoding, Scratch, Tensor
from runtime_shim.debugging.harness import harness
from runtime_shim.debugging.pauses import pauses_of
from runtime_shim.player.packing import narrowed
from runtime_shim.player.playback import Plan
from runtime_shim.player.resources import Resources
from runtime_shim.player.segment import cut
from runtime_shim.player.state import State
from runtime_shim.program import Program

_NARROWER = {Encoding.BOOL: np.bool_, Encoding.I8: np.int8, Encoding.U8: np.uint8}


@dataclass(frozen=True)
class Stop:
    delegate: int
    calls: tuple[int, ...]
    """The calls that have just run as one, in order. There are none at a delegate's inputs."""
    values: Mapping[int, np.ndarray]
    """By their index in the delegate. A result that takes no memory is left out."""


Visitor = Callable[[Stop], Mapping[int, np.ndarray] | None]
"""Returns the values that later calls are to read instead, if any."""


def probe(
    program: Program, method: str, inputs: Sequence[Any], visit: Visitor, *, fused: bool = True
) -> list[np.ndarray]:
    """Run from the program's initial state, on inputs from `bind`, and return the outputs."""

    def plan(graph: Graph, shapes: Shapes, resources: Resources) -> Plan:
        def stop(calls: tuple[int, ...], values: dict[int, np.ndarray]) -> Any:
            return visit(Stop(runner.position, calls, values))

        return SteppedPlan(graph, shapes, resources, fused, stop)

    with harness(program, method, plan) as runner:
        program.reset()
        return runner.outputs(inputs)


class SteppedPlan(Plan):
    def __init__(
        self,
        graph: Graph,
        shapes: Shapes,
        resources: Resources,
        fused: bool,
        stop: Callable[[tuple[int, ...], dict[int, np.ndarray]], Any],
    ) -> None:
        planner = resources.planner()
        super().__init__(trace(graph, shapes, planner, fused=fused, detailed=True), resources)
        self._pauses, self._stop = pauses_of(graph, self.trace), stop
        self._last_use = {
            window.storage: at
            for at, dispatch in enumerate(self.trace.dispatches)
            for window in filter(None, dispatch.windows)
        }
        self._last_use |= dict.fromkeys(self.trace.storages[1], len(self.trace.dispatches))

    def replay(self) -> None:
        done = 0
        for pause in self._pauses:
            self._submit(done, pause.end)
            done = pause.end
            held = {index: t for index, t in pause.results.items() if self._holds(t, done)}
            replacements = self._stop(pause.calls, {i: self._fetch(t) for i, t in held.items()})
            for index, values in (replacements or {}).items() if pause.is_new else ():
                self._store(held[index], values)
        self._submit(done, len(self.trace.dispatches))
        # An overflow is for the visitor to see, and no reason to stop.
        self._resources.status.forgive_half_overflow()

    def _submit(self, start: int, end: int) -> None:
        self._segments = cut(self.trace.dispatches[start:end], self._resources)
        super().replay()
        self.close()

    def _holds(self, tensor: Tensor, now: int) -> bool:
        """After its last reader, an activation's memory belongs to another."""
        storage = tensor.storage
        is_live = isinstance(storage, Scratch) and self._last_use.get(storage, -1) >= now
        return tensor.count > 0 and (is_live or isinstance(storage, State))

    def _fetch(self, tensor: Tensor) -> np.ndarray:
        dtype = np.int64 if tensor.dtype == Encoding.I64 else _NARROWER.get(tensor.dtype)
        return np.array(self._span(tensor)[1], dtype or tensor.dtype.numpy, order="C")

    def _store(self, tensor: Tensor, values: np.ndarray) -> None:
        span, view = self._span(tensor)
        try:
            view[...] = narrowed(values, span.dtype)
        except OverflowError:
            return  # The device's own result stays, and has been reported as different.
        offset = tensor.span()[0] * span.itemsize
        self._resources.device.transfer.write(self._find(tensor.storage), offset, span)
        self._resources.device.queue.wait()
