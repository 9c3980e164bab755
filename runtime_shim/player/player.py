"""The player: one program's memory on a device, and the playing of its plans."""

import dataclasses
import math
import sys
import time
import timeit
import warnings
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
from msgspec.structs import replace
from numpy.lib.stride_tricks import as_strided

from runtime_shim.player.arena import Arena, Layout, lay_out
from runtime_shim.player.blob import Blob, JoinedBlob
from runtime_shim.player.device import Device
from runtime_shim.player.device.commands import CommandBuffer, TimedCommandBuffer
from runtime_shim.player.device.memory import Allocation, Pool
from runtime_shim.player.device_array import DeviceArray
from runtime_shim.player.journal import Journal, Undo
from runtime_shim.player.memory_limit import (
    MemoryLimit,
    StreamingNote,
    automatic_limit,
    smaller_budget,
)
from runtime_shim.player.recording import Recording
from runtime_shim.player.replaceable import Replacements
from runtime_shim.player.residency import (
    PIECES_IN_BUDGET,
    Piece,
    Residency,
    SharedWeights,
    StreamedWeights,
    piece_bytes,
)
from runtime_shim.player.state import DeviceState, StateSet
from runtime_shim.player.status import Status
from runtime_shim.player.watchdog import Pace, speed_of, submit_bound_ms
from runtime_shim.player.weight import LazyWeight
from serialization.plan import (
    Activation,
    Backup,
    BufferRange,
    Demand,
    Loop,
    PackedWeight,
    Plan,
    StateBuffer,
    View,
)
from serialization.plan.packing import INT_MIN
from serialization.rounding import round_up

Value = np.ndarray | DeviceArray | int
Progress = Callable[[int, int], None]

_MAX_DISPATCHES = 2048  # In one command buffer.


@dataclass(eq=False)
class Playback:
    """A plan for one set of sizes, made ready by `Player.load`."""

    plan: Plan
    budget: int | None
    """The memory budget that it was compiled for."""
    layout: Layout
    states: dict[int, tuple[DeviceState, tuple[int, ...]]]
    """By buffer, each with the shape that the plan uses of it."""
    pieces: list[dict[BufferRange, Piece]]
    """For each dispatch, what to load for its operands that are weights."""
    recordings: list[Recording] = field(default_factory=list)
    recorded_for: tuple[int, int | None, bool] | None = None
    """The arguments of `play` that the recordings serve."""
    stretch: int = 0
    """The pace for which they were cut, or 0 if they were also cut to load weights in between."""


