"""Compiles a graph: its operators record launches, which are fused, split and encoded as a plan."""

import math
import struct
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

from runtime_shim.compiler.encoder import Encoder
from runtime_shim.compiler.fusion import LaunchList, fuse
from runtime_shim.compiler.fusion.launch_list import FusedCopy
from runtime_shim.compiler.graph import Graph, Sizes, Step, device_dtype, in_place_calls, too_large
from runtime_shim.compiler.kernels.elementwise import cast, copy_into, copy_of
from runtime_shim.compiler.kernels.gemm import Matmul, share_pipelines
from runtime_shim.compiler.kernels.sort import first_in_order
from runtime_shim.compiler.kernels.variants import Problem
from runtime_shim.compiler.launch import Launch, ShaderLaunch
from runtime_shim.compiler.operators import OPERATORS
from runtime_shim.compiler.planner import CallContext, DeviceProfile, Planner, Worklist
from runtime_shim.compiler.symbolic import Expr, Symbols, sym_min
from runtime_shim.compiler.tensor import I64, Scratch, Shape, State, Storage, Tensor
from serialization.errors import FormatError, InputError, VkpteError
from serialization.plan import Plan
from serialization.vk.graph import BoolList, DoubleList, IntList, SymInt, ValueList, VkTensor

# What an operator raises when a file hands it arguments of the wrong kind or number.
_MALFORMED = (TypeError, AttributeError, LookupError, ArithmeticError, AssertionError, struct.error)


@dataclass(frozen=True)
class Compilation:
    """A plan, with what the debuggers and the tuner need to know of its making."""

    plan: Plan
    launches: Sequence[ShaderLaunch]
    """One for each dispatch."""
    buffers: Mapping[Storage, int]
    inputs: Mapping[int, Tensor]
    results: Mapping[int, Mapping[int, Tensor]]
    """By call, its results by their index in the graph. Fusion may leave some of them unwritten."""
    fused_copies: Mapping[Storage, FusedCopy]
    matmuls: Sequence[tuple[Problem, Matmul]]


def compile_graph(
    graph: Graph,
    profile: DeviceProfile,
    sizes: Sizes,
    variables: Collection[int] = (),
    *,
    fused: bool = True,
) -> Compilation:
    """The plan serves `sizes`, and others that differ at the positions in `variables`."""
    symbols = Symbols(sizes, variables)
    return compile_symbolic(graph, profile, symbols, symbols.sizes, fused=fused)


def compile_symbolic(
    graph: Graph, profile: DeviceProfile, symbols: Symbols, sizes: Sequence[Any], fused: bool = True
) -> Compilation:
    """`sizes` are the graph's, made of `symbols`, whose own sizes become the plan's."""
    planner = Planner(profile, Worklist())
    walker, worklist = _Walker(graph, planner), planner.worklist
    where: int | str = graph.label

    def working_on(launch: Launch) -> None:
        nonlocal where
        where = symbols.call = launch.calls[0]

    try:
        inputs, results = walker.inputs(sizes), {}
        for step in graph.steps:
            where = symbols.call = step.call
            results[step.call] = walker.call(step)
        where = f"{graph.label}, outputs"
        outputs = [walker.output(index) for index in graph.source.output_ids]
        outputs += walker.best_of(outputs)
        walker.write_states()
        encoder = Encoder(planner, symbols, inputs, outputs)
        launches = LaunchList(planner, encoder.outliving)
        if fused and not planner.limits.unfused:
            fuse(launches)
        shader_launches = share_pipelines(split_all(planner, launches, working_on))
        for launch in shader_launches:
            working_on(launch)
            encoder.add(launch)
    except (VkpteError, ValueError, *_MALFORMED) as error:
        place = graph.describe(where) if isinstance(where, int) else where
        if isinstance(error, VkpteError):
            error.args = (f"{place}: {error}",)
            raise
        if isinstance(error, ValueError):
            raise InputError(f"{place}: {error}") from None
        raise FormatError(f"{place} has arguments that do not suit it: {error!r}") from error
    tensors = {i: t for i, t in zip(graph.source.input_ids, inputs, strict=True) if t}
    details = encoder.buffers, tensors, results, launches.fused_copies, worklist.matmuls
    return Compilation(encoder.plan(graph.call_name), shader_launches, *details)


