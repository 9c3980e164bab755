"""Builds the C player, and drives it in a process that has no Python.

Messages are 64-bit words in the host's order. Bytes follow their count, and a tensor is its dtype,
its rank, its shape and its bytes. A request has an action, a method's name, a count and the inputs.
A reply has three times in nanoseconds, the profile's name, a count and the outputs.
"""

import contextlib
import hashlib
import os
import platform
import shutil
import struct
import subprocess
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from pathlib import Path

import numpy as np

from runtime_shim import Program, native
from runtime_shim.ahead_of_time import compile_model
from runtime_shim.ahead_of_time.targets import TARGETS
from runtime_shim.player.device import open_device
from runtime_shim.player.device.physical import choose
from runtime_shim.player.device.pipelines import cache_folder
from serialization import UnsupportedError, VkpteError
from serialization.dtypes import ScalarType
from serialization.extras.generation import METHOD

NAME = "C player"
_PROMPT_CHUNK = 128
_WORKER = Path(__file__).with_name("c_worker")
_Action = IntEnum("_Action", "WAIT OPEN WARM_UP RUN RESET", start=0)  # As in worker.c.


def build() -> Path:
    """The worker, from the cache folder. `UnsupportedError` says why it cannot be built here."""
    digest = hashlib.sha256(platform.machine().encode())
    for file in sorted((*native.FOLDER.rglob("*"), *_WORKER.iterdir())):
        if file.suffix in (".c", ".h", ".txt"):
            digest.update(file.read_bytes())
    folder = cache_folder().absolute() / f"c-player-{digest.hexdigest()[:16]}"
    if (worker := folder / "worker").exists():
        return worker
    if os.name != "posix":
        raise UnsupportedError("it needs a POSIX system")
    if not (shutil.which("cmake") and (os.environ.get("CC") or shutil.which("cc"))):
        raise UnsupportedError("it needs `cmake` and a C compiler on the PATH")
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            built = Path(scratch, "build")
            settings = f"-DVKPTE={native.FOLDER}", "-DCMAKE_BUILD_TYPE=Release"
            _cmake("-S", _WORKER, "-B", built, *settings)
            _cmake("--build", built)
            if not worker.exists():  # Another process may have been quicker.
                built.rename(folder)
    except OSError as error:
        raise UnsupportedError(f"it cannot be built in {folder.parent}: {error.strerror}") from None
    return worker


def _cmake(*arguments: str | Path) -> None:
    done = subprocess.run(["cmake", *arguments], capture_output=True, text=True, errors="replace")
    if done.returncode and "VKPTE_VULKAN_HEADERS" in done.stderr:
        raise UnsupportedError("it needs Vulkan's headers, such as Debian's libvulkan-dev")
    if done.returncode:
        reason = " ".join((done.stderr or done.stdout).split())[:500]
        raise UnsupportedError(f"its build failed: {reason}")


@dataclass(frozen=True)
class WorkerCommand:
    """What starts a worker on a model and its plans, and the method that it runs."""

    arguments: tuple[str, ...]
    method: str


def compile_for(
    worker: Path,
    model: Path,
    plan: Path,
    method: str,
    device: str | None,
    data: Sequence[Path] = (),
) -> WorkerCommand:
    """Write one method's plans, for the profile that the Python player gives this device."""
    profile = open_device(device).limits.profile.name
    profiles = [profile] if profile in TARGETS else []
    compile_model(model, plan, profiles=profiles, methods=[method], data=data)
    (cache := plan.with_suffix(".pipelines")).unlink(missing_ok=True)
    arguments = worker, model, plan, cache, choose(device).info.index, *data
    return WorkerCommand(tuple(map(str, arguments)), method)


