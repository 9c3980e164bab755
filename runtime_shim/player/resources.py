"""What one program's delegates share: device memory, limits and counters."""

import dataclasses
import warnings
from collections.abc import Collection, Sequence

from runtime_shim.compiler.planner import Planner, Worklist
from runtime_shim.player.arena import Arena
from runtime_shim.player.device import Device
from runtime_shim.player.device.commands import CommandBuffer
from runtime_shim.player.device.memory import Pool
from runtime_shim.player.device.saved_choices import read_choices
from runtime_shim.player.journal import Journal
from runtime_shim.player.memory_limit import MemoryLimit, StreamingNote, bytes_allowed
from runtime_shim.player.replaceable import Replacements
from runtime_shim.player.residency import (
    PIECES_IN_BUDGET,
    Piece,
    Residency,
    SharedWeights,
    StreamedWeights,
)
from runtime_shim.player.state import State
from runtime_shim.player.status import Status
from runtime_shim.player.watchdog import speed_of, submit_bound_ms
from serialization.errors import InputError
from serialization.rounding import round_up

_LEAST_AUTOMATIC_BUDGET = 64 << 20


class Resources:
    def __init__(
        self,
        device: Device,
        memory_budget: int | None,
        max_submit_ms: int | None = None,
        memory_limit: MemoryLimit = None,
    ) -> None:
        self.device = device
        self.speed = speed_of(device.info.kind)
        self.max_submit_seconds = submit_bound_ms(max_submit_ms) / 1000
        work = int(self.max_submit_seconds * self.speed.operations_per_second)
        self.limits = dataclasses.replace(device.limits, max_work=min(work, device.limits.max_work))
        """The limits to plan with: the device's, with dispatches small enough for one submit."""
        self.weights: Residency = (
            StreamedWeights(device, memory_budget) if memory_budget else SharedWeights(device)
        )
        self.replacements = Replacements()
        self.epoch = 0
        """Changes when every plan must be made again: a cache has grown, or the budget shrunk."""
        self.appended: Collection[State] = ()
        """As in `Worklist`, for the run that is being planned."""
        self._limit = memory_limit
        self._pieces: set[Piece] = set()
        self.pool = Pool(device.memory, block_bytes=1 << 20)
        """Memory for the arena, mutable buffers and the kernels' parameters."""
        self.arena = Arena(self.pool, device.info.memory_bytes)
        self._host_pool = Pool(device.memory, host=True, block_bytes=4096)
        self.status = Status(self._host_pool)
        self.journal = Journal()
        self.tuned = read_choices(device.physical)
        self.recordings = 0
        self.submits = 0

    def planner(self) -> Planner:
        piece_bytes, streams = self.weights.piece_bytes, not self.weights.stays_put
        worklist = Worklist(appended=self.appended)
        return Planner(self.limits, piece_bytes, self.tuned, worklist, streams=streams)

    def admit(self, more: int, pieces: Collection[Piece] = ()) -> None:
        """Keep to the memory limit when `more` bytes of the pool and these weights are added.

        Weights get what is left, and are streamed if they need more.
        """
        if self._limit is None:
            return
        weights, wanted = self.weights, self._pieces.union(pieces)
        others, held = self.pool.used_bytes + more, self.pool.used_bytes + weights.held(wanted)
        if (allowed := bytes_allowed(self._limit, self.device, held)) is None:
            return
        needed = sum(round_up(piece.size, self.limits.alignment) for piece in wanted)
        if others + (needed if weights.stays_put else weights.capacity) <= allowed:
            self._pieces = wanted
            return
        # Some is kept back, so that not each new plan shrinks the budget again.
        budget = (allowed - others) * 7 // 8
        if self._limit == "auto":
            budget = max(budget, _LEAST_AUTOMATIC_BUDGET)  # The driver may still find room.
            if budget >= (needed if weights.stays_put else weights.capacity):
                return
        elif budget < self.limits.alignment * PIECES_IN_BUDGET:
            raise InputError(
                f"memory_limit is {allowed:,} bytes, and activations and state alone need "
                f"{others:,}; raise it, or use smaller inputs"
            )
        self.epoch += 1
        self.weights = StreamedWeights(self.device, budget)
        weights.close()
        if weights.stays_put:
            warnings.warn(
                f"the model needs {needed + others:,} bytes and may use {allowed:,}, so its "
                f"weights are streamed through {budget:,}, which is slower",
                StreamingNote,
                stacklevel=1,
            )

    def least_setting(self, budget: int) -> str:
        """What to tell a caller whose program needs this much for weights."""
        if not isinstance(self._limit, int):
            return f"give the program at least {budget:,} bytes"
        limit = self._limit + (budget - self.weights.capacity) * 8 // 7 + PIECES_IN_BUDGET
        return f"give the program at least {budget:,} bytes, or a memory_limit of {limit:,}"

    def refresh_weights(self) -> None:
        """Bring the device's copies of replaced weights up to date, where they lie."""
        if stale := self.replacements.stale:
            for piece, allocation in self.weights.loaded():
                if piece.weight.blob in stale:
                    piece.weight.upload(self.device, allocation, piece.start, piece.size)
            stale.clear()

    def submit(self, recordings: Sequence[CommandBuffer]) -> int:
        """Submit a plan's recordings together, and return the queue's ticket."""
        ticket = self.device.queue.submit([recording.handle for recording in recordings])
        self.submits += 1
        return ticket

    def close(self) -> None:
        self.journal.clear()
        self.weights.close()
        self.pool.close()
        self._host_pool.close()
