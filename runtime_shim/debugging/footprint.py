"""Predicts a method's device memory from its plans, with no device and no weight."""

import itertools
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

from runtime_shim.compiler.compilation import Compilation, compile_graph
from runtime_shim.compiler.graph import Graph
from runtime_shim.compiler.planner import DeviceProfile
from runtime_shim.compiler.tensor import BlobInfo, State
from runtime_shim.debugging.calls import delegate_graphs
from runtime_shim.limits import Limits
from runtime_shim.player.arena import lay_out
from runtime_shim.profiles import DESKTOP
from serialization import VkpteError, pte
from serialization.model import Model, find_method
from serialization.plan import Activation, StateBuffer
from serialization.rounding import round_up
from serialization.vk.graph import VkBytes, VkGraph

TYPICAL = Limits(
    max_binding_bytes=1 << 30,
    max_allocation_bytes=1 << 32,
    max_groups=65535,
    alignment=64,
    features=frozenset(),
    subgroup_size=32,
    matrix_side=0,
    profile=DESKTOP,
    max_loop=1 << 24,
)
"""A desktop GPU whose memory the host can map."""

_MAX_GUESSES = 32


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
    """Why a delegate could not be compiled. Only its constants are counted."""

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
    """Makes a method's delegates, by position, into graphs that can be compiled with no device."""
    states: dict[str, State] = {}

    def graph_of(source: VkGraph, position: int) -> Graph:
        def blob_of(constant: VkBytes) -> BlobInfo:
            key = constant.named_key or f"{position}:{constant.offset}"
            present = model.data.get(constant.named_key)  # Its .ptd may be missing.
            size = present.size if present else constant.length or 1 << 62
            return BlobInfo((key,), size, f"constant {key!r}")

        return Graph(source, f"{model.origin}: delegate at {position}", blob_of, states, position)

    return graph_of


def _size_guesses(method: pte.PteMethod) -> list[int]:
    """The file gives no bound for a size that the host computes; it is usually some axis's."""
    dynamic = (v for v in method.values if isinstance(v, pte.PteTensor) and v.dynamic)
    return sorted({0, 1, *(size for v in dynamic for size in v.layout.sizes)}, reverse=True)


def _largest(graph: Graph, guesses: Sequence[int], limits: Limits) -> Compilation:
    choices: list[Any] = [guesses if each is None else [each] for each in graph.largest_inputs()]
    errors = []
    for inputs in itertools.islice(itertools.product(*choices), _MAX_GUESSES):
        try:
            return compile_graph(graph, DeviceProfile(limits), graph.sizes_of(inputs))
        except VkpteError as error:
            errors.append(error)
    raise errors[0]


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

    def add(self, position: int, compilation: Compilation, delegate: Hashable) -> None:
        total, plan = self.total, compilation.plan
        for index, size in enumerate(lay_out(plan, self._limits).chunk_bytes):
            self._chunks[index] = max(size, self._chunks.get(index, 0))
        total.activations = sum(self._chunks.values())
        if self._is_new(delegate):
            total.parameters += sum(self._rounded(len(d.parameters)) for d in plan.dispatches)

        changes: Counter[int] = Counter()  # Of the live bytes, by dispatch.
        for buffer in plan.buffers:
            if isinstance(buffer, Activation):
                changes[max(buffer.first, 0)] += self._rounded(buffer.nbytes)
                changes[buffer.last + 1] -= self._rounded(buffer.nbytes)
        live, moments = 0, dict[int, Moment]()
        for at, dispatch in enumerate(plan.dispatches):
            for operand in filter(None, dispatch.operands):
                buffer = plan.buffers[operand.buffer]
                if isinstance(buffer, StateBuffer):
                    if self._is_new(buffer.name):
                        total.state += self._rounded(buffer.nbytes)
                elif not isinstance(buffer, Activation):
                    is_whole = buffer.nbytes <= self._limits.max_allocation_bytes
                    start, size = (0, buffer.nbytes) if is_whole else (operand.start, operand.size)
                    if self._is_new((buffer, start, size)):
                        total.weights += self._rounded(size)
            live += changes[at]
            call = compilation.launches[at].calls[0]
            held = max(live, moments[call].activations) if call in moments else live
            moments[call] = Moment(position, call, total.weights, held, total.state)
        total.timeline += moments.values()
