"""Predicts a method's device memory by planning it, with no device and no weight."""

import contextlib
import itertools
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from runtime_shim.compiler.compilation import Given, Trace, trace
from runtime_shim.compiler.graph import Graph
from runtime_shim.compiler.planner import Planner, Worklist
from runtime_shim.compiler.tensor import Scratch
from runtime_shim.debugging.calls import delegate_graphs
from runtime_shim.player.blob import Blob
from runtime_shim.player.device.limits import Limits
from runtime_shim.player.layout import lay_out
from runtime_shim.player.segment import piece_of
from runtime_shim.player.state import State
from runtime_shim.player.weight import Weight
from serialization import VkpteError, pte
from serialization.model import Model, find_method
from serialization.rounding import round_up
from serialization.vk.graph import VkBytes, VkGraph, VkTensor

TYPICAL = Limits(
    max_binding_bytes=1 << 30,
    max_allocation_bytes=1 << 32,
    max_groups=65535,
    alignment=64,
    features=frozenset(),
    subgroup_size=32,
    matrix_side=0,
    gpu=True,
    max_loop=1 << 24,
)
"""A desktop GPU whose memory the host can map."""

_MAX_GUESSES = 32
_MAX_SIZES = 1 << 20


@dataclass(frozen=True)
class Moment:
    """The bytes in use while one call runs, during a first run."""

    delegate: int
    call: int
    weights: int
    """The weights that have been loaded so far, which stay resident."""
    activations: int
    """The activations that are live. The arena that holds them keeps its largest size."""
    state: int


@dataclass
class Footprint:
    """A method's device memory in bytes, for its largest inputs."""

    weights: int = 0
    activations: int = 0
    state: int = 0
    parameters: int = 0
    """The kernels' arguments."""
    timeline: list[Moment] = field(default_factory=list)
    unplanned: list[str] = field(default_factory=list)
    """Why a delegate could not be planned. Only its constants are counted."""

    @property
    def peak(self) -> int:
        return self.weights + self.activations + self.state + self.parameters


def predict_memory(model: Model, method: str = "forward", limits: Limits = TYPICAL) -> Footprint:
    """What `program.stats.peak_device_bytes` will be after a run on the largest inputs."""
    found = find_method(model, method)
    counter, graph_of = _Counter(limits), graph_maker(model)
    sizes = _size_guesses(found)
    for position, source in delegate_graphs(model, found).items():
        try:
            graph = graph_of(source, position)
            counter.add(position, _largest(graph, sizes, limits), id(source))
        except VkpteError as error:
            counter.total.unplanned.append(str(error))
            counter.total.weights += sum(constant.length for constant in source.constants)
    return counter.total


def graph_maker(model: Model) -> Callable[[VkGraph, int], Graph]:
    """Makes a method's delegates, by position, into graphs that can be planned with no device."""
    states, blobs = dict[str, State](), dict[Hashable, Blob]()

    def graph_of(source: VkGraph, position: int) -> Graph:
        def blob_of(constant: VkBytes) -> Blob:
            key = constant.named_key or f"{position}:{constant.offset}"
            return blobs.setdefault(key, Blob(_unread(constant, model), key, (), False))

        return Graph(source, f"{model.origin}: delegate at {position}", blob_of, states)

    return graph_of


@dataclass
class _Unread:
    """Stands for a constant's bytes, which planning never reads and which may be absent."""

    size: int

    def stamp(self) -> None:
        return None


def _unread(constant: VkBytes, model: Model) -> Any:
    present = model.data.get(constant.named_key)
    return _Unread(present.size if present else constant.length or 1 << 62)


def _size_guesses(method: pte.PteMethod) -> list[int]:
    """The file gives no bound for a size that the host computes; it is usually some axis's."""
    dynamic = (v for v in method.values if isinstance(v, pte.PteTensor) and v.dynamic)
    return sorted({0, 1, *(size for v in dynamic for size in v.layout.sizes)}, reverse=True)


def _largest(graph: Graph, sizes: Sequence[int], limits: Limits) -> Trace:
    def planner() -> Planner:
        return Planner(limits, limits.max_allocation_bytes, {}, Worklist())

    first, *others = itertools.islice(_inputs(graph, sizes), _MAX_GUESSES)
    try:
        return trace(graph, first, planner())
    except VkpteError:
        for inputs in others:
            with contextlib.suppress(VkpteError):
                return trace(graph, inputs, planner())
        raise


def _inputs(graph: Graph, sizes: Sequence[int]) -> Iterator[Sequence[Given | int]]:
    source, read = graph.source, graph.inputs_used_as_sizes()
    choices: list[Sequence[Given | int]] = []
    for at, value in enumerate(source.values[index] for index in source.input_ids):
        if isinstance(value, VkTensor):
            count = min(math.prod(value.dims), _MAX_SIZES)
            elements = (0,) * count if at in read else None
            choices.append([Given(value.dims, elements)])
        else:
            choices.append(sizes)
    return itertools.product(*choices)


class _Counter:
    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._seen: set[Hashable] = set()
        self._chunks: dict[int, int] = {}
        self.total = Footprint(parameters=limits.alignment)  # The status word.

    def _rounded(self, size: int) -> int:
        return round_up(max(size, 1), self._limits.alignment)

    def _is_new(self, key: Hashable) -> bool:
        known = key in self._seen
        self._seen.add(key)
        return not known

    def add(self, position: int, planned: Trace, delegate: Hashable) -> None:
        total, dispatches = self.total, planned.dispatches
        inputs, outputs = planned.storages
        layout = lay_out(dispatches, inputs, outputs, self._limits)
        for index, size in enumerate(layout.chunk_bytes):
            self._chunks[index] = max(size, self._chunks.get(index, 0))
        total.activations = sum(self._chunks.values())
        if self._is_new(delegate):
            total.parameters += sum(self._rounded(len(item.parameters)) for item in dispatches)

        uses = [[window.storage for window in filter(None, d.windows)] for d in dispatches]
        last_use = {s: at for at, used in enumerate([*uses, outputs]) for s in used}
        live = {storage for storage in inputs if storage in last_use}
        moments: dict[int, Moment] = {}
        for at, dispatch in enumerate(dispatches):
            for window in filter(None, dispatch.windows):
                if isinstance(window.storage, Weight):
                    piece = piece_of(window, self._limits.max_allocation_bytes)
                    total.weights += self._rounded(piece.size) * self._is_new(piece)
                elif isinstance(window.storage, State):
                    size = self._rounded(window.storage.nbytes)
                    total.state += size * self._is_new(window.storage)
                elif isinstance(window.storage, Scratch):
                    live.add(window.storage)
            held = sum(self._rounded(storage.nbytes) for storage in live)
            if before := moments.get(dispatch.calls[0]):
                held = max(held, before.activations)
            moments[dispatch.calls[0]] = Moment(
                position, dispatch.calls[0], total.weights, held, total.state
            )
            live.difference_update(storage for storage in uses[at] if last_use[storage] == at)
        total.timeline += moments.values()
