"""The device side of one loaded program: its delegates, weights and mutable buffers."""

import contextlib
import os
import weakref
from collections import Counter
from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from runtime_shim.compiler.graph import Graph, own_caches
from runtime_shim.compiler.planner import DeviceProfile
from runtime_shim.compiler.tensor import BlobInfo, State
from runtime_shim.delegate import Caches, Delegate, LayerOf, device_state
from runtime_shim.player.blob import Blob
from runtime_shim.player.device.saved_choices import read_choices
from runtime_shim.player.memory_limit import MemoryLimit
from runtime_shim.player.player import Player
from runtime_shim.state_sets import StateSets
from runtime_shim.subgroup_trial import open_trusted_device
from serialization.errors import DeviceError, FormatError, InputError
from serialization.io.byte_range import ByteRange
from serialization.named_data import NamedDataMap
from serialization.plan.packing import narrowed
from serialization.vk.graph import VkBytes, VkGraph
from serialization.vk.operator_names import RANDOM_STATE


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
        int8_activations: bool = False,
        seed: int | None = None,
    ) -> None:
        self._seed = seed
        self._data = data
        self._data_bytes = sum(blob.size for blob in data.values())
        self._verify = verify
        self._weight_names = weight_names
        self.max_submit_ms = max_submit_ms
        self.device = open_trusted_device(device)
        self.device_info = self.device.info
        self._blobs: dict[str, Blob] = {}
        self._named_states: dict[str, State] = {}
        self.delegates: list[Delegate] = []
        with self.device.exclusive():
            self.player = Player(
                self.device, self._blobs, memory_budget, max_submit_ms, memory_limit
            )
        tuned = read_choices(self.device.physical)
        self._profile = DeviceProfile(self.player.limits, tuned, None, int8_activations)
        self.state_sets = StateSets(self.player, self.delegates)
        self.replacements, self.journal = self.player.replacements, self.player.journal
        # The garbage collector may run in the middle of other device work, so the finalizer only
        # asks the device to release the memory later.
        self._dropped = weakref.finalize(self, self.device.later, self.player.close)

    def delegate(
        self, graph: VkGraph, inline: ByteRange, label: str, layer_of: LayerOf | None = None
    ) -> Delegate:
        """Check a graph's operators and constants. No weight is read."""

        def blob_of(constant: VkBytes) -> BlobInfo:
            if key := constant.named_key:
                data = self._data[key]
            else:
                data = inline.slice(constant.offset, constant.length, "an inline constant")
                key = f"of {data.size} bytes at byte {data.offset}"
            if key not in self._blobs:
                names = self._weight_names.get(key, ())
                self._blobs[key] = Blob(data, key, names, self._verify, self._data_bytes)
            return BlobInfo((key,), self._blobs[key].size, self._blobs[key].label)

        ready = Graph(graph, label, blob_of, self._named_states, len(self.delegates))
        for names, weight in ready.replaceable:
            self.replacements.declare(names, weight, self.player.blob(weight.keys))
        self.delegates.append(Delegate(ready, self.player, self._profile, self.delegates, layer_of))
        return self.delegates[-1]

    def shrink_caches(self, on_host: Collection[Hashable]) -> None:
        """Call this once all delegates are known, with the buffers that the host uses too.

        A cache is held in part only if it has no second user.
        """
        users = Counter(s for each in self.delegates for s in each.graph.states.values())
        users.update(state for name, state in self._named_states.items() if name in on_host)
        for delegate in self.delegates:
            graph = delegate.graph
            graph.caches, positions = own_caches(graph, users)
            if positions is not None:
                delegate.caches = Caches(self.player, graph.caches, positions)

    def reset(self) -> None:
        for state in self.player.states.on_device.values():
            state.fresh = True
        self.player.states.written.clear()
        self.journal.clear()
        self.seed_random_numbers()

    def seed_random_numbers(self) -> None:
        """Call this once all delegates are known. Without a seed, each call picks a new one."""
        if (state := self._named_states.get(RANDOM_STATE)) is None:
            return
        if state.whole_shape != (3,) or state.encoding.numpy != np.int32:
            raise FormatError(f"the buffer {RANDOM_STATE!r} cannot hold a seed; export it again")
        seed = int.from_bytes(os.urandom(8), "little") if self._seed is None else self._seed
        words = np.array([seed % 2**32, seed >> 32, 0], np.uint32)
        device_state(self.player, state).write(words.view(np.int32))

    def read_state(self, name: str) -> np.ndarray | None:
        """A buffer's value in the device's type, or None if no delegate keeps it."""
        state = self._named_states.get(name)
        return None if state is None else device_state(self.player, state).read()

    def write_state(self, name: str, array: np.ndarray) -> None:
        state = self._named_states[name]
        try:
            values = narrowed(np.broadcast_to(array, state.whole_shape), state.encoding.numpy)
        except (OverflowError, ValueError) as error:
            raise InputError(f"the buffer {name!r}: {error}") from None
        on_device = device_state(self.player, state)
        self.journal.add(partial(on_device.write, on_device.read()))
        on_device.write(values)

    def stats(self) -> EngineStats:
        player, device = self.player, self.device
        with device.exclusive():
            return EngineStats(
                weight_bytes=player.weights.resident_bytes,
                weight_bytes_read=sum(blob.bytes_read for blob in self._blobs.values()),
                activation_bytes=player.arena.nbytes,
                state_bytes=self.state_sets.resident_bytes,
                recordings=player.recordings,
                submits=player.submits,
                device_bytes=device.memory.used_bytes,
                peak_device_bytes=device.memory.peak_bytes,
                allocations=device.memory.allocations,
                pipelines=len(device.pipelines),
            )

    def close(self) -> None:
        # A device that is closed, or belongs to the parent of a fork, has nothing left to free.
        with contextlib.suppress(DeviceError), self.device.exclusive():
            if self._dropped.detach():
                self.player.close()
