"""`load()` and the program that it returns."""

import contextlib
import os
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from pathlib import Path
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

import numpy as np

from runtime_shim.host.cpu_values import HostData
from runtime_shim.host.foreign import ForeignDelegates
from runtime_shim.host.interpreter import Interpreter, check_operators
from runtime_shim.host.named_tensors import read_named_tensors
from runtime_shim.inputs import (
    UNREADABLE,
    Binder,
    Signature,
    ValueSpec,
    as_array,
    joint_signature,
    signature_of,
)
from runtime_shim.internals import Internals
from runtime_shim.player.device_array import DeviceArray
from runtime_shim.player.memory_limit import MemoryLimit
from runtime_shim.player.watchdog import submit_bound_ms
from serialization import FormatError, InputError, pte
from serialization.debug_info import layer_of
from serialization.errors import first_line
from serialization.model import Model, Source, find_method
from serialization.vk.graph import VkGraph, VkTensor

if TYPE_CHECKING:
    from runtime_shim.delegate import Delegate
    from runtime_shim.engine import Engine, EngineStats
    from runtime_shim.player.device import DeviceInfo
    from runtime_shim.player.state import StateSet

Progress = Callable[[int, int], None]
_SOURCE_TYPES = (str, os.PathLike, bytes, bytearray, memoryview)


def load(
    source: Source,
    *,
    data: Source | Iterable[Source] = (),
    device: int | str | None = None,
    verify: bool = True,
    memory_budget: int | None = None,
    max_submit_ms: int | None = None,
    memory_limit: MemoryLimit = "auto",
    exact: bool = False,
    seed: int | None = None,
) -> "Program":
    """Open a .pte, from a path or from bytes. No weight is read until an operator needs it.

    Args:
        data: .ptd files. Those beside the .pte are found without being named.
        device: an index or part of a name, as `vkpte devices` lists them. Default: the best.
        verify: check the file against its digest, and each weight against its key as it is read.
        memory_budget: the most bytes of weights that may be resident; the rest are streamed.
        max_submit_ms: the longest estimated time of one submit to the device. Lower it if the
            driver resets the device. Default: `VKPTE_MAX_SUBMIT_MS`, or else 400.
        memory_limit: the most bytes of weights, state and activations together. "auto" follows
            the device's free memory, and None is no limit. Weights that do not fit are streamed,
            with a `StreamingNote`.
        exact: never round a quantised layer's input to int8, even if the file allows it.
        seed: for the random numbers that the model draws on the GPU. Default: a new one each time.
    """
    is_many = isinstance(data, Iterable) and not isinstance(data, _SOURCE_TYPES)
    files: list[Any] = list(data) if is_many else [data]  # type: ignore[arg-type]
    for item in (source, *files):
        if not isinstance(item, _SOURCE_TYPES):
            raise InputError(f"load() takes paths or bytes, not {type(item).__name__}")
    if memory_budget is not None:
        memory_budget = _size("memory_budget", memory_budget)
    if memory_limit is not None and not (isinstance(memory_limit, str) and memory_limit == "auto"):
        memory_limit = _size("memory_limit", memory_limit, " or 'auto'")
    if seed is not None and not (isinstance(seed, int | np.integer) and 0 <= seed < 2**64):
        raise InputError(f"seed must be an integer from 0 to 2**64 - 1, not {seed!r}")
    limits = memory_budget, submit_bound_ms(max_submit_ms), memory_limit
    return Program(Model(source, files, verify), device, verify, *limits, exact, seed)


def _size(name: str, given: Any, others: str = "") -> int:
    if not isinstance(given, int | np.integer) or given <= 0:
        raise InputError(f"{name} must be a positive integer{others}, not {given!r}")
    return int(given)