class Player:
    """A run is `begin`, `play` and `finish`. Callers hold the device's lock."""

    def __init__(
        self,
        device: Device,
        blobs: Mapping[str, Blob],
        memory_budget: int | None = None,
        max_submit_ms: int | None = None,
        memory_limit: MemoryLimit = None,
    ) -> None:
        """`blobs` has the bytes of the weights that plans name, by key."""
        self.device, self._blobs = device, blobs
        self._speed = speed_of(device.info.kind)
        self._max_submit_seconds, self._pace = submit_bound_ms(max_submit_ms) / 1000, Pace()
        work = int(self._max_submit_seconds * self._speed.operations_per_second)
        self.limits = dataclasses.replace(device.limits, max_work=min(work, device.limits.max_work))
        """The limits to compile for: the device's, with dispatches small enough for one submit."""
        self.budget, self.memory_limit = memory_budget, memory_limit
        self.weights: Residency = (
            StreamedWeights(device, memory_budget) if memory_budget else SharedWeights(device)
        )
        self.replacements = Replacements()
        self._lazy_weights: dict[PackedWeight, LazyWeight] = {}
        self._admitted: set[Piece] = set()
        self._pool = Pool(device.memory, block_bytes=1 << 20)  # The arena, state and parameters.
        self._host_pool = Pool(device.memory, host=True, block_bytes=4096)
        self.arena = Arena(self._pool, device.info.memory_bytes)
        self.states = StateSet()
        """The set that `load` binds, and so the one that its playback runs on."""
        self.status = Status(self._host_pool)
        self.journal = Journal()
        self._recorded: set[Playback] = set()
        self.recordings = 0
        self.submits = 0

    def blob(self, keys: Sequence[str]) -> Blob:
        parts = [self._blobs[key] for key in keys]
        return parts[0] if len(parts) == 1 else JoinedBlob(parts)

    def _weight(self, record: PackedWeight) -> LazyWeight:
        if (weight := self._lazy_weights.get(record)) is None:
            replaceable = record.replaceable_as is not None
            blob = self.replacements.blob_of(record) if replaceable else self.blob(record.keys)
            weight = self._lazy_weights[record] = LazyWeight(blob, record)
        return weight

    def state(self, name: str, initial: PackedWeight, shape: tuple[int, ...]) -> DeviceState:
        states = self.states.holder(name).on_device
        if name not in states:
            states[name] = DeviceState(self.device, self._pool, self._weight(initial), shape)
        return states[name]

    def load(self, plan: Plan, budget: int | None = None) -> Playback:
        """`plan` is for one set of sizes. Nothing is read, and no device memory is taken."""
        weights, states, most = {}, {}, piece_bytes(self.limits, budget)
        for index, each in enumerate(plan.buffers):
            if isinstance(each, PackedWeight):
                weights[index] = self._weight(each)
            elif isinstance(each, StateBuffer):
                states[index] = self.state(each.name, each.initial, each.whole_shape), each.shape
        pieces = [
            {
                each: Piece.of(weights[each.buffer], each, most, dispatch.demand is not None)
                for each in dispatch.operands
                if each and each.buffer in weights
            }
            for dispatch in plan.dispatches
        ]
        return Playback(plan, budget, lay_out(plan, self.limits), states, pieces)

    def other_bytes(self, playback: Playback) -> int:
        """The device memory, besides weights, that the program holds once this has run."""
        alignment, growth = self.limits.alignment, [0]
        total = self._pool.used_bytes + self.arena.growth(playback.layout)
        for state, shape in playback.states.values():
            if shape != state.shape:
                total += round_up(state.nbytes(shape), alignment) - state.resident_bytes
                growth.append(state.resident_bytes)
        total += max(growth)  # One growing cache at a time exists twice.
        return total + sum(round_up(len(d.parameters), alignment) for d in playback.plan.dispatches)

    def admit(self, playback: Playback) -> int | None:
        """Take on a playback if it keeps to the memory limit. Weights get what the rest leaves.

        Otherwise nothing changes, and the result is a smaller budget to compile it for.
        """
        limit, budget = self.memory_limit, playback.budget
        wanted = self._admitted.union(*(each.values() for each in playback.pieces))
        if limit == "auto":
            held = self._pool.used_bytes + self.weights.held(wanted)
            allowed, least = automatic_limit(self.device.free_bytes(), held), None
        else:
            allowed, least = limit, self.limits.alignment * PIECES_IN_BUDGET
        if allowed is None:
            return None
        others, needed = self.other_bytes(playback), self._bytes_of(wanted)
        if smaller := smaller_budget(allowed, budget or needed, others, least):
            return smaller
        self._admitted = wanted
        if budget and budget != self.budget:
            self.forget_recordings()
            old, self.weights, self.budget = (
                self.weights,
                StreamedWeights(self.device, budget),
                budget,
            )
            old.close()
            if old.stays_put:
                warnings.warn(
                    f"the model needs {needed + others:,} bytes and may use {allowed:,}, so its "
                    f"weights are streamed through {budget:,}, which is slower",
                    StreamingNote,
                    stacklevel=1,
                )
        return None

    def compile(self, playback: Playback) -> None:
        """Have the driver compile the plan's pipelines now, instead of as they are recorded."""
        for pipeline in playback.plan.pipelines:
            self.device.pipelines.get(pipeline)

    def prepack(self, playback: Playback, progress: Progress | None = None) -> None:
        """Load the weights. Under a memory budget, only those that fit and are always used."""
        self._reserve(playback)
        always = [each for each in self._recordings(playback, 0, None, False) if not each.demand]
        total = sum(piece.size for piece in {piece for each in always for piece in each.pieces})
        seen, done = set[Piece](), 0
        for recording in always:
            done += sum(piece.size for piece in set(recording.pieces) - seen)
            seen.update(recording.pieces)
            if done > self.weights.capacity:
                break
            self._bind(playback, recording)
            if progress:
                progress(done, min(total, self.weights.capacity))

    def run(self, playback: Playback, inputs: Sequence[Value]) -> list[Value]:
        self.begin(playback, inputs)
        self.play(playback)
        return self.finish(playback)

    def begin(self, playback: Playback, inputs: Sequence[Value]) -> None:
        """Write the inputs, which are in the device's own dtypes."""
        plan, transfer = playback.plan, self.device.transfer
        self._reserve(playback)
        for view, given in zip(plan.inputs, inputs, strict=True):
            if view and isinstance(given, np.ndarray):
                transfer.write(self._find(playback, view.buffer, 0, given.nbytes), 0, given)
            elif view and isinstance(given, DeviceArray):
                transfer.copy(given.memory, self._find(playback, view.buffer, 0, given.memory.size))
        if plan.calls or plan.backups:
            self.status.clear()
        if plan.backups:
            self.journal.add_from_arena(partial(self._undos, playback))

    def play(
        self, playback: Playback, start: int = 0, stop: int | None = None, *, timed: bool = False
    ) -> Mapping[int, float]:
        """Run the dispatches from `start` up to `stop` on whatever the buffers hold, and wait.

        They go in as few submits as the bound on a submit's time allows. With `timed`, no two
        overlap, and the result has the seconds of each by its position.
        """
        queue = self.device.queue
        times: dict[int, float] = defaultdict(float)
        indices: dict[View, list[int]] = {}
        batch: list[CommandBuffer] = []
        seconds, last_ticket, estimated = 0.0, 0, 0.0
        recordings, before = self._recordings(playback, start, stop, timed), self.recordings
        bound, started = self._max_submit_seconds * self._pace.stretch, time.perf_counter()
        for recording in recordings:
            if batch and (recording.demand or not self._is_resident(recording)):
                # The device computes what it has been given while this recording's weights load.
                self._submit(batch)
                batch, seconds = [], 0.0
            elif batch and seconds + recording.seconds > bound:
                # Ctrl-C has to wait for all submitted work, so at most two full submits are queued.
                ticket = self._submit(batch)
                queue.wait(last_ticket)
                batch, seconds, last_ticket = [], 0.0, ticket
            if recording.demand and not self._is_met(playback, recording.demand, indices):
                continue
            commands = self._bind(playback, recording)
            if timed:
                for position, taken in zip(recording.order, self._time(commands), strict=True):
                    times[position] += taken
            else:
                batch.append(commands)
                seconds, estimated = seconds + recording.seconds, estimated + recording.seconds
        if batch:
            self._submit(batch)
        queue.wait()
        if self.recordings == before and self.weights.stays_put:
            self._pace.learn(estimated, time.perf_counter() - started)
        return times

    def finish(
        self,
        playback: Playback,
        keep_as: Sequence[np.dtype] | None = None,
        wanted: slice = slice(None),
    ) -> list[Value]:
        """Raise a kernel's failure, or give the `wanted` outputs in the device's own dtypes.

        With `keep_as`, the outputs stay on the device, and get those dtypes when they are read.
        """
        plan, transfer, outputs = playback.plan, self.device.transfer, list[Any]()
        if plan.calls:
            self.status.check(plan)
        for position, view in enumerate(plan.outputs[wanted]):
            if not isinstance(view, View):
                outputs.append(view)
                continue
            held_as = plan.buffers[view.buffer].encoding.numpy
            start, size = (n * held_as.itemsize for n in (view.offset, math.prod(view.shape)))
            source = self._find(playback, view.buffer, start, size)
            if keep_as is None:
                outputs.append(array := np.empty(view.shape, held_as))
                transfer.read(source, 0, array)
            else:
                kept = DeviceArray(self.device, view.shape, keep_as[position], held_as)
                transfer.copy(source, kept.memory)
                outputs.append(kept)
        return outputs

    def read(self, playback: Playback, view: View) -> np.ndarray:
        """A copy of a view's elements, once all submitted work has ended."""
        return self._span(playback, view)[2]

    def write(self, playback: Playback, view: View, values: np.ndarray) -> None:
        memory, span, elements = self._span(playback, view)
        elements[...] = values
        self.device.transfer.write(memory, 0, span)
        self.device.queue.wait()

    def release(self, playback: Playback) -> None:
        """Free what the playback holds on the device. Playing it again records it again."""
        playback.recorded_for = None
        while playback.recordings:
            playback.recordings.pop().close()
        self._recorded.discard(playback)

    def close(self) -> None:
        self.device.queue.drain()
        self.forget_recordings()
        self.journal.clear()
        self.weights.close()
        self._pool.close()
        self._host_pool.close()

    def forget_recordings(self) -> None:
        for playback in list(self._recorded):
            self.release(playback)

    def _reserve(self, playback: Playback) -> None:
        self.journal.collect()
        if stale := self.replacements.stale:  # Replaced weights are updated where they lie.
            for piece, allocation in self.weights.loaded():
                if piece.weight.blob in stale:
                    piece.weight.upload(self.device, allocation, piece.start, piece.size)
            stale.clear()
        self.arena.reserve(playback.layout, self.forget_recordings)
        for state, shape in playback.states.values():
            if state.fresh or shape != state.shape:
                state.hold(shape, self.forget_recordings)

    def _find(self, playback: Playback, buffer: int, start: int, size: int) -> Allocation:
        """A range of an activation or of a state."""
        if buffer not in playback.states:
            return self.arena.find(playback.layout, buffer, start, size)
        memory = playback.states[buffer][0].memory
        assert memory is not None
        return memory.part(start, size)

    def _span(self, playback: Playback, view: View) -> tuple[Allocation, np.ndarray, np.ndarray]:
        """The memory that a view spans, a copy of it, and the view of that."""
        reaches = [(size - 1) * step for size, step in zip(view.shape, view.strides, strict=True)]
        before = -sum(reach for reach in reaches if reach < 0)
        dtype = playback.plan.buffers[view.buffer].encoding.numpy
        span = np.empty(sum(map(abs, reaches)) + 1, dtype)
        start = (view.offset - before) * dtype.itemsize
        memory = self._find(playback, view.buffer, start, span.nbytes)
        self.device.transfer.read(memory, 0, span)
        strides = [stride * dtype.itemsize for stride in view.strides]
        return memory, span, as_strided(span[before:], view.shape, strides)

    def _recordings(
        self, playback: Playback, start: int, stop: int | None, timed: bool
    ) -> list[Recording]:
        """They are cut anew once their weights are resident, and when the device's pace changes."""
        stretch = self._pace.stretch
        if playback.recorded_for == (start, stop, timed):
            recordings = playback.recordings
            if len(recordings) == 1 and recordings[0].seconds <= self._max_submit_seconds * stretch:
                return recordings
            if stretch == playback.stretch or not all(map(self._is_resident, recordings)):
                return recordings
        self.release(playback)
        self._recorded.add(playback)
        pieces = [piece for each in playback.pieces for piece in each.values()]
        playback.stretch = stretch if self.weights.keeps(pieces) else 0
        playback.recordings = self._cut(playback, _order(playback.plan, start, stop), timed)
        playback.recorded_for = start, stop, timed
        return playback.recordings

    def _cut(self, playback: Playback, order: Sequence[int], timed: bool) -> list[Recording]:
        """Each recording is short enough for one submit. While there are weights to load, it has
        few enough that the next one's can be loaded while it runs."""
        has_timestamps = timed and bool(self.device.physical.timestamp_ns)
        # Without timestamps, each dispatch is submitted alone and timed by the host.
        most = 1 if timed and not has_timestamps else _MAX_DISPATCHES
        bound = self._max_submit_seconds * (playback.stretch or 1)
        room = sys.maxsize if playback.stretch else self.weights.recording_bytes
        recordings: list[Recording] = []
        held = 0
        for position in order:
            dispatch, pieces = (
                playback.plan.dispatches[position],
                playback.pieces[position].values(),
            )
            last, seconds = recordings[-1] if recordings else None, self._speed.seconds(dispatch)
            new = {piece for piece in pieces if not last or piece not in last.pieces}
            if (
                last is None
                or last.demand != dispatch.demand
                or last.seconds + seconds > bound
                or (new and held and held + self._bytes_of(new) > room)
                or len(last.order) == most
            ):
                last = Recording(self.device, self._pool, dispatch.demand, has_timestamps)
                recordings.append(last)
                held, new = 0, set(pieces)
            last.order.append(position)
            last.pieces.update(dict.fromkeys(pieces))
            last.seconds += seconds
            held += self._bytes_of(new)
        return recordings

    def _bytes_of(self, pieces: Iterable[Piece]) -> int:
        return sum([round_up(piece.size, self.limits.alignment) for piece in pieces])

    def _is_resident(self, recording: Recording) -> bool:
        """Whether `_bind` will neither load nor evict a weight."""
        if recording.weights is not None and self.weights.stays_put:
            return True
        return self.weights.keeps(recording.pieces)

    def _bind(self, playback: Playback, recording: Recording) -> CommandBuffer:
        """Load the recording's weights, and record it unless it is still valid."""
        if recording.weights is None or not self.weights.stays_put:
            # An eviction closes the recording, because drivers keep much memory for each one.
            # Ctrl-C may cut an eviction short, so the comparison below is what keeps a stale
            # recording from running.
            allocations = self.weights.acquire(recording.pieces, on_move=recording.close)
            if recording.weights != allocations:
                recording.weights = None
                loaded = dict(zip(recording.pieces, allocations, strict=True))

                def locate(position: int, operand: BufferRange) -> Allocation:
                    if piece := playback.pieces[position].get(operand):
                        return loaded[piece].part(operand.start - piece.start, operand.size)
                    return self._find(playback, operand.buffer, operand.start, operand.size)

                recording.record(playback.plan, locate, self.status)
                recording.weights = allocations
                self.recordings += 1
        assert recording.commands is not None
        return recording.commands

    def _is_met(self, playback: Playback, demand: Demand, known: dict[View, list[int]]) -> bool:
        """`known` keeps the indices that this run has read, each sorted."""
        if demand.indices not in known:
            known[demand.indices] = np.unique(self.read(playback, demand.indices)).tolist()
        indices = known[demand.indices]
        return bisect_left(indices, demand.start) < bisect_left(indices, demand.stop)

    def _submit(self, batch: Sequence[CommandBuffer]) -> int:
        ticket = self.device.queue.submit([commands.handle for commands in batch])
        self.submits += 1
        return ticket

    def _time(self, commands: CommandBuffer) -> list[float]:
        self.device.queue.wait()
        started = time.perf_counter()
        self._submit([commands])
        self.device.queue.wait()
        whole = time.perf_counter() - started
        return commands.seconds() if isinstance(commands, TimedCommandBuffer) else [whole]

    def _undos(self, playback: Playback) -> list[Undo]:
        """The undos for the writes to state that the last run made before it stopped."""
        with self.device.exclusive():
            self.device.queue.wait()
            done = self.status.dispatches_done()
            return [self._undo(playback, b) for b in playback.plan.backups if b.ready <= done]

    def _undo(self, playback: Playback, backup: Backup) -> Undo:
        places = backup.places
        jumps = self.read(playback, backup.offsets) if backup.offsets else np.int32(0)
        steps: Any = zip(np.indices(places.shape, sparse=True), places.strides, strict=True)
        addresses = np.asarray(places.offset + sum(at * stride for at, stride in steps) + jumps)
        real = np.broadcast_to(jumps != INT_MIN, places.shape)
        state, _ = playback.states[places.buffer]
        return partial(state.restore, addresses[real], self.read(playback, backup.values)[real])