def compile_launches(planner: Planner, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> Plan:
    """The plan for what was recorded outside any graph, with nothing fused."""
    encoder = Encoder(planner, Symbols(()), inputs, outputs)
    for launch in split_all(planner, planner.worklist.launches):
        encoder.add(launch)
    return encoder.plan("call {}".format)


def split_all(
    planner: Planner,
    launches: Iterable[Launch],
    working_on: Callable[[Launch], None] | None = None,
) -> list[ShaderLaunch]:
    """Cut the launches to the device's limits."""
    planner = Planner(planner.profile, Worklist())
    for launch in launches:
        if working_on:
            working_on(launch)
        context = CallContext(launch.calls, launch.checks_halves, loop=launch.loop)
        launch.split(planner.for_call(context))
    return [each for each in planner.worklist.launches if isinstance(each, ShaderLaunch)]


class _Walker:
    """Gives each of a graph's values its tensor or its number, call by call."""

    def __init__(self, graph: Graph, planner: Planner) -> None:
        self._graph = graph
        self._values = graph.source.values
        self._planner = planner
        self._in_place = in_place_calls(graph) if graph.states else set()
        self._states, self._best = dict(graph.states), 0
        self.results: dict[int, Any] = dict(graph.known)
        self._updates: dict[State, tuple[Planner, Tensor]] = {}

    def inputs(self, sizes: Sequence[Any]) -> list[Tensor | None]:
        """Takes apart what `Graph.sizes_of` gave. An input that is a number has None."""
        graph, worklist, left = self._graph, self._planner.worklist, iter(sizes)
        slots, appends, self._best = islice(left, 3)
        caches = {s: s.first_slots(sym_min(slots, s.whole_shape[-2])) for s in graph.caches}
        worklist.appended = list(caches.values()) if appends else ()
        for index, state in graph.states.items():
            self._states[index] = caches.get(state, state)
            self.results[index] = self._states[index].tensor
        inputs: list[Any] = []
        for index, value in zip(graph.source.input_ids, graph.inputs, strict=True):
            if isinstance(value, VkTensor):
                shape = tuple(islice(left, len(value.dims)))
                _check_bounds(value, shape, "an input")
                inputs.append(self._planner.empty(shape, device_dtype(value)))
                self.results[index] = inputs[-1]
            else:
                inputs.append(None)
                self.results[index] = next(left)
        for tensor in (inputs[position] for position in graph.size_inputs):
            worklist.host_values[tensor.storage] = list(islice(left, tensor.count))
        return inputs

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
                    _check_bounds(value, result.shape, "its result")
                    result = cast(planner, result, device_dtype(value))
                    if index in graph.states:
                        self._updates[self._states[index]] = planner, result
                    if index not in graph.named_states:
                        self.results[index] = tensors[index] = result
            elif isinstance(result, int | float | Expr):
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

    def output(self, index: int) -> Tensor | int:
        result = self._read(index)
        if not isinstance(result, Tensor):
            if not isinstance(result, int | float | Expr):
                raise FormatError(f"value {index} is neither a tensor nor a number")
            return result  # type: ignore[return-value]
        storage = result.storage
        direct = isinstance(storage, Scratch) and storage.encoding == result.dtype
        if not (direct and result.is_contiguous and result.span()[1] <= storage.size):
            result = self.results[index] = copy_of(self._planner, result)
        return result

    def best_of(self, outputs: Sequence[Any]) -> list[Tensor]:
        if not self._best:
            return []
        found = first_in_order(self._planner, outputs[0], int(self._best), descending=True)
        return [
            each if isinstance(each.storage, Scratch) else copy_of(self._planner, each)
            for each in found
        ]

    def write_states(self) -> None:
        """All write-backs act at once, so a new value that views a buffer is copied out first."""
        changed = {state: pair for state, pair in self._updates.items() if pair[1] != state.tensor}
        safe = [
            (planner, state, copy_of(planner, new) if new.storage in changed else new)
            for state, (planner, new) in changed.items()
        ]
        for planner, state, new in safe:
            copy_into(planner, state.tensor, new)


def _check_bounds(value: VkTensor, shape: Shape, what: str) -> None:
    if len(shape) != len(value.dims) or math.prod(shape) > math.prod(value.dims):
        raise InputError(f"{what} {too_large(value, shape)}")
