"""Walks a graph with real input shapes, and collects the dispatches that its operators plan."""

import math
import struct
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from runtime_shim.kernels.elementwise import cast, copy_into, copy_of
from runtime_shim.kernels.epilogue import Epilogue
from runtime_shim.kernels.gemm import Product
from runtime_shim.kernels.sharing import share_pipelines
from runtime_shim.kernels.variants import Problem
from runtime_shim.lowering.fusion import Fused
from runtime_shim.lowering.graph import Graph, device_dtype
from runtime_shim.operators import OPERATORS
from runtime_shim.planning.planner import Dispatch, Planner
from runtime_shim.tensor import I64, Scratch, Shape, Storage, Tensor
from runtime_shim.weights.state import Backup, State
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
class Trace:
    inputs: list[Tensor | int]
    outputs: list[Tensor | int]
    """Tensors among them are contiguous activations."""
    dispatches: list[Dispatch]
    products: Mapping[Problem, Product]
    backups: Sequence[Backup] = ()

    @property
    def storages(self) -> tuple[list[Storage], list[Storage]]:
        """Of the inputs that are tensors, and of the tensors that outlive the dispatches."""
        saved = [tensor for backup in self.backups for tensor in (backup.offsets, backup.values)]
        return _storages(self.inputs), _storages([*self.outputs, *saved])


def _storages(values: Sequence[Tensor | int]) -> list[Storage]:
    return [value.storage for value in values if isinstance(value, Tensor)]


def trace(
    graph: Graph,
    schedule: Sequence[Fused],
    inputs: Sequence[Given | int],
    planner: Planner,
    after_call: Callable[[Fused, Mapping[int, Any]], None] | None = None,
) -> Trace:
    """`after_call` is given each call once it is planned, and every value so far by its index."""
    tracer = _Tracer(graph, planner)
    where = graph.label
    try:
        given = [tracer.input(i, v) for i, v in zip(graph.source.input_ids, inputs, strict=True)]
        for fused in schedule:
            where = graph.describe(fused.step.call)
            tracer.call(fused)
            if after_call:
                after_call(fused, tracer.results)
        where = f"{graph.label}, outputs"
        outputs = [tracer.output(index) for index in graph.source.output_ids]
        tracer.write_states()
    except VkpteError as error:
        error.args = (f"{where}: {error}",)
        raise
    except ValueError as error:
        raise InputError(f"{where}: {error}") from None
    except _MALFORMED as error:
        raise FormatError(f"{where} has arguments that do not suit it: {error!r}") from error
    dispatches = share_pipelines(planner.dispatches)
    return Trace(given, outputs, dispatches, planner.products, planner.backups)


class _Tracer:
    def __init__(self, graph: Graph, planner: Planner) -> None:
        self._graph = graph
        self._values = graph.source.values
        self._planner = planner
        self.results: dict[int, Any] = dict(graph.known)
        self._updates: dict[State, Tensor] = {}

    def input(self, index: int, given: Given | int) -> Tensor | int:
        value = self._values[index]
        if isinstance(value, VkTensor) and isinstance(given, Given):
            self._check_bounds(value, given.shape, "an input")
            tensor = self.results[index] = self._planner.empty(given.shape, device_dtype(value))
            if given.elements is not None:
                self._planner.host_values[tensor.storage] = given.elements
        else:
            self.results[index] = given
        result: Tensor | int = self.results[index]
        return result

    def call(self, fused: Fused) -> None:
        planner, operator = self._planner, OPERATORS[fused.step.name]
        outputs = list(self._graph.leaves([fused.last.output]))
        declared = [self._values[index] for index in outputs]
        planner.call, planner.in_place = fused.step.call, fused.in_place
        planner.dtypes = [device_dtype(v) if isinstance(v, VkTensor) else I64 for v in declared]
        planner.bounds = next((v.dims for v in declared if isinstance(v, VkTensor)), ())
        planner.wanted = [self._graph.readers[index] > 0 for index in outputs]
        planner.checks_halves = not self._graph.checked_halves.isdisjoint(outputs)
        extra = {}
        if fused.absorbed:
            residual = None if fused.residual is None else self._read(fused.residual)
            extra["epilogue"] = Epilogue(residual, fused.activation)
        results = operator.function(planner, *map(self._read, fused.step.args), **extra)
        results = results if isinstance(results, list | tuple) else [results]
        if len(results) != len(outputs):
            raise FormatError(f"it gives {len(results)} results, not {len(outputs)}")
        for index, value, result in zip(outputs, declared, results, strict=True):
            if isinstance(result, Tensor) and isinstance(value, VkTensor):
                if self._graph.readers[index] or index in self._graph.states:
                    self._check_bounds(value, result.shape, "its result")
                    self._assign(index, cast(planner, result, device_dtype(value)))
            elif isinstance(result, int | float):
                self.results[index] = result

    def _assign(self, index: int, tensor: Tensor) -> None:
        if index in self._graph.states:
            self._updates[self._graph.states[index]] = tensor
        if index not in self._graph.named_states:
            self.results[index] = tensor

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
        planner = self._planner
        planner.checks_halves = False  # Each new value already has its buffer's dtype.
        changed = {state: new for state, new in self._updates.items() if new != state.tensor}
        safe = {s: copy_of(planner, t) if t.storage in changed else t for s, t in changed.items()}
        for state, new in safe.items():
            copy_into(planner, state.tensor, new)