def _order(plan: Plan, start: int, stop: int | None) -> list[int]:
    """The positions of the dispatches as they run. A range must not cut a loop."""
    stop, order = len(plan.dispatches) if stop is None else stop, list[int]()
    for loop in plan.loops:
        if start <= loop.start < stop:
            order += range(start, loop.start)
            order += [*range(loop.start, loop.stop)] * loop.count
            start = loop.stop
    return [*order, *range(start, stop)]


@contextmanager
def temporary_player(
    device: Device, blobs: Mapping[str, Blob], max_submit_ms: int | None = None
) -> Iterator[Player]:
    """A player outside any program, with the device's lock held."""
    with device.exclusive(), closing(Player(device, blobs, None, max_submit_ms)) as player:
        yield player


def best_seconds(
    player: Player, plan: Plan, inputs: Sequence[Value], rounds: int = 1, runs: int = 3
) -> float:
    """The least time of one round of a plan that has no loop. Many rounds share a submit."""
    end = len(plan.dispatches)
    # No buffer takes another's place, so each round reads the same inputs.
    kept = (
        replace(b, first=-1, last=end) if isinstance(b, Activation) else b for b in plan.buffers
    )
    playback = player.load(replace(plan, buffers=tuple(kept), loops=(Loop(0, end, rounds),)))
    player.run(playback, inputs)
    seconds = min(timeit.repeat(partial(player.play, playback), repeat=runs, number=1))
    player.release(playback)
    return seconds / rounds
