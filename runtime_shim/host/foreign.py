"""Delegates of other backends, such as XNNPACK, which the runtime in ExecuTorch's wheel runs.

That runtime takes only whole programs. So on first use, each call of such a delegate is written as
a method of its own, into a temporary file that also gets the named data which they may read.
"""

import importlib.util
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from runtime_shim.host.cpu_values import Frame, FrameLayout
from serialization import FormatError, InputError, UnsupportedError, pte
from serialization.errors import first_line
from serialization.io.atomic import write_errors
from serialization.model import Model
from serialization.pte.single_calls import SingleCall, write_single_calls
from serialization.segments import Entry

REMEDY = "pip install executorch"
_MOST_GROWTH = 4


def has_executorch() -> bool:
    return importlib.util.find_spec("executorch") is not None


def executorch_backends() -> list[str]:
    """The backends that the installed ExecuTorch was built with, if there is one."""
    return list(_registry().registered_backend_names) if has_executorch() else []


def executorch_runs(backend: str) -> bool:
    """Some backends also need a library of their vendor's."""
    return backend in executorch_backends() and bool(_registry().is_available(backend))


def _registry() -> Any:
    try:
        from executorch.runtime import Runtime
    except (ImportError, OSError) as error:
        raise UnsupportedError(
            f"ExecuTorch's runtime cannot be imported: {first_line(error)}"
        ) from None
    return Runtime.get().backend_registry


class ForeignDelegates:
    """All those of one program. Making this imports ExecuTorch and torch."""

    def __init__(self, model: Model, verify: bool) -> None:
        self._model, self._verify = model, verify
        self._calls: dict[str, SingleCall] = {}
        self._methods: dict[str, Any] = {}
        self._program: Any = None
        self._folder: tempfile.TemporaryDirectory[str] | None = None
        _require_backends(model.foreign_backends(), model.origin)

    def calls_of(self, method: pte.PteMethod) -> dict[int, "ForeignCall"]:
        """The method's calls of other backends, by the position of each instruction."""
        found: dict[int, ForeignCall] = {}
        layout, given = FrameLayout(method), set(method.inputs)
        for position, step in enumerate(method.instructions):
            if isinstance(step, pte.DelegateCall):
                delegate = method.delegates[step.delegate]
                if delegate.blob not in self._model.graphs:
                    name = f"call_{len(self._calls)}"
                    label = f"{self._model.origin}: method {method.name!r}, {delegate.backend}"
                    call = ForeignCall(partial(self._method, name, label), label, layout)
                    self._calls[name] = call.connect(delegate, step.args, given)
                    found[position] = call
            given.update(_named_by(step, method))
        return found

    def reset(self) -> None:
        """Whatever state a delegate has starts anew when its method is next loaded."""
        self._methods.clear()
        self._program = None

    def close(self) -> None:
        self.reset()
        if self._folder:
            self._folder.cleanup()

    def _method(self, name: str, label: str) -> Any:
        if name not in self._methods:
            from executorch.runtime import Runtime

            path = self._path()
            try:
                self._program = self._program or Runtime.get().load_program(path)
                self._methods[name] = self._program.load_method(name)
            except RuntimeError as error:
                raise FormatError(
                    f"{label}: ExecuTorch cannot load the delegate: {first_line(error)}"
                ) from None
        return self._methods[name]

    def _path(self) -> Path:
        folder = self._folder
        folder = folder or tempfile.TemporaryDirectory(prefix="vkpte-", ignore_cleanup_errors=True)
        path = Path(folder.name, "delegates.pte")
        if not self._folder:
            with write_errors(path), open(path, "wb") as file:
                write_single_calls(file, self._calls, self._named_data())
            self._folder = folder
        return path

    def _named_data(self) -> list[Entry]:
        model = self._model
        known = {key for keys in model.foreign_keys.values() for key in keys or ()}
        blobs = {key: model.data[key] for key in (model.data if model.has_unknown_needs else known)}
        # Some keys may well share a blob, but a small file must not fill the disk.
        most = _MOST_GROWTH * (model.program.file.size + sum(f.file.size for f in model.data_files))
        if sum(blob.size for blob in blobs.values()) > most:
            raise FormatError(f"{model.origin}: damaged .pte: its named data overlaps")
        return [Entry(key, blobs[key].size, partial(self._copy, key)) for key in sorted(blobs)]

    def _copy(self, key: str, file: BinaryIO) -> None:
        blob = self._model.data[key]
        content = blob.read()
        self._model.check_unchanged(blob)
        if self._verify:
            self._model.check(key, content)
        file.write(content)


