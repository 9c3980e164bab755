"""The device memory that one program's delegates share."""

from runtime_shim.device import Device
from runtime_shim.device.memory import Pool
from runtime_shim.device.tuning_cache import read_choices
from runtime_shim.execution.arena import Arena
from runtime_shim.execution.journal import Journal
from runtime_shim.execution.status import Status
from runtime_shim.planning.planner import Planner
from runtime_shim.weights.residency import Residency, SharedWeights, StreamedWeights


class Resources:
    def __init__(self, device: Device, memory_budget: int | None) -> None:
        self.device = device
        self.weights: Residency = (
            StreamedWeights(device, memory_budget) if memory_budget else SharedWeights(device)
        )
        self.pool = Pool(device.memory, block_bytes=1 << 20)
        """For the arena, state and parameters."""
        self.arena = Arena(self.pool)
        self._host_pool = Pool(device.memory, host=True, block_bytes=4096)
        self.status = Status(self._host_pool)
        self.journal = Journal()
        self.tuned = read_choices(device)
        self.recordings = 0
        self.submits = 0

    def planner(self) -> Planner:
        return Planner(self.device.limits, self.weights.piece_bytes, self.tuned)

    def close(self) -> None:
        self.journal.clear()
        self.weights.close()
        self.pool.close()
        self._host_pool.close()
