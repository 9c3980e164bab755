"""Walks a graph with real input shapes, lets its operators record launches, and lowers those."""

import math
import struct
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from runtime_shim.compiler.encoder import Dispatch, encode
from runtime_shim.compiler.fusion import LaunchList, fuse
from runtime_shim.compiler.fusion.launch_list import FusedCopy
from runtime_shim.compiler.graph import Graph, Step, device_dtype, in_place_calls
from runtime_shim.compiler.kernels.elementwise import cast, copy_into, copy_of
from runtime_shim.compiler.kernels.gemm import Matmul, share_pipelines
from runtime_shim.compiler.kernels.variants import Problem
from runtime_shim.compiler.launch import Launch, ShaderLaunch
from runtime_shim.compiler.operators import OPERATORS
from runtime_shim.compiler.planner import CallContext, Planner, Worklist
from runtime_shim.compiler.tensor import I64, Scratch, Shape, Storage, Tensor
from runtime_shim.player.state import Backup, State
from serialization.errors import FormatError, InputError, VkpteError
from serialization.vk.graph import BoolList, DoubleList, IntList, SymInt, ValueList, VkTensor

# What an operator raises when a file hands it arguments of the wrong kind or number.
_MALFORMED = (TypeError, AttributeError, LookupError, ArithmeticError, AssertionError, struct.error)


class Given(NamedTuple):
    """What a plan knows of an input tensor."""

    shape: Shape
    elements: tuple[int, ...] | None = None


Shapes = tuple[Given | int, ...]
"""All that a plan depends on: each input tensor's shape, and each size."""


@dataclass(frozen=True)
class Details:
    """What the debuggers need to know of a trace."""

    launches: Sequence[ShaderLaunch]
    """One for each dispatch."""
    results: Mapping[int, Mapping[int, Tensor]]
    """By call, its results by their index in the graph. Fusion may leave some of them unwritten."""
    fused_copies: Mapping[Storage, FusedCopy]


@dataclass(frozen=True)
class Trace:
    inputs: list[Tensor | int]
    outputs: list[Tensor | int]
    """Tensors among them are contiguous activations."""
    dispatches: list[Dispatch]
    products: Mapping[Problem, Matmul]
    backups: Sequence[Backup] = ()
    details: Details | None = None

    @property
    def storages(self) -> tuple[list[Storage], list[Storage]]:
        """Of the inputs that are tensors, and of the tensors that outlive the dispatches."""
        return _storages(self.inputs), _outliving(self.outputs, self.backups)


def _storages(values: Sequence[Tensor | int]) -> list[Storage]:
    return [value.storage for value in values if isinstance(value, Tensor)]


def _outliving(outputs: Sequence[Tensor | int], backups: Sequence[Backup]) -> list[Storage]:
    return _storages(
        [*outputs, *(t for backup in backups for t in (backup.offsets, backup.values))]
    )


def trace(
    graph: Graph,
    inputs: Sequence[Given | int],
    planner: Planner,
    *,
    fused: bool = True,
    detailed: bool = False,
) -> Trace:
    tracer, worklist = _Tracer(graph, planner), planner.worklist
    where: int | str = graph.label

    def note(launch: Launch) -> None:
        nonlocal where
        where = launch.calls[0]

    try:
        given = [tracer.input(i, v) for i, v in zip(graph.source.input_ids, inputs, strict=True)]
        results = {}
        for step in graph.steps:
            where = step.call
            results[step.call] = tracer.call(step)
        where = f"{graph.label}, outputs"
        outputs = [tracer.output(index) for index in graph.source.output_ids]
        tracer.write_states()
        launches = LaunchList(planner, _outliving(outputs, worklist.backups))
        if fused and not planner.limits.unfused:
            fuse(launches)
        shader_launches = split_all(planner, launches, note)
        dispatches = encode_all(planner, shader_launches, note)
    except (VkpteError, ValueError, *_MALFORMED) as error:
        place = graph.describe(where) if isinstance(where, int) else where
        if isinstance(error, VkpteError):
            error.args = (f"{place}: {error}",)
            raise
        if isinstance(error, ValueError):
            raise InputError(f"{place}: {error}") from None
        raise FormatError(f"{place} has arguments that do not suit it: {error!r}") from error
    details = Details(shader_launches, results, launches.fused_copies) if detailed else None
    backups = _with_ready(worklist.backups, dispatches)
    return Trace(given, outputs, dispatches, worklist.products, backups, details)


def _with_ready(backups: Sequence[Backup], dispatches: Sequence[Dispatch]) -> list[Backup]:
    ends = {
        window.storage: end
        for end, dispatch in enumerate(dispatches if backups else (), 1)
        for window in dispatch.windows
        if window and window.written
    }
    return [replace(backup, ready=ends[backup.values.storage]) for backup in backups]


