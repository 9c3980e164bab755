"""Stops a method after each call, to show its results and perhaps to replace them.

The dispatches, their layouts and the reuse of memory are those of a normal run.
"""

import contextlib
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from runtime_shim.compiler.compilation import Compilation
from runtime_shim.compiler.fusion.launch_list import FusedCopy
from runtime_shim.compiler.graph import Graph
from runtime_shim.compiler.tensor import Scratch, Storage, Tensor, carried, same_elements
from runtime_shim.debugging.calls import call_table
from runtime_shim.debugging.harness import bind, harness
from runtime_shim.delegate import Invocation, Tool
from runtime_shim.program import Program
from serialization.extras.generation import SETTINGS, Settings, cached_method
from serialization.plan import HALF_OVERFLOW, Activation, PackedWeight, View
from serialization.plan.packing import Encoding, narrowed

_HOST_TYPES = {
    Encoding.BOOL: "bool",
    Encoding.I8: "int8",
    Encoding.U8: "uint8",
    Encoding.I64: "int64",
}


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

    def play(run: Invocation) -> None:
        play_by_call(run, lambda calls, values: visit(Stop(runner.position, calls, values)))

    with harness(program, method, Tool(play, fused, exact=True)) as runner:
        program.reset()
        return runner.outputs(inputs)


def play_by_call(
    run: Invocation,
    stop: Callable[[tuple[int, ...], dict[int, np.ndarray]], Mapping[int, np.ndarray] | None],
    timed: bool = False,
) -> dict[int, float]:
    """Play the plan, and stop after each call. Returns what `Player.play` does."""
    player, playback, done, times = run.player, run.playback, 0, dict[int, float]()
    for pause in _pauses(run.graph, run.compilation):
        times |= player.play(playback, done, pause.end, timed=timed)
        done, results = pause.end, pause.results
        views = {i: v for i, t in results.items() if (v := _live_view(run.compilation, t, done))}
        values = {
            index: np.array(player.read(playback, view), _host_type(results[index]), order="C")
            for index, view in views.items()
        }
        replacements = stop(pause.calls, values) or {}
        for index, new in replacements.items() if pause.is_new else ():
            # If it overflows, the device's own result stays, and has been reported as different.
            with contextlib.suppress(OverflowError):
                held_as = results[index].storage.encoding.numpy
                player.write(playback, views[index], narrowed(new, held_as))
    times |= player.play(playback, done, timed=timed)
    player.status.forgive(HALF_OVERFLOW)  # It is for the visitor to see, and no reason to stop.
    return times


def _host_type(tensor: Tensor) -> DTypeLike:
    return _HOST_TYPES.get(tensor.dtype, tensor.dtype.numpy)


def _live_view(compilation: Compilation, tensor: Tensor, done: int) -> View | None:
    """None unless it has memory once `done` dispatches have run. After its last reader, an
    activation's memory belongs to another."""
    if (index := compilation.buffers.get(tensor.storage)) is None or not tensor.count:
        return None
    buffer = compilation.plan.buffers[index]
    if isinstance(buffer, PackedWeight) or (isinstance(buffer, Activation) and buffer.last < done):
        return None
    return View(index, tensor.shape, tensor.strides, tensor.offset)


@dataclass(frozen=True)
class Pause:
    calls: tuple[int, ...]
    """The last one gives the results. Those before it were fused into it, and leave none."""
    results: dict[int, Tensor]
    end: int
    """How many dispatches have run by then."""
    is_new: bool
    """False for a view, which shares the memory of a result that has had its turn."""


def _pauses(graph: Graph, compilation: Compilation) -> list[Pause]:
    """The points at which each call's results can be looked at. The first is at the inputs."""
    launches = compilation.launches
    writers: dict[Storage, list[int]] = defaultdict(list)
    for position, launch in enumerate(launches):
        for name in launch.operands.keys() & launch.outputs:
            writers[launch.operands[name].storage].append(position)
    pauses = [Pause((), dict(compilation.inputs), 0, True)]
    inputs = {tensor.storage for tensor in compilation.inputs.values()}
    fused_away: dict[int, tuple[int, ...]] = {}
    for step in graph.steps:
        earlier = (call for index in graph.leaves(step.args) for call in fused_away.get(index, ()))
        calls, end = (*sorted(set(earlier)), step.call), pauses[-1].end
        results, is_new = {}, False
        for index, declared in compilation.results[step.call].items():
            tensor = _after_copies(declared, compilation.fused_copies)
            if tensor is None or not tensor.count:
                continue
            storage = tensor.storage
            if isinstance(storage, Scratch) and storage not in writers and storage not in inputs:
                fused_away[index] = calls
                continue
            own = [at for at in writers.get(storage, ()) if step.call in launches[at].calls]
            # A buffer, or the target of a fused copy, is written by other calls too.
            is_whole = isinstance(storage, Scratch) and tensor is declared
            last = max(writers.get(storage, ()) if is_whole else own, default=-1)
            results[index], is_new = tensor, is_new or bool(own) or last >= end
            end = max(end, last + 1)
        end = next((x.stop for x in compilation.plan.loops if x.start < end < x.stop), end)
        if results or step.output not in fused_away:
            pauses.append(Pause(calls, results, end, is_new))
    return pauses


def _after_copies(tensor: Tensor, fused_copies: Mapping[Storage, FusedCopy]) -> Tensor | None:
    """Where a result lies now that the copies of it are fused away, if a view can say."""
    while copy := fused_copies.get(tensor.storage):
        moved = same_elements(copy.source, tensor) and carried(copy.target, copy.source, tensor)
        if not moved:
            return None
        tensor = moved
    return tensor


class LiveRun:
    """A method on a device, as one side of a comparison. It has the interface of a `Capture`."""

    def __init__(
        self, program: Program, method: str, inputs: Sequence[Any] | Mapping[str, Any]
    ) -> None:
        flat = bind(program, method, inputs)
        self.inputs = [np.asarray(v) if hasattr(v, "shape") else v for v in flat]
        with program.internals() as internals:
            method = internals.graph_for(method, flat, {})
            self.table = call_table(internals.model, method)
            self.model, self.origin = internals.model, internals.model.origin
            delegates = internals.interpreter(method).delegates
        info, signature = program.device, program.signature(method)
        self.device = f"{info.name}, {info.driver}" if info else "CPU"
        self.input_names = [spec.name for spec in signature.inputs]
        self.output_names = [spec.name for spec in signature.outputs]
        self._program = program
        self.fuses = bool(delegates)
        self.context = None
        """How many tokens a language model's cache holds."""
        if SETTINGS in program.objects and method == cached_method(program.methods):
            self.context = Settings.from_bytes(program.objects[SETTINGS], self.origin).context

    def replay(self, visit: Visitor, *, fused: bool) -> list[np.ndarray]:
        return probe(self._program, self.table.method, self.inputs, visit, fused=fused)
