"""Finds the other runtimes that a benchmark compares, and runs each in a process of its own.

A peer may abort, and start-up needs a fresh process. The peers' code is no part of the wheel: a
checkout has it in `benchmarks/peers/`, whose README says what each module offers.
"""

import contextlib
import importlib.util
import os
import pickle
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from serialization import UnsupportedError, VkpteError

_PEERS = Path(__file__).parents[2] / "benchmarks" / "peers"
STOCK_LIBRARY = "VKPTE_STOCK_RUNTIME"
"""The variable that names a library which adds the Vulkan backend to ExecuTorch's runtime."""
NO_PEERS = "other runtimes are left out; to compare with them, run this from a checkout of vkpte"


def has_peers() -> bool:
    return _PEERS.is_dir()


def peer(name: str) -> Any:
    """The peer's module."""
    spec = importlib.util.spec_from_file_location(f"vkpte_peer_{name}", _PEERS / f"{name}.py")
    if not (has_peers() and spec and spec.loader):
        raise UnsupportedError(NO_PEERS)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


class _Vkpte:
    def load(self, path: str, device: str | None) -> str:
        import runtime_shim

        self._program = runtime_shim.load(path, device=device)
        return ""

    def run(self, method: str, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        return self._program.run(*inputs, method=method)


class RunnerProcess:
    """Times are taken inside the process, so passing arrays to it is no part of them."""

    def __init__(self, runtime: str, **options: Any) -> None:
        self._runtime = runtime
        self._log = tempfile.TemporaryFile("w+", errors="replace")  # noqa: SIM115
        self.started = time.perf_counter()
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__, runtime],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
        )
        self._busy = 0.0
        self.whole_processor_seconds = 0.0
        """Of all its threads, from the start of the process to the end of its last call."""
        self.load_seconds, self.note = self._call("load", options)

    def run(
        self, inputs: Sequence[np.ndarray], method: str = "forward"
    ) -> tuple[float, list[np.ndarray]]:
        return self._call("run", {"method": method, "inputs": inputs})

    def processor_seconds(self) -> float:
        """Of all its threads, in its calls so far."""
        return self._busy

    def close(self) -> None:
        self._process.kill()
        with contextlib.suppress(OSError), self._log:
            self._process.communicate()

    def _call(self, action: str, arguments: dict[str, Any]) -> tuple[float, Any]:
        assert self._process.stdin and self._process.stdout
        try:
            self._process.stdin.write(pickle.dumps((action, arguments)))
            self._process.stdin.flush()
            seconds, busy, self.whole_processor_seconds, result = pickle.load(self._process.stdout)
        except (OSError, EOFError):
            status = self._process.wait()
            self._log.seek(0)
            lines = self._log.read().strip().splitlines() or [f"it ended with {status}"]
            self.close()
            raise VkpteError(f"{self._runtime} cannot {action} the model: {lines[-1]}") from None
        self._busy += busy
        return seconds, result


def _serve(runtime: str) -> None:
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # Peers print their logs.
    runner = _Vkpte() if runtime == "vkpte" else peer(runtime).Runner()
    while sys.stdin.buffer.peek():  # type: ignore[union-attr]
        action, arguments = pickle.load(sys.stdin.buffer)
        started, busy = time.perf_counter(), time.process_time()
        result = getattr(runner, action)(**arguments)
        taken = time.perf_counter() - started, time.process_time() - busy, time.process_time()
        replies.write(pickle.dumps((*taken, result)))
        replies.flush()


if __name__ == "__main__":
    _serve(sys.argv[1])