class Program:
    """A loaded .pte; get one from `load()`. Threads may share it, and their calls take turns."""

    def __init__(
        self,
        model: Model,
        device: int | str | None,
        verify: bool,
        memory_budget: int | None,
        max_submit_ms: int | None = None,
        memory_limit: MemoryLimit = "auto",
        exact: bool = False,
        seed: int | None = None,
    ) -> None:
        self._model = model
        self._lock = threading.RLock()
        self._closed = False
        self._states: StateSet | None = None
        self.binds = 0
        """Grows with each `bind`, so that a caller can tell when its kept results are stale."""
        self.changes = 0
        """Grows with each call that may change state or weights, such as `run` and `reset`."""
        self._host = HostData(model, verify)
        self._internals = Internals(model, self._host)
        self._methods: dict[str, Signature] = {}
        self._signatures: dict[str, Signature] = {}
        """Those of the methods, and of their variants too."""
        self._objects = _Objects(model, verify)
        self._foreign: ForeignDelegates | None = None
        try:
            model.require_data()
            if model.foreign_backends():
                self._foreign = ForeignDelegates(model, verify)
            check_operators(list(model.program.methods.values()), model.origin)
            if model.graphs:
                # Imported here so that a program without delegates needs no Vulkan loader.
                from runtime_shim import engine

                self._internals.engine = engine.Engine(
                    model.data,
                    device=device,
                    verify=verify,
                    memory_budget=memory_budget,
                    weight_names=model.metadata.weights,
                    max_submit_ms=max_submit_ms,
                    memory_limit=memory_limit,
                    int8_activations=model.metadata.int8_activations and not exact,
                    seed=None if seed is None else int(seed),
                )
            for method in model.program.methods.values():
                self._add_method(method)
            for name in model.method_names():
                graphs = [self._signatures[each.name] for each in model.graphs_of(name)]
                self._methods[name] = self._signatures[name] = joint_signature(graphs)
            if self._engine:
                layouts = (interpreter.layout for interpreter in self._select(None))
                self._engine.shrink_caches({key for x in layouts for key, _ in x.state.values()})
                self._engine.seed_random_numbers()
        except BaseException:
            self.close()
            raise

    @property
    def methods(self) -> Mapping[str, Signature]:
        """Each method's inputs and outputs, by its name."""
        return MappingProxyType(self._methods)

    @property
    def objects(self) -> Mapping[str, bytes]:
        """The objects stored at export. Each is read when asked for, and never unpickled."""
        return self._objects

    @property
    def replaceable(self) -> Mapping[str, ValueSpec]:
        """The weights that `bind` can replace, by name."""
        layouts = self._engine.replacements.layouts() if self._engine else {}
        return {n: ValueSpec(n, dtype.name, shape, shape) for n, (dtype, shape) in layouts.items()}

    @property
    def device(self) -> "DeviceInfo | None":
        """The device in use, or None if the program has no Vulkan delegate."""
        return self._engine.device_info if self._engine else None

    @property
    def stats(self) -> "EngineStats":
        """A snapshot of memory use and of the work done so far."""
        from runtime_shim.engine import EngineStats

        with self.internals(keeps_state=True):
            return self._engine.stats() if self._engine else EngineStats()

    def signature(self, method: str = "forward") -> Signature:
        """One method's signature. A wrong name is an error that lists the right ones."""
        return self._signatures[find_method(self._model, method).name]

    def run(self, /, *inputs: Any, method: str = "forward", **named: Any) -> list[np.ndarray]:
        """Run a method on flat inputs, by position or by name. No later run changes the outputs."""
        with self.internals() as internals:
            return internals.run(method, inputs, named)

    def run_on_device(
        self, /, *inputs: Any, method: str = "forward", **named: Any
    ) -> list[DeviceArray | np.ndarray]:
        """Like `run`, but the outputs stay on the device, for a later call or another program.

        A method with work on the CPU has its outputs there, and returns them as numpy arrays.
        """
        with self.internals() as internals:
            return internals.run(method, inputs, named, on_device=True)

    def prepare(self, method: str | None = None) -> None:
        """Plan and compile one method, or all, for the largest shapes. No weight is read."""
        with self.internals(keeps_state=True):
            for interpreter in self._select(method):
                interpreter.prepare()
                for delegate in interpreter.delegates:
                    delegate.prepare()

    def prepack(self, method: str | None = None, *, progress: Progress | None = None) -> None:
        """Prepare, and load the weights now instead of during the first run.

        `progress(done_bytes, total_bytes)` is called as each delegate's weights arrive.
        """
        with self.internals(keeps_state=True):
            for interpreter in self._select(method):
                interpreter.prepare()
                interpreter.load_foreign()
                for delegate in interpreter.delegates:
                    delegate.prepack(progress)

    def bind(self, weights: Mapping[str, Any] | str | os.PathLike[str]) -> None:
        """Replace weights that were exported as `replaceable`. If it fails, nothing has changed.

        `weights` is a dict of arrays by name, or the path of a .safetensors or .ptd file. None in
        place of an array restores the exported values. The values are copied.
        """
        if isinstance(weights, str | os.PathLike):
            weights = read_named_tensors(Path(weights))
        if not isinstance(weights, Mapping):
            raise InputError(f"bind() takes a dict or a path, not a {type(weights).__name__}")
        arrays = {n: None if v is None else _weight_array(n, v) for n, v in weights.items()}
        with self.internals():
            if arrays and not self.replaceable:
                raise InputError(
                    f"{self._model.origin} has no replaceable weight; export it with replaceable="
                )
            self.binds += 1
            try:
                if self._engine:
                    self._engine.replacements.bind(arrays)
            except InputError as error:
                self.binds -= 1
                raise InputError(f"{self._model.origin}: {error}") from None

    def reset(self) -> None:
        """Restore every mutable buffer to its initial value, and start from the seed again."""
        with self.internals():
            if self._engine:
                self._engine.reset()
            if self._foreign:
                self._foreign.reset()
            self._host.state.clear()

    @contextlib.contextmanager
    def internals(
        self, *, keeps_state: bool = False, states: "StateSet | None" = None
    ) -> Iterator[Internals]:
        """The hook for debuggers and other tools. Other threads wait until the block ends.

        What it gives is not a stable interface, and may change between releases.
        Unless the block `keeps_state`, it counts among the program's `changes`. With `states`, it
        works on that set of mutable buffers, and leaves the program's own as they are.
        """
        with self._lock:
            if self._closed:
                raise InputError(f"{self._model.origin}: the program is closed; load it again")
            states = states or self._states
            if not (keeps_state or states):
                self.changes += 1
            self._internals.select(states)
            yield self._internals

    @contextlib.contextmanager
    def using(self, states: "StateSet | None") -> Iterator[None]:
        """Inside, `run` works on this set of mutable buffers. Other threads wait until the end."""
        with self._lock:
            before, self._states = self._states, states
            try:
                yield
            finally:
                self._states = before

    def close(self) -> None:
        """Release the device memory and the files. Closing twice is harmless."""
        with self._lock:
            if self._closed:
                return
            self._closed = True
            self._internals.methods.clear()
            self._host.release()
            if self._foreign:
                self._foreign.close()
            with self._model:
                if self._engine:
                    self._engine.close()

    def __enter__(self) -> "Program":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Program {self._model.origin!r} with methods {list(self._methods)}>"

    @property
    def _engine(self) -> "Engine | None":
        return self._internals.engine

    def _select(self, method: str | None) -> list[Interpreter]:
        names = self._methods if method is None else [method]
        graphs = (each for name in names for each in self._model.graphs_of(name))
        return [self._internals.interpreter(each.name) for each in graphs]

    def _add_method(self, method: pte.PteMethod) -> None:
        label = f"{self._model.origin}: method {method.name!r}"
        foreign = self._foreign.calls_of(method) if self._foreign else {}
        delegates = {
            index: self._delegate(
                item, f"{label}, delegate {index}", partial(layer_of, self._model, method, index)
            )
            for index, item in enumerate(method.delegates)
            if item.blob in self._model.graphs
        }
        for step in method.instructions:
            if isinstance(step, pte.DelegateCall) and step.delegate in delegates:
                _check_call(method, step, delegates[step.delegate].graph.source, label)
        signature = signature_of(method, self._model.metadata.methods.get(method.name))
        self._signatures[method.name] = signature
        self._internals.methods[method.name] = (
            Binder(method, signature, label, self._model.conditions(method)),
            Interpreter(method, delegates, foreign, self._engine, self._host, label),
        )

    def _delegate(
        self, item: pte.PteDelegate, label: str, layers: Callable[[int], str]
    ) -> "Delegate":
        source = self._model.graphs[item.blob]
        assert self._engine is not None
        return self._engine.delegate(source.graph, source.inline, label, layers)


