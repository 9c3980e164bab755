"""A delegate's work for one set of input shapes: recorded once, then replayed."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate

import numpy as np
from numpy.lib.stride_tricks import as_strided

from runtime_shim.compiler.compilation import Trace
from runtime_shim.compiler.tensor import INT_MIN, SplatOrIota, Storage, Tensor
from runtime_shim.device_array import DeviceArray
from runtime_shim.player.demands import Demands
from runtime_shim.player.device.memory import Allocation
from runtime_shim.player.journal import Undo
from runtime_shim.player.layout import lay_out
from runtime_shim.player.resources import Resources
from runtime_shim.player.segment import cut, run_segments
from runtime_shim.player.state import Backup, State
from serialization.rounding import round_up

Value = np.ndarray | DeviceArray | int
Progress = Callable[[int, int], None]


class Plan:
    def __init__(self, trace: Trace, resources: Resources) -> None:
        self.trace = trace
        self._resources = resources
        dispatches = trace.dispatches
        self._layout = lay_out(dispatches, *trace.storages, resources.device.limits)
        self._segments = cut(dispatches, resources)
        storages = (w.storage for dispatch in dispatches for w in dispatch.windows if w)
        self._states = list(dict.fromkeys(s for s in storages if isinstance(s, State)))
        self._can_fail = any(dispatch.can_fail for dispatch in dispatches)
        if trace.backups:
            ends = accumulate(len(segment.dispatches) for segment in self._segments)
            for segment, end in zip(self._segments, ends, strict=True):
                segment.stamp = end

    def admit(self) -> None:
        """Make room for it within the memory limit. That may outdate every plan, and this too."""
        resources = self._resources
        alignment = resources.limits.alignment
        more = resources.arena.growth(self._layout)
        more += sum(round_up(s.nbytes, alignment) for s in self._states if not s.resident_bytes)
        more += sum(round_up(len(d.parameters), alignment) for d in self.trace.dispatches)
        resources.admit(more, [piece for segment in self._segments for piece in segment.pieces])

    def compile(self) -> None:
        for dispatch in self.trace.dispatches:
            self._resources.device.pipelines.get(dispatch.kernel)

    def prepack(self, progress: Progress | None) -> None:
        """Load the weights. Under a memory budget, only those that fit and are always used."""
        resources = self._resources
        self._reserve()
        segments = [segment for segment in self._segments if not segment.demand]
        total = sum(piece.size for piece in {p for s in segments for p in s.pieces})
        seen, done = set(), 0
        for segment in segments:
            new = [piece for piece in segment.pieces if piece not in seen]
            done += sum(piece.size for piece in set(new))
            seen.update(new)
            if done > resources.weights.capacity:
                break
            segment.bind(self._find)
            if progress:
                progress(done, min(total, resources.weights.capacity))

    def run(
        self,
        inputs: Sequence[Value],
        describe_call: Callable[[int], str],
        keep_as: Sequence[np.dtype] | None = None,
    ) -> list[Value]:
        """Write the inputs, run the dispatches and return the outputs, all in the device's own
        dtypes.

        With `keep_as`, the outputs stay on the device, and get those dtypes when they are read.
        """
        resources = self._resources
        transfer = resources.device.transfer
        self._reserve()
        for value, given in zip(self.trace.inputs, inputs, strict=True):
            if isinstance(value, Tensor) and isinstance(given, np.ndarray):
                transfer.write(self._find(value.storage), 0, given)
            elif isinstance(value, Tensor) and isinstance(given, DeviceArray):
                transfer.copy(given._memory, self._find(value.storage))
        if self._can_fail or self.trace.backups:
            resources.status.clear()
        if self.trace.backups:
            resources.journal.add_from_arena(self._undos)
        self.replay()
        if self._can_fail:
            resources.status.check(describe_call)
        outputs = enumerate(self.trace.outputs)
        if keep_as is not None:
            return [self._keep(v, keep_as[i]) if isinstance(v, Tensor) else v for i, v in outputs]
        return [self._read(v) if isinstance(v, Tensor) else v for _, v in outputs]

    def replay(self) -> None:
        """Run the dispatches on whatever the arena holds, and wait for them."""
        run_segments(self._segments, self._find, self._resources, self._demands())

    def _demands(self) -> Demands:
        return Demands(lambda indices: self._span(indices)[1])

    def _undos(self) -> list[Undo]:
        """The undos for the writes to buffers that the last run made before it stopped."""
        with self._resources.device.exclusive():
            self._resources.device.queue.wait()
            done = self._resources.status.dispatches_done()
            return [self._undo(backup) for backup in self.trace.backups if backup.ready <= done]

    def _undo(self, backup: Backup) -> Undo:
        places, offsets = backup.places, backup.offsets
        jumps = np.int32(0) if isinstance(offsets.storage, SplatOrIota) else self._span(offsets)[1]
        steps = zip(np.indices(places.shape, sparse=True), places.strides, strict=True)
        addresses = np.asarray(places.offset + sum(at * stride for at, stride in steps) + jumps)
        real = np.broadcast_to(jumps != INT_MIN, places.shape)
        old = addresses[real], self._read(backup.values)[real]
        return partial(backup.state.restore, self._resources.device, self._resources.pool, *old)

    def _reserve(self) -> None:
        self._resources.journal.collect()
        self._resources.refresh_weights()
        self._resources.arena.reserve(self._layout)
        for state in self._states:
            self._find(state)

    def _find(self, storage: Storage) -> Allocation:
        if isinstance(storage, State):
            return storage.acquire(self._resources.device, self._resources.pool)
        return self._resources.arena.find(self._layout, storage)

    def _read(self, tensor: Tensor) -> np.ndarray:
        array = np.empty(tensor.shape, tensor.dtype.numpy)
        source = self._find(tensor.storage)
        self._resources.device.transfer.read(source, tensor.offset * array.itemsize, array)
        return array

    def _span(self, tensor: Tensor) -> tuple[np.ndarray, np.ndarray]:
        """A host copy of the memory that the tensor spans, and the tensor as a view of it."""
        low, high = tensor.span()
        span = np.empty(high - low, tensor.storage.encoding.numpy)
        self._resources.device.transfer.read(self._find(tensor.storage), low * span.itemsize, span)
        strides = [stride * span.itemsize for stride in tensor.strides]
        return span, as_strided(span[tensor.offset - low :], tensor.shape, strides)

    def _keep(self, tensor: Tensor, dtype: np.dtype) -> DeviceArray:
        device, held_as = self._resources.device, tensor.dtype.numpy
        array = DeviceArray(device, tensor.shape, dtype, held_as)
        source = self._find(tensor.storage).part(
            tensor.offset * held_as.itemsize, array._memory.size
        )
        device.transfer.copy(source, array._memory)
        return array

    def close(self) -> None:
        for segment in self._segments:
            segment.close()
