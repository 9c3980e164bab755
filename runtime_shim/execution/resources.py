"""What one program's delegates share: device memory, limits and counters."""

import dataclasses
from collections.abc import Sequence

from runtime_shim.device import Device
from runtime_shim.device.memory import Pool
from runtime_shim.device.recording import Recording
from runtime_shim.device.tuning_cache import read_choices
from runtime_shim.execution.arena import Arena
from runtime_shim.execution.journal import Journal
from runtime_shim.execution.status import Status
from runtime_shim.execution.watchdog import speed_of, submit_bound_ms
from runtime_shim.planning.planner import Planner, Worklist
from runtime_shim.weights.residency import Residency, SharedWeights, StreamedWeights


class Resources:
    def __init__(
        self, device: Device, memory_budget: int | None, max_submit_ms: int | None = None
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
        self.pool = Pool(device.memory, block_bytes=1 << 20)
        """Memory for the arena, mutable buffers and the kernels' parameters."""
        self.arena = Arena(self.pool)
        self._host_pool = Pool(device.memory, host=True, block_bytes=4096)
        self.status = Status(self._host_pool)
        self.journal = Journal()
        self.tuned = read_choices(device)
        self.recordings = 0
        self.submits = 0

    def planner(self) -> Planner:
        return Planner(self.limits, self.weights.piece_bytes, self.tuned, Worklist())

    def submit(self, recordings: Sequence[Recording]) -> int:
        """Submit a plan's recordings together, and return the queue's ticket."""
        ticket = self.device.queue.submit([recording.handle for recording in recordings])
        self.submits += 1
        return ticket

    def close(self) -> None:
        self.journal.clear()
        self.weights.close()
        self.pool.close()
        self._host_pool.close()