def _check_call(method: pte.PteMethod, call: pte.DelegateCall, graph: VkGraph, label: str) -> None:
    """Callers trust a result to have the method's declared rank. A scalar may have one axis."""
    if len(call.args) != (count := len(graph.input_ids) + len(graph.output_ids)):
        raise FormatError(
            f"{label} passes {len(call.args)} values to a delegate that has {count}; "
            "export it again"
        )
    for index, output in zip(call.args[len(graph.input_ids) :], graph.output_ids, strict=True):
        declared, made = method.values[index], graph.values[output]
        if not isinstance(declared, pte.PteTensor):
            continue
        wanted = len(declared.layout.sizes)
        rank = len(made.dims) if isinstance(made, VkTensor) else 0
        if max(rank, 1) != max(wanted, 1):
            raise FormatError(
                f"{label} expects a result of rank {wanted} from a delegate, which gives one of "
                f"rank {rank}; export it again"
            )


def _weight_array(name: str, given: Any) -> np.ndarray:
    try:
        return as_array(given)
    except UNREADABLE as error:
        raise InputError(f"the weight {name!r} is not an array: {first_line(error)}") from None


class _Objects(Mapping[str, bytes]):
    def __init__(self, model: Model, verify: bool) -> None:
        self._model = model
        self._verify = verify

    def __getitem__(self, name: str) -> bytes:
        key = self._model.metadata.objects[name].key
        blob = self._model.data[key]
        content = blob.read()
        self._model.check_unchanged(blob)
        if self._verify:
            self._model.check(key, content)
        return content

    def __contains__(self, name: object) -> bool:
        return name in self._model.metadata.objects

    def __iter__(self) -> Iterator[str]:
        return iter(self._model.metadata.objects)

    def __len__(self) -> int:
        return len(self._model.metadata.objects)
