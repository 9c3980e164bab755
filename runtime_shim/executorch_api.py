"""A look-alike of `executorch.runtime`, so that a script moves here by changing its imports."""

import enum
import functools
import math
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, BinaryIO

import numpy as np

from runtime_shim.host.foreign import executorch_backends, executorch_runs
from runtime_shim.inputs import Signature, ValueSpec
from runtime_shim.program import Program, load
from serialization import InputError
from serialization.dtypes import ScalarType
from serialization.io.byte_range import StrPath
from serialization.model import Source
from serialization.vk.delegate_blob import BACKEND_ID, BACKEND_IDS

if TYPE_CHECKING:
    from runtime_shim.debugging import ETDumpRecorder


class Verification(enum.Enum):
    """Accepted for compatibility. A file's structure is always checked in full."""

    Minimal = 0
    InternalConsistency = 1


@dataclass(frozen=True)
class TensorInfo:
    _spec: ValueSpec

    def sizes(self) -> tuple[int, ...]:
        return self._spec.shape or ()

    def dtype(self) -> int:
        """The number of ExecuTorch's ScalarType."""
        return int(ScalarType[self._spec.dtype])

    def nbytes(self) -> int:
        return math.prod(self.sizes()) * ScalarType[self._spec.dtype].numpy().itemsize

    def is_memory_planned(self) -> bool:
        """Always true, since the runtime holds its own copy of every input and output."""
        return True


@dataclass(frozen=True)
class MethodMeta:
    _name: str
    _signature: Signature

    def name(self) -> str:
        return self._name

    def num_inputs(self) -> int:
        return len(self._signature.inputs)

    def num_outputs(self) -> int:
        return len(self._signature.outputs)

    def input_tensor_meta(self, index: int) -> TensorInfo:
        return self._tensor(self._signature.inputs, index, "input")

    def output_tensor_meta(self, index: int) -> TensorInfo:
        return self._tensor(self._signature.outputs, index, "output")

    def _tensor(self, specs: Sequence[ValueSpec], index: int, kind: str) -> TensorInfo:
        if not 0 <= index < len(specs) or specs[index].shape is None:
            raise InputError(f"method {self._name!r} has no tensor as {kind} {index}")
        return TensorInfo(specs[index])


class Method:
    def __init__(
        self, program: Program, metadata: MethodMeta, recorder: "ETDumpRecorder | None" = None
    ) -> None:
        self._program, self._recorder = program, recorder
        self.metadata = metadata

    def execute(self, inputs: Sequence[Any]) -> list[Any]:
        """The outputs are torch tensors if torch is loaded and no input is a numpy array."""
        name = self.metadata.name()
        if self._recorder:
            outputs = self._recorder.run(tuple(inputs), name, by_capacity=True)
        else:
            with self._program.internals() as internals:
                outputs = internals.run(name, tuple(inputs), {}, by_capacity=True)
        torch = sys.modules.get("torch")
        if any(isinstance(value, np.ndarray) for value in inputs):
            torch = None
        return [
            array.item() if spec.shape is None else _from_numpy(torch, array) if torch else array
            for array, spec in zip(outputs, self._program.methods[name].outputs, strict=True)
        ]


def _from_numpy(torch: Any, array: np.ndarray) -> Any:
    if array.dtype.name == "bfloat16":
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


class LoadedProgram:
    def __init__(self, program: Program, recorder: "ETDumpRecorder | None" = None) -> None:
        self._program, self._recorder = program, recorder

    @property
    def method_names(self) -> set[str]:
        return set(self._program.methods)

    def metadata(self, method_name: str) -> MethodMeta:
        return MethodMeta(method_name, self._program.signature(method_name))

    def load_method(self, name: str) -> Method:
        return Method(self._program, self.metadata(name), self._recorder)

    def write_etdump_result_to_file(
        self, etdump_path: StrPath, debug_buffer_path: StrPath | None = None
    ) -> None:
        """Write the events of the runs since the last time, and the results that they kept."""
        if self._recorder is None:
            raise InputError("there is no ETDump to write; load with enable_etdump=True")
        self._recorder.write(etdump_path, debug_buffer_path)


class BackendRegistry:
    @property
    def registered_backend_names(self) -> list[str]:
        """Ours, and those of ExecuTorch's wheel if it is installed."""
        return list(dict.fromkeys([BACKEND_ID, *executorch_backends()]))

    def is_available(self, backend_name: str) -> bool:
        return backend_name in BACKEND_IDS or executorch_runs(backend_name)


class Runtime:
    backend_registry = BackendRegistry()

    @staticmethod
    @functools.cache
    def get() -> "Runtime":
        return Runtime()

    def load_program(
        self,
        data: Source | BinaryIO,
        *,
        verification: Verification = Verification.InternalConsistency,
        enable_etdump: bool = False,
        debug_buffer_size: int = 0,
        data_path: Source | None = None,
    ) -> LoadedProgram:
        if debug_buffer_size and not enable_etdump:
            raise InputError("debug_buffer_size needs enable_etdump=True")
        source = data.read() if hasattr(data, "read") else data
        program = load(source, data=() if data_path is None else data_path)
        if not enable_etdump:
            return LoadedProgram(program)
        # Imported here because the debuggers need the Vulkan loader.
        from runtime_shim.debugging import ETDumpRecorder

        try:
            return LoadedProgram(program, ETDumpRecorder(program, debug_buffer_size))
        except InputError:
            program.close()
            raise
