"""Runs one method of a .pte: its delegates on the device, and whatever else on the CPU."""

import importlib.util
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cache, partial
from typing import TYPE_CHECKING, Any

import numpy as np

from runtime_shim.host import cpu_numpy
from runtime_shim.host.cpu_float64 import float64_kernel
from runtime_shim.host.cpu_numpy import integer_kernel
from runtime_shim.host.cpu_values import Frame, FrameLayout, HostData
from runtime_shim.host.foreign import ForeignCall
from runtime_shim.host.functions import check_result, function_for, read_only
from runtime_shim.player.device_array import DeviceArray
from runtime_shim.player.journal import Journal
from serialization import FormatError, InputError, UnsupportedError, VkpteError, pte
from serialization.errors import first_line
from serialization.limits import MAX_INSTRUCTIONS_PER_RUN
from serialization.pte.host_operators import LOOP_END, LOOP_START, TORCH_NAMESPACES

if TYPE_CHECKING:
    from runtime_shim.compiler.graph import Graph
    from runtime_shim.delegate import Delegate, Shortlist, Tool
    from runtime_shim.engine import Engine

_INTERPRETED = cpu_numpy.APPEND_ROW, LOOP_START, LOOP_END

Watcher = Callable[[int, Frame], AbstractContextManager[object]]
"""Takes an instruction's position and the run's values, and returns a context to run it in."""


def torch_operators(method: pte.PteMethod) -> list[str]:
    """The method's CPU operators that need torch."""
    calls = (step for step in method.instructions if isinstance(step, pte.KernelCall))
    names = (method.operators[call.operator] for call in calls if not _numpy_kernel(method, call))
    return [n for n in dict.fromkeys(names) if n not in _INTERPRETED and not function_for(n)]


def _numpy_kernel(method: pte.PteMethod, call: pte.KernelCall) -> tuple[int, Any] | None:
    found = cpu_numpy.KERNELS.get(method.operators[call.operator])
    return found or integer_kernel(method, call) or float64_kernel(method, call)


def check_operators(methods: Sequence[pte.PteMethod], origin: str) -> None:
    """Refuse, without importing torch, a program whose CPU operators cannot run here."""
    names = sorted({name for method in methods for name in torch_operators(method)})
    if foreign := [name for name in names if name.partition("::")[0] not in TORCH_NAMESPACES]:
        raise UnsupportedError(
            f"{origin}: it calls {', '.join(map(repr, foreign))} on the CPU, which is not one of "
            "PyTorch's own; give runtime_shim.register_function a numpy function for it"
        )
    if names and importlib.util.find_spec("torch") is None:
        raise UnsupportedError(
            f"{origin}: it runs {', '.join(map(repr, names))} on the CPU, which needs torch; "
            "install torch, or export without these operators"
        )


@cache
def _torch_kernel(name: str) -> Callable[..., None]:
    from runtime_shim.host.cpu_torch import TorchKernel

    return TorchKernel(name)


