"""The device side of one loaded program: its delegates, weights and mutable buffers."""

import contextlib
import weakref
from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from runtime_shim.compiler.graph import Graph, LayerOf
from runtime_shim.delegate import Delegate
from runtime_shim.player.blob import Blob
from runtime_shim.player.caches import Caches
from runtime_shim.player.device import open_device
from runtime_shim.player.memory_limit import MemoryLimit
from runtime_shim.player.packing import narrowed
from runtime_shim.player.resources import Resources
from runtime_shim.player.state import State
from serialization.errors import DeviceError, InputError
from serialization.io.byte_range import ByteRange
from serialization.named_data import NamedDataMap
from serialization.vk.graph import VkBytes, VkGraph


@dataclass(frozen=True)
class EngineStats:
    """A snapshot of memory use and work.

    The fields up to `submits` describe one program. The rest describe the device, which programs
    share.
    """

    weight_bytes: int = 0
    """The weights on the device, including those shared with other programs."""
    weight_bytes_read: int = 0
    activation_bytes: int = 0
    state_bytes: int = 0
    recordings: int = 0
    submits: int = 0
    """Calls of vkQueueSubmit that ran plans. Those that only copied data are not counted."""
    device_bytes: int = 0
    peak_device_bytes: int = 0
    allocations: int = 0
    """Calls of vkAllocateMemory so far."""
    pipelines: int = 0


class Engine:
    def __init__(
        self,
        data: NamedDataMap,
        *,
        device: int | str | None,
        verify: bool,
        memory_budget: int | None,
        weight_names: Mapping[str, Sequence[str]],
        max_submit_ms: int | None = None,
        memory_limit: MemoryLimit = None,
    ) -> None:
        self._data = data
        self._data_bytes = sum(blob.size for blob in data.values())
        self._verify = verify
        self._weight_names = weight_names
        self.max_submit_ms = max_submit_ms
        self.device = open_device(device)
        self.device_info = self.device.info
        self._blobs: dict[object, Blob] = {}
        self._named_states: dict[str, State] = {}
        self.delegates: list[Delegate] = []
        with self.device.exclusive():
            self._resources = Resources(self.device, memory_budget, max_submit_ms, memory_limit)
        self._caches = Caches(self._resources)
        self.replacements = self._resources.replacements
        self.journal = self._resources.journal
        # The garbage collector may run in the middle of other device work, so the finalizer only
        # asks the device to release the memory later.
        self._dropped = weakref.finalize(
            self, self.device.later, _release, self._resources, self.delegates
        )

    def delegate(
        self, graph: VkGraph, inline: ByteRange, label: str, layer_of: LayerOf | None = None
    ) -> Delegate:
        """Check a graph's operators and constants. No weight is read."""

        def blob_of(constant: VkBytes) -> Blob:
            key = constant.named_key
            where = key or inline.slice(constant.offset, constant.length, "an inline constant")
            if where not in self._blobs:
                data = self._data[where] if isinstance(where, str) else where
                names = self._weight_names.get(key, ())
                key = key or f"at byte {data.offset}"
                self._blobs[where] = Blob(data, key, names, self._verify, self._data_bytes)
            return self._blobs[where]

        ready = Graph(graph, label, blob_of, self._named_states, layer_of, self.replacements)
        delegate = Delegate(ready, self._resources, self._caches, self.delegates)
        self.delegates.append(delegate)
        return delegate

    def shrink_caches(self, on_host: Collection[Hashable]) -> None:
        """Call this once all delegates are known, with the buffers that the host uses too."""
        whole = [state for name, state in self._named_states.items() if name in on_host]
        self._caches.shrink([delegate.graph for delegate in self.delegates], whole)

    def _states(self) -> set[State]:
        return {state for item in self.delegates for state in item.graph.states.values()}

    def reset(self) -> None:
        for state in self._states():
            state.fresh = True
        self._caches.reset()
        self.journal.clear()

    def read_state(self, name: str) -> np.ndarray | None:
        """A buffer's value in the device's type, or None if no delegate keeps it."""
        if (state := self._named_states.get(name)) is None:
            return None
        return state.read(self.device, self._resources.pool)

    def write_state(self, name: str, array: np.ndarray) -> None:
        state = self._named_states[name]
        try:
            values = narrowed(np.broadcast_to(array, state.tensor.shape), state.encoding.numpy)
        except (OverflowError, ValueError) as error:
            raise InputError(f"the buffer {name!r}: {error}") from None
        device, pool = self.device, self._resources.pool
        self.journal.add(partial(state.write, device, pool, state.read(device, pool)))
        state.write(device, pool, values)

    def stats(self) -> EngineStats:
        resources, device = self._resources, self.device
        with device.exclusive():
            return EngineStats(
                weight_bytes=resources.weights.resident_bytes,
                weight_bytes_read=sum(blob.bytes_read for blob in self._blobs.values()),
                activation_bytes=resources.arena.nbytes,
                state_bytes=sum(state.resident_bytes for state in self._states()),
                recordings=resources.recordings,
                submits=resources.submits,
                device_bytes=device.memory.used_bytes,
                peak_device_bytes=device.memory.peak_bytes,
                allocations=device.memory.allocations,
                pipelines=len(device.pipelines),
            )

    def close(self) -> None:
        # A device that is closed, or belongs to the parent of a fork, has nothing left to free.
        with contextlib.suppress(DeviceError), self.device.exclusive():
            if self._dropped.detach():
                _release(self._resources, self.delegates)


def _release(resources: Resources, delegates: list[Delegate]) -> None:
    for delegate in delegates:
        delegate.close()
    resources.close()
