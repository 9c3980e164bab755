"""A plan that reports how long each of its dispatches takes."""

import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from runtime_shim.debugging.costs import Cost, CostPlanner
from runtime_shim.device.timing import TimedRecording
from runtime_shim.execution.plan import Plan, Value
from runtime_shim.execution.resources import Resources
from runtime_shim.execution.segment import cut
from runtime_shim.lowering.fusion import Fused, fuse
from runtime_shim.lowering.graph import Graph
from runtime_shim.lowering.tracing import Shapes, trace


class Sample(NamedTuple):
    calls: tuple[int, ...]
    """The call that it belongs to, then those fused into it."""
    shader: str
    seconds: float
    cost: Cost


class TimedPlan(Plan):
    """On a queue without timestamps, each dispatch is submitted alone and timed by the host."""

    def __init__(
        self,
        report: Callable[[list[Sample]], None],
        graph: Graph,
        shapes: Shapes,
        resources: Resources,
    ) -> None:
        planner, schedule = CostPlanner(resources), fuse(graph)
        super().__init__(trace(graph, schedule, shapes, planner), resources)
        self._report, self._costs, self._graph = report, planner.costs, graph
        self._fused = {fused.step.call: fused for fused in schedule}
        self._seconds: list[float] = []
        adapter, dispatches = resources.device.adapter, self.trace.dispatches
        if adapter.timestamp_ns:
            self._segments = cut(dispatches, resources, partial(TimedRecording, adapter=adapter))
        else:
            self._segments = [part for item in dispatches for part in cut([item], resources)]

    def run(
        self,
        inputs: Sequence[Value],
        describe_call: Callable[[int], str],
        keep_as: Sequence[np.dtype] | None = None,
    ) -> list[Value]:
        outputs = super().run(inputs, describe_call, keep_as)
        given = dict(zip(self._graph.source.input_ids, inputs, strict=True))
        samples = []
        for item, seconds, cost in zip(
            self.trace.dispatches, self._seconds, self._costs, strict=True
        ):
            fused = self._fused.get(item.call)
            calls = (item.call, *(step.call for step in fused.absorbed)) if fused else (item.call,)
            if cost.slots and fused:
                cost = cost.filled_to(_positions(fused, given))
            samples.append(Sample(calls, item.kernel.shader, seconds, cost))
        self._report(samples)
        return outputs

    def replay(self) -> None:
        queue, self._seconds = self._resources.device.queue, []
        for segment in self._segments:
            recording = segment.bind(self._find)
            queue.wait()
            started = time.perf_counter()
            self._resources.submit([recording])
            queue.wait()
            timed = isinstance(recording, TimedRecording) and recording.seconds()
            self._seconds += timed or [time.perf_counter() - started]


def _positions(fused: Fused, inputs: dict[int, Value]) -> list[int]:
    """How far a cached attention reads, where an input says so."""
    if fused.step.name != "cached_attention.default" or fused.step.args[3] not in inputs:
        return []
    return [int(position) for position in np.ravel(inputs[fused.step.args[3]])]