class ForeignCall:
    """One instruction. `load` gives the method of ExecuTorch's that stands for it."""

    def __init__(self, load: Callable[[], Any], label: str, layout: FrameLayout) -> None:
        self.load, self._label, self._layout = load, label, layout
        self._inputs: dict[int, pte.PteTensor] = {}
        self.outputs: list[int] = []

    def connect(
        self, delegate: pte.PteDelegate, args: tuple[int, ...], given: set[int]
    ) -> SingleCall:
        """Tell inputs from outputs, which the file does not. `given` has the values set so far.

        A new tensor at an earlier one's address is either a view of it or a result that reuses its
        memory. It is passed in and read back, which is right for both.
        """
        tensors = {}
        for index in args:
            value = self._layout.values[index]
            if not isinstance(value, pte.PteTensor) or not value.bounded:
                raise UnsupportedError(
                    f"{self._label}: only tensors of bounded size can be handed to ExecuTorch"
                )
            tensors[index], slot = value, self._layout.slots[index]
            is_stored = value.external or value.data or slot in self._layout.state
            is_output = not (index in given or is_stored)
            if not is_output or (slot != index and not value.dynamic):
                self._inputs[index] = value
            if is_output and index not in self.outputs:
                self.outputs.append(index)
        place = {index: at for at, index in enumerate(tensors)}
        lists = ([place[index] for index in each] for each in (args, self._inputs, self.outputs))
        return SingleCall(delegate, list(tensors.values()), *lists)

    def run(self, frame: Frame) -> None:
        from runtime_shim.host.cpu_torch import in_dim_order, to_numpy

        method = self.load()
        try:
            inputs = [
                in_dim_order(self._read(frame, index), tensor.layout.dim_order)
                for index, tensor in self._inputs.items()
            ]
            for index, result in zip(self.outputs, method.execute(inputs), strict=True):
                frame.write(index, to_numpy(result))
        except (RuntimeError, ValueError) as error:
            raise InputError(f"{self._label} failed: {first_line(error)}") from None

    def _read(self, frame: Frame, index: int) -> np.ndarray:
        if index in self.outputs:
            layout, dtype = self._inputs[index].layout, self._layout.dtypes[index]
            held = frame.written.get(self._layout.slots[index])
            if held is None or (held.nbytes, held.dtype) != (layout.nbytes, dtype):
                return np.zeros(layout.sizes, dtype)
        return np.asarray(frame.read(index))


def _named_by(step: pte.Instruction, method: pte.PteMethod) -> Iterator[int]:
    if isinstance(step, pte.Move):
        yield step.target
    for index in getattr(step, "args", ()):
        value = method.values[index]
        yield from value.items if isinstance(value, pte.References) else (index,)


def _require_backends(backends: list[str], origin: str) -> None:
    if not has_executorch():
        raise UnsupportedError(
            f"{origin} has delegates for {', '.join(map(repr, backends))}, which only ExecuTorch's "
            f"own runtime can run; `{REMEDY}`, or export with the Vulkan partitioner alone"
        )
    if absent := [backend for backend in backends if not executorch_runs(backend)]:
        raise UnsupportedError(
            f"{origin} has a delegate for the backend {absent[0]!r}, which neither vkpte nor the "
            "installed ExecuTorch has"
        )