def decode_calls(program: Program, ids: Sequence[int], start: int) -> list[list[np.ndarray]]:
    """The inputs of the calls that append tokens to a language model's cache."""
    tokens, _, *lengths = program.methods[METHOD].inputs
    assert tokens.shape
    step, end = min(tokens.shape[1], _PROMPT_CHUNK), start + len(ids)
    given, positions = np.array([ids], np.int64), np.arange(start, end, dtype=np.int64)
    total = [np.array([end], np.int64)] if lengths else []
    parts = (slice(at, at + step) for at in range(0, len(ids), step))
    return [[given[:, part], positions[part], *total] for part in parts]


class Process:
    """Times are taken inside the process, so passing arrays to it is no part of them."""

    def __init__(self, compiled: WorkerCommand) -> None:
        self._method = compiled.method
        self._log = tempfile.TemporaryFile("w+", errors="replace")  # noqa: SIM115
        self.started = time.perf_counter()
        self._process = subprocess.Popen(
            compiled.arguments, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=self._log
        )
        self.pid, self.profile = self._process.pid, ""
        self.load_seconds = self._busy = 0.0
        self.whole_processor_seconds = 0.0
        """Of all its threads, from the start of the process to the end of its last call."""
        self._call(_Action.WAIT)

    def open(self) -> None:
        self.load_seconds = self._call(_Action.OPEN)[0]

    def warm_up(self, inputs: Sequence[np.ndarray]) -> float:
        return self._call(_Action.WARM_UP, inputs)[0]

    def run(self, inputs: Sequence[np.ndarray]) -> tuple[float, list[np.ndarray]]:
        return self._call(_Action.RUN, inputs)

    def run_all(self, calls: Sequence[Sequence[np.ndarray]]) -> tuple[float, list[np.ndarray]]:
        """The time of all the calls, and the last one's outputs."""
        seconds = sum(self.run(inputs)[0] for inputs in calls[:-1])
        last, outputs = self.run(calls[-1])
        return seconds + last, outputs

    def reset(self) -> None:
        self._call(_Action.RESET)

    def processor_seconds(self) -> float:
        """Of all its threads, in its calls so far."""
        return self._busy

    def close(self) -> None:
        """It saves its pipeline cache as its input ends."""
        with contextlib.suppress(OSError, ValueError, subprocess.TimeoutExpired), self._log:
            self._process.communicate(timeout=10)
        self._process.kill()
        self._process.wait()

    def _call(
        self, action: int, inputs: Sequence[np.ndarray] = ()
    ) -> tuple[float, list[np.ndarray]]:
        assert self._process.stdin
        name = self._method.encode()
        request = [_words(action, len(name)), name, _words(len(inputs))]
        for array in inputs:
            layout = _words(ScalarType[array.dtype.name], array.ndim, *array.shape, array.nbytes)
            request += layout, array.tobytes()
        try:
            self._process.stdin.write(b"".join(request))
            self._process.stdin.flush()
            seconds, busy, whole = (self._word() / 1e9 for _ in range(3))
            self.profile = self._bytes(self._word()).decode()
            outputs = [self._tensor() for _ in range(self._word())]
        except (OSError, EOFError):
            status = self._process.wait()
            self._log.seek(0)
            lines = self._log.read().strip().splitlines() or [f"it ended with {status}"]
            self.close()
            raise VkpteError(f"the {NAME} cannot run the model: {lines[-1]}") from None
        self._busy, self.whole_processor_seconds = self._busy + busy, whole
        return seconds, outputs

    def _bytes(self, size: int) -> bytes:
        assert self._process.stdout
        if len(content := self._process.stdout.read(size)) < size:
            raise EOFError
        return content

    def _word(self) -> int:
        return int(struct.unpack("=q", self._bytes(8))[0])

    def _tensor(self) -> np.ndarray:
        dtype = ScalarType(self._word()).numpy()
        shape = [self._word() for _ in range(self._word())]
        return np.frombuffer(self._bytes(self._word()), dtype).reshape(shape)


def _words(*values: int) -> bytes:
    return struct.pack(f"={len(values)}q", *values)