class _Tracer:
    def __init__(self, graph: Graph, planner: Planner) -> None:
        self._graph = graph
        self._values = graph.source.values
        self._planner = planner
        self._in_place = in_place_calls(graph) if graph.states else set()
        self.results: dict[int, Any] = dict(graph.known)
        self.results |= {index: state.tensor for index, state in graph.states.items()}
        self._updates: dict[State, tuple[Planner, Tensor]] = {}

    def input(self, index: int, given: Given | int) -> Tensor | int:
        value = self._values[index]
        if isinstance(value, VkTensor) and isinstance(given, Given):
            self._check_bounds(value, given.shape, "an input")
            tensor = self.results[index] = self._planner.empty(given.shape, device_dtype(value))
            if given.elements is not None:
                self._planner.worklist.host_values[tensor.storage] = given.elements
        else:
            self.results[index] = given
        result: Tensor | int = self.results[index]
        return result

    def call(self, step: Step) -> dict[int, Tensor]:
        """Returns the results that are tensors, but for a named buffer's new value."""
        graph = self._graph
        outputs = list(graph.leaves([step.output]))
        declared = [self._values[index] for index in outputs]
        tensors_declared = [value for value in declared if isinstance(value, VkTensor)]
        planner = self._planner = self._planner.for_call(
            CallContext(
                calls=(step.call,),
                checks_halves=not graph.checked_halves.isdisjoint(outputs),
                dtypes=[device_dtype(v) if isinstance(v, VkTensor) else I64 for v in declared],
                bounds=tensors_declared[0].dims if tensors_declared else (),
                wanted=[graph.readers[index] > 0 for index in outputs],
                in_place=step.call in self._in_place,
            )
        )
        results = OPERATORS[step.name].function(planner, *map(self._read, step.args))
        results = results if isinstance(results, (list, tuple)) else [results]
        if len(results) != len(outputs):
            raise FormatError(f"it gives {len(results)} results, not {len(outputs)}")
        tensors = {}
        for index, value, result in zip(outputs, declared, results, strict=True):
            if isinstance(result, Tensor) and isinstance(value, VkTensor):
                if graph.readers[index] or index in graph.states:
                    self._check_bounds(value, result.shape, "its result")
                    result = cast(planner, result, device_dtype(value))
                    if index in graph.states:
                        self._updates[graph.states[index]] = planner, result
                    if index not in graph.named_states:
                        self.results[index] = tensors[index] = result
            elif isinstance(result, int | float):
                self.results[index] = result
        return tensors

    def _read(self, index: int, nested: bool = False) -> Any:
        if index in self.results:
            return self.results[index]
        value = self._values[index]
        if isinstance(value, VkTensor) or (nested and isinstance(value, ValueList)):
            raise FormatError(f"it reads value {index}, which nothing has set")
        if isinstance(value, ValueList):
            return [self._read(item, nested=True) for item in value.items]
        if isinstance(value, IntList | DoubleList | BoolList):
            return list(value.items)
        return value.value if isinstance(value, SymInt) else value

    @staticmethod
    def _check_bounds(value: VkTensor, shape: Shape, what: str) -> None:
        bounds = value.dims
        if len(shape) != len(bounds) or math.prod(shape) > math.prod(bounds):
            raise InputError(
                f"{what} has shape {list(shape)}, but the file allows at most {list(bounds)}"
            )

    def output(self, index: int) -> Tensor | int:
        result = self._read(index)
        if not isinstance(result, Tensor):
            if not isinstance(result, int | float):
                raise FormatError(f"value {index} is neither a tensor nor a number")
            return result  # type: ignore[return-value]
        storage = result.storage
        direct = isinstance(storage, Scratch) and storage.encoding == result.dtype
        if not (direct and result.is_contiguous and result.span()[1] <= storage.size):
            result = self.results[index] = copy_of(self._planner, result)
        return result

    def write_states(self) -> None:
        """All write-backs act at once, so a new value that views a buffer is copied out first."""
        changed = {state: pair for state, pair in self._updates.items() if pair[1] != state.tensor}
        safe = [
            (planner, state, copy_of(planner, new) if new.storage in changed else new)
            for state, (planner, new) in changed.items()
        ]
        for planner, state, new in safe:
            copy_into(planner, state.tensor, new)


Note = Callable[[Launch], object]
"""Is told which launch is being worked on, so that an error can name its call."""


def split_all(planner: Planner, launches: Iterable[Launch], note: Note = id) -> list[ShaderLaunch]:
    planner = planner._replace(worklist=Worklist())
    for launch in launches:
        note(launch)
        launch.split(planner.for_call(CallContext(launch.calls, launch.checks_halves)))
    return [each for each in planner.worklist.launches if isinstance(each, ShaderLaunch)]


def encode_all(
    planner: Planner, launches: Sequence[ShaderLaunch], note: Note = id
) -> list[Dispatch]:
    dispatches = []
    for launch in share_pipelines(launches):
        note(launch)
        dispatches.append(encode(launch, planner))
    return dispatches


def dispatches_of(planner: Planner) -> list[Dispatch]:
    """Of what was recorded outside any graph, with nothing fused."""
    return encode_all(planner, split_all(planner, planner.worklist.launches))
