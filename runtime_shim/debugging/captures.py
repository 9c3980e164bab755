"""A method's intermediate values, saved on one machine and read on another.

The file is a zip of .npy arrays, each stored once, and a JSON index of them.
"""

import contextlib
import hashlib
import zipfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from runtime_shim.debugging.calls import CallTable
from runtime_shim.debugging.probe import LiveRun, Stop, Visitor
from runtime_shim.program import Program
from serialization import FileError, FormatError
from serialization.io import npy
from serialization.io.atomic import atomic_write
from serialization.io.byte_range import StrPath
from serialization.io.records import JsonRecord

_INDEX = "capture.json"


@dataclass
class _Array:
    member: str
    shape: list[int]


@dataclass
class _Stop:
    delegate: int
    calls: list[int]
    indices: list[int]
    arrays: list[_Array]


@dataclass
class _Run:
    stops: list[_Stop] = field(default_factory=list)
    outputs: list[_Array] = field(default_factory=list)


@dataclass
class _Index(JsonRecord):
    NOUN = "capture index"

    device: str
    table: CallTable
    input_names: list[str]
    output_names: list[str]
    context: int | None = None
    inputs: list[Any] = field(default_factory=list)
    """A scalar is itself, and an array is an `_Array`'s fields."""
    unfused: _Run = field(default_factory=_Run)
    fused: _Run = field(default_factory=_Run)

    def validate(self) -> None:
        table, runs = self.table, (self.unfused, self.fused)
        calls, handles = table.by_place(), {operation.handle for operation in table.operations}
        stops = [stop for run in runs for stop in run.stops]
        if not (
            all(len(s.indices) == len(s.arrays) for s in stops)
            and all((s.delegate, call) in calls for s in stops for call in s.calls)
            and all(len(value) == 4 and value[2] in handles for value in table.values)
            and all(len(port) == 3 for port in table.ports)
            and all(handles.issuperset(call.handles) for call in table.calls)
            and all(len(run.outputs) == len(self.output_names) for run in runs)
            and len(self.inputs) == len(self.input_names)
        ):
            raise ValueError("it contradicts itself")


def capture(
    program: Program,
    inputs: Sequence[Any] | Mapping[str, Any],
    path: StrPath,
    *,
    method: str = "forward",
) -> list[np.ndarray]:
    """Save every call's results, and return the method's outputs.

    The method runs twice from its initial state: with each call apart, then fused as usual.
    """
    live = LiveRun(program, method, inputs)
    index = _Index(live.device, live.table, live.input_names, live.output_names, live.context)
    with atomic_write(path) as file, zipfile.ZipFile(file, "w") as archive:
        stored: set[str] = set()

        def store(array: np.ndarray) -> _Array:
            flat = np.ravel(npy.storable(array))
            name = f"{hashlib.sha256(flat.data).hexdigest()[:24]}-{flat.dtype.name}.npy"
            if name not in stored:
                stored.add(name)
                npy.add_array(archive, name, flat)
            return _Array(name, list(array.shape) if array.dtype != object else [0])

        def save(stop: Stop) -> None:
            arrays = [store(array) for array in stop.values.values()]
            run.stops.append(_Stop(stop.delegate, list(stop.calls), list(stop.values), arrays))

        index.inputs = [store(v) if isinstance(v, np.ndarray) else v for v in live.inputs]
        for run in index.unfused, index.fused:
            outputs = live.replay(save, fused=run is index.fused)
            run.outputs = [store(output) for output in outputs]
        archive.writestr(zipfile.ZipInfo(_INDEX), index.to_bytes(), zipfile.ZIP_DEFLATED)
    return outputs


def is_capture(path: StrPath) -> bool:
    try:
        with open(path, "rb") as file:
            return file.read(2) == b"PK" and _INDEX in zipfile.ZipFile(file).namelist()
    except (OSError, ValueError, zipfile.BadZipFile):
        return False


class Capture:
    """An open capture. Arrays are read as they are asked for, and nothing is unpickled."""

    def __init__(self, path: StrPath) -> None:
        self.origin = str(path)
        with self._reading(), contextlib.ExitStack() as cleanup:
            self._archive = cleanup.enter_context(zipfile.ZipFile(path))
            index = _Index.from_bytes(self._archive.read(_INDEX), self.origin)
            self.inputs = [
                self._read(_Array(**item)) if isinstance(item, dict) else item
                for item in index.inputs
            ]
            cleanup.pop_all()
        self._index, self.table, self.device = index, index.table, index.device
        self.input_names, self.output_names = index.input_names, index.output_names
        self.context = index.context
        self.fuses = bool(index.fused.stops)

    def stops(self, *, fused: bool) -> Iterator[Stop]:
        """Each array is read when it is asked for."""
        for stop in self._run(fused).stops:
            values = _Lazy(dict(zip(stop.indices, stop.arrays, strict=True)), self._read)
            yield Stop(stop.delegate, tuple(stop.calls), values)

    def outputs(self, *, fused: bool) -> list[np.ndarray]:
        return [self._read(array) for array in self._run(fused).outputs]

    def replay(self, visit: Visitor, *, fused: bool) -> list[np.ndarray]:
        """Like `LiveRun.replay`, but what the visitor returns changes nothing."""
        for stop in self.stops(fused=fused):
            visit(stop)
        return self.outputs(fused=fused)

    def _run(self, fused: bool) -> _Run:
        return self._index.fused if fused else self._index.unfused

    def _read(self, array: _Array) -> np.ndarray:
        with self._reading(), self._archive.open(array.member) as member:
            found: np.ndarray = np.lib.format.read_array(member, allow_pickle=False)
            if found.dtype.kind not in "biufc":
                raise ValueError(f"an array has the dtype {found.dtype}")
            return found.reshape(array.shape)

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise FileError(f"{self.origin}: cannot open: {error.strerror or error}") from None
        except (*npy.DAMAGE, TypeError, KeyError, RuntimeError) as error:
            raise FormatError(
                f"{self.origin}: not a whole capture from `vkpte run --capture`: {error}"
            ) from None

    def close(self) -> None:
        self._archive.close()

    def __enter__(self) -> "Capture":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class _Lazy(Mapping[int, np.ndarray]):
    def __init__(self, arrays: dict[int, _Array], read: Callable[[_Array], np.ndarray]) -> None:
        self._arrays, self._read = arrays, read

    def __getitem__(self, index: int) -> np.ndarray:
        return self._read(self._arrays[index])

    def __contains__(self, index: object) -> bool:
        return index in self._arrays

    def __iter__(self) -> Iterator[int]:
        return iter(self._arrays)

    def __len__(self) -> int:
        return len(self._arrays)