class Interpreter:
    """Runs one method. It is not thread-safe: the program holds a lock around every call."""

    def __init__(
        self,
        method: pte.PteMethod,
        delegates: "Mapping[int, Delegate]",
        foreign: Mapping[int, ForeignCall],
        engine: "Engine | None",
        host: HostData,
        label: str,
        watch: Watcher | None = None,
    ) -> None:
        """`delegates` go by their index in the method, and `foreign` by their instruction's."""
        self._delegates, self._foreign = delegates, foreign
        self.delegates = list(delegates.values())
        self.layout = FrameLayout(method)
        self.method = method
        self._engine = engine
        self._host = host
        self._journal = engine.journal if engine else Journal()
        self._label = label
        self._handed_over = self._fresh_outputs()
        self._watch: Watcher = watch or (lambda *_: nullcontext())
        self._direct = None if watch or foreign else self._direct_call()

    def instrumented(self, tool: "Tool", watch: Watcher) -> "Interpreter":
        """A copy for a tool, which shares the program's state. The tool closes its delegates."""
        delegates = {at: delegate.instrumented(tool) for at, delegate in self._delegates.items()}
        shared = self._foreign, self._engine, self._host, self._label
        return Interpreter(self.method, delegates, *shared, watch)

    def with_graph(self, change: "Callable[[Graph], Graph | None]") -> "Interpreter | None":
        """A copy that runs what `change` makes of the method's graph, on the same state.

        None if that gives None, or if the method is more than one call of a delegate.
        """
        if not (self._direct and self._engine and (graph := change(self._direct[0].graph))):
            return None
        self._engine.delegates.append(delegate := self._direct[0].with_graph(graph))
        shared = self._foreign, self._engine, self._host, self._label
        return Interpreter(self.method, dict.fromkeys(self._delegates, delegate), *shared)

    def prepare(self) -> None:
        for name in torch_operators(self.method):
            _torch_kernel(name)

    def load_foreign(self) -> None:
        """Load the delegates of other backends, with their weights."""
        for call in self._foreign.values():
            call.load()

    def results_of(self, position: int, frame: Frame) -> list[Any]:
        """What the call at this position has just written."""
        step = self.method.instructions[position]
        assert isinstance(step, pte.KernelCall | pte.DelegateCall)
        indices: Sequence[int] = step.args[-1:]
        if position in self._foreign:
            indices = self._foreign[position].outputs
        elif isinstance(step, pte.DelegateCall):
            indices = step.args[self._delegates[step.delegate].input_count :]
        elif self.method.operators[step.operator] == cpu_numpy.APPEND_ROW:
            return []
        found = [frame.read(index) for index in indices]
        return [item for value in found for item in (value if isinstance(value, list) else [value])]

    def run(
        self, inputs: Sequence[Any], keep: bool = False, shortlist: "Shortlist | None" = None
    ) -> tuple[list[Any], list[np.ndarray]]:
        """The outputs, and the new values of the inputs that the method changes.

        `keep` and `shortlist` act on a method that is one delegate call. With `keep`, its outputs
        stay on the device. A run that raises leaves the buffers as they were.
        """
        self._journal.roll_back()
        results: tuple[list[Any], list[np.ndarray]]
        if self._direct:
            delegate, sources, dtypes = self._direct
            found = delegate.run(
                [inputs[at] for at in sources], dtypes if keep else None, shortlist
            )
            pairs = zip(found, dtypes, strict=True)
            results = (
                [r if isinstance(r, DeviceArray | tuple) else np.asarray(r, t) for r, t in pairs],
                [],
            )
        else:
            results = self._run(inputs)
        self._journal.clear()
        return results

    def _run(self, inputs: Sequence[Any]) -> tuple[list[Any], list[np.ndarray]]:
        method = self.method
        frame = Frame(self.layout, self._host)
        on_device = self._fetch_state()
        for index, value in zip(method.inputs, inputs, strict=True):
            frame.write(index, value)
        self._execute(frame)
        try:
            outputs = [
                np.array(frame.read(index), copy=None if fresh else True, order="C")
                for index, fresh in zip(method.outputs, self._handed_over, strict=True)
            ]
            changed = [np.array(frame.read(method.inputs[at])) for at in self.layout.changed_inputs]
        except (ValueError, MemoryError, FormatError) as error:
            raise FormatError(f"{self._label}: cannot read its outputs: {error}") from None
        self._commit_state(frame, on_device)
        return outputs, changed

    def _execute(self, frame: Frame) -> None:
        position = 0
        for _ in range(MAX_INSTRUCTIONS_PER_RUN):
            if position == len(self.method.instructions):
                return
            with self._watch(position, frame):
                position = self._step(position, frame)
        raise UnsupportedError(
            f"{self._label}: stopped at the limit of {MAX_INSTRUCTIONS_PER_RUN} instructions"
        )

    def _step(self, position: int, frame: Frame) -> int:
        """Run one instruction, and return the position of the next."""
        step = self.method.instructions[position]
        if position in self._foreign:
            self._foreign[position].run(frame)
            return position + 1
        if isinstance(step, pte.DelegateCall):
            self._call_delegate(step, frame)
            return position + 1
        try:
            match step:
                case pte.KernelCall() if self.method.operators[step.operator] == LOOP_END:
                    return self._end_loop(position, step.args, frame)
                case pte.KernelCall():
                    self._call_kernel(step, frame)
                case pte.Move():
                    frame.write(step.target, frame.read(step.source))
                case pte.JumpFalse() if not np.all(frame.read(step.condition)):
                    return step.destination
                case pte.Free():
                    frame.written.pop(self.layout.slots[step.value], None)
        except VkpteError as error:
            raise type(error)(f"{self._label}: {error}") from None
        except Exception as error:
            # Kernels reject bad data, such as an index out of range, with errors of any type.
            raise self._failure(step, error) from error
        return position + 1

    def _end_loop(self, position: int, args: tuple[int, ...], frame: Frame) -> int:
        """Export's loops.py has the form of a loop. Returns the next instruction's position."""
        new, state, _, results = args[:4]
        if not np.all(frame.read(state)[0]):
            frame.write(results, frame.read(new))
            return position + 1
        frame.write(state, frame.read(new))
        values = self.method.values
        return 1 + next(
            at
            for at in reversed(range(position))
            if isinstance(step := self.method.instructions[at], pte.KernelCall)
            and self.method.operators[step.operator] == LOOP_START
            and values[step.args[2]] == values[state]
        )

    def _call_delegate(self, step: pte.DelegateCall, frame: Frame) -> None:
        delegate = self._delegates[step.delegate]
        try:
            inputs = [frame.read(index) for index in step.args[: delegate.input_count]]
        except (ValueError, MemoryError, FormatError) as error:
            raise FormatError(f"{self._label}: cannot read a delegate's input: {error}") from None
        results = delegate.run(inputs)
        try:
            for index, result in zip(step.args[delegate.input_count :], results, strict=True):
                frame.write(index, result)
        except (ValueError, TypeError) as error:
            raise FormatError(f"{self._label}: cannot store a delegate's output: {error}") from None

    def _call_kernel(self, call: pte.KernelCall, frame: Frame) -> None:
        name, args = self.method.operators[call.operator], call.args
        if found := _numpy_kernel(self.method, call):
            count, kernel = found
            with np.errstate(all="ignore"):
                result = kernel(*map(frame.read, args[:count]))
                if name == "aten::copy_.default":
                    frame.write(args[0], result)
                frame.write(args[-1], result)
        elif name == cpu_numpy.APPEND_ROW:
            target, row, index = args
            stack = self.method.values[target]
            if not isinstance(stack, pte.PteTensor):
                raise FormatError("a loop's result is not a tensor; the file is damaged")
            so_far = frame.written.get(self.layout.slots[target])
            rows = stack.layout.sizes[0]
            frame.write(
                target, cpu_numpy.append_row(so_far, frame.read(row), frame.read(index), rows)
            )
        elif name == LOOP_START:
            frame.write(args[2], frame.read(args[0]))
        elif function := function_for(name):
            self._call_function(function, args, frame)
        else:
            _torch_kernel(name)(args, frame.read, frame.empty, frame.write)

    def _call_function(
        self, function: Callable[..., Any], args: tuple[int, ...], frame: Frame
    ) -> None:
        """`args` are the operator's own, then its results one by one, and then those as one."""
        values = self.method.values
        count = len(last.items) if isinstance(last := values[args[-1]], pte.References) else 1
        own, outs = args[: -1 - count], args[-1 - count : -1]
        with np.errstate(all="ignore"):
            result = function(*read_only([frame.read(index) for index in own]))
        results = result if isinstance(result, tuple | list) else [result]
        if len(results) != count:
            raise ValueError(f"its function gave {len(results)} results, and not {count}")
        for index, array in zip(outs, results, strict=True):
            check_result(np.shape(array), values[index])
            frame.write(index, np.array(array))  # The function may use its array again.

    def _failure(self, step: pte.Instruction, error: Exception) -> VkpteError:
        reason = first_line(error)
        if isinstance(step, pte.KernelCall):
            name = self.method.operators[step.operator]
            return InputError(f"{self._label}: {name} failed on the CPU: {reason}")
        return FormatError(f"{self._label}: {step} failed: {reason}")

    def _fetch_state(self) -> set[str]:
        """Copy the buffers that delegates keep on the device to the host. Returns their names."""
        on_device = set()
        for key, tensor in self.layout.state.values():
            if self._engine is None or not isinstance(key, str):
                continue
            if (array := self._engine.read_state(key)) is not None:
                self._host.state[key] = array.astype(tensor.layout.scalar_type.numpy(), copy=False)
                on_device.add(key)
        return on_device

    def _commit_state(self, frame: Frame, on_device: set[str]) -> None:
        # Copied, because a new value may be a view of the caller's input or of another buffer.
        updates = {
            key: np.array(frame.written[slot], order="C")
            for slot, (key, _) in self.layout.state.items()
            if slot in frame.written
        }
        self._journal.add(partial(setattr, self._host, "state", self._host.state))
        self._host.state = self._host.state | updates
        for name in on_device & updates.keys():
            assert self._engine is not None and isinstance(name, str)
            self._engine.write_state(name, updates[name])

    def _direct_call(self) -> "tuple[Delegate, list[int], list[np.dtype]] | None":
        """The fast path for a method that is a single delegate call, or None for any other method.

        It gives the delegate, the positions of the inputs that it takes, and the outputs' dtypes.
        """
        method = self.method
        if len(method.instructions) != 1 or not isinstance(
            step := method.instructions[0], pte.DelegateCall
        ):
            return None
        delegate = self._delegates[step.delegate]
        sources, results = step.args[: delegate.input_count], step.args[delegate.input_count :]
        if results != method.outputs or not set(sources) <= set(method.inputs):
            return None
        if self.layout.state or not self.layout.dtypes.keys() >= set(results):
            return None
        dtypes = [self.layout.dtypes[index] for index in results]
        return delegate, [method.inputs.index(index) for index in sources], dtypes

    def _fresh_outputs(self) -> list[bool]:
        """For each output, whether it comes straight from a delegate and so needs no copy."""
        fresh: set[int] = set()
        for step in self.method.instructions:
            if self._foreign or not isinstance(step, pte.DelegateCall):
                return [False] * len(self.method.outputs)
            results = step.args[self._delegates[step.delegate].input_count :]
            fresh.update(self.layout.slots[index] for index in results)
        flags = []
        for index in self.method.outputs:
            flags.append(self.layout.slots[index] in fresh)
            fresh.discard(self.layout.slots[index])
        return flags
