"""A plan that reports how long each of its dispatches takes."""

import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from runtime_shim.compiler.compilation import Shapes, trace
from runtime_shim.compiler.encoder import Dispatch
from runtime_shim.compiler.graph import Graph, Step
from runtime_shim.compiler.launch import Share
from runtime_shim.compiler.tensor import Storage
from runtime_shim.debugging.costs import Cost, cost_of
from runtime_shim.player.demands import Demands
from runtime_shim.player.device.commands import TimedCommandBuffer
from runtime_shim.player.device.memory import Allocation
from runtime_shim.player.playback import Plan, Value
from runtime_shim.player.resources import Resources
from runtime_shim.player.segment import Segment, cut


class Sample(NamedTuple):
    calls: tuple[int, ...]
    """The call that it belongs to, then those fused into it."""
    shader: str
    seconds: float
    cost: Cost
    continues: bool = False
    """Whether it is a further share of the dispatch before it."""


class TimedPlan(Plan):
    def __init__(
        self,
        report: Callable[[list[Sample]], None],
        graph: Graph,
        shapes: Shapes,
        resources: Resources,
    ) -> None:
        super().__init__(trace(graph, shapes, resources.planner(), detailed=True), resources)
        assert self.trace.details is not None
        self._launches = self.trace.details.launches
        self._report, self._graph = report, graph
        self._steps = {step.call: step for step in graph.steps}
        self._seconds: list[float] = []
        self._segments = timed_segments(self.trace.dispatches, resources)

    def run(
        self,
        inputs: Sequence[Value],
        describe_call: Callable[[int], str],
        keep_as: Sequence[np.dtype] | None = None,
    ) -> list[Value]:
        outputs = super().run(inputs, describe_call, keep_as)
        given = dict(zip(self._graph.source.input_ids, inputs, strict=True))
        samples = []
        for launch, seconds in zip(self._launches, self._seconds, strict=True):
            cost = cost_of(launch)
            if cost.slots:
                cost = cost.filled_to(_positions(self._steps[launch.calls[0]], given))
            shares = launch.shares or [Share(launch.calls, 1)]
            for number, (calls, size) in enumerate(shares):
                part = size / sum(share.size for share in shares)
                samples.append(
                    Sample(calls, launch.shader, seconds * part, cost.part(part), number > 0)
                )
        self._report(samples)
        return outputs

    def replay(self) -> None:
        self._seconds = replay_timed(self._segments, self._find, self._resources, self._demands())


def timed_segments(dispatches: Sequence[Dispatch], resources: Resources) -> list[Segment]:
    """On a queue without timestamps, each dispatch is submitted alone and timed by the host."""
    physical = resources.device.physical
    if physical.timestamp_ns:
        return cut(dispatches, resources, partial(TimedCommandBuffer, physical=physical))
    return [part for item in dispatches for part in cut([item], resources)]


def replay_timed(
    segments: Sequence[Segment],
    find: Callable[[Storage], Allocation],
    resources: Resources,
    demands: Demands,
) -> list[float]:
    """Run them, and return the seconds of each dispatch."""
    queue, seconds = resources.device.queue, []
    for segment in segments:
        if segment.demand and not demands.is_met(segment.demand):
            seconds += [0.0] * len(segment.dispatches)
            continue
        recording = segment.bind(find)
        queue.wait()
        started = time.perf_counter()
        resources.submit([recording])
        queue.wait()
        timed = isinstance(recording, TimedCommandBuffer) and recording.seconds()
        seconds += timed or [time.perf_counter() - started]
    return seconds


def _positions(step: Step, inputs: dict[int, Value]) -> list[int]:
    """How far a cached attention reads, where an input says so."""
    if step.name != "cached_attention.default" or step.args[3] not in inputs:
        return []
    return [int(position) for position in np.ravel(inputs[step.args[3]])]
