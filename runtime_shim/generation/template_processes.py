"""The ways to get a process that renders chat templates; see template_worker.py.

Usually it is another Python. In a frozen or embedded one, `sys.executable` is the app itself, so
the app is forked instead.
"""

import contextlib
import gc
import json
import os
import signal
import subprocess
import sys
import warnings
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn, Protocol


class Renderer(Protocol):
    def ask(self, request: str) -> list[str] | None:
        """The answer, or None if the process ended without one."""

    def is_running(self) -> bool: ...
    def stop(self) -> object: ...


def start_renderer(seconds: float, memory: int) -> Renderer:
    program, limits = Path(sys.executable or ""), [str(seconds), str(memory)]
    is_python = program.name.lower().startswith(("python", "pypy")) and program.is_file()
    if is_python and not getattr(sys, "frozen", False):
        script = Path(__file__).with_name("template_worker.py")
        # The worker must find Jinja wherever this process would.
        paths = {"PYTHONPATH": os.pathsep.join(map(str, sys.path))}
        return _Spawned([sys.executable, "-P", str(script), *limits], paths)
    if hasattr(os, "fork"):
        return _Forked(seconds, memory)
    # Windows cannot fork. There, our PyInstaller hook takes over before any of the app's own code.
    if flag := getattr(sys, "vkpte_template_flag", None):
        return _Spawned([sys.executable, flag, *limits], {})
    raise OSError(f"{sys.executable!r} is no Python, and this system cannot fork")


class _Spawned:
    """One process for all requests."""

    def __init__(self, command: list[str], environment: dict[str, str]) -> None:
        self._process = subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=os.environ | environment,
        )
        self.stop: Callable[[], object] = weakref.finalize(self, _stop, self._process)

    def is_running(self) -> bool:
        return self._process.poll() is None

    def ask(self, request: str) -> list[str] | None:
        assert self._process.stdin and self._process.stdout
        with contextlib.suppress(BrokenPipeError):
            self._process.stdin.write(request.encode() + b"\n")
            self._process.stdin.flush()
        return _answer_in(self._process.stdout.readline())


def _stop(process: subprocess.Popen[bytes]) -> None:
    with contextlib.suppress(BrokenPipeError), process:
        process.kill()


def _answer_in(line: bytes) -> list[str] | None:
    return json.loads(line) if line.endswith(b"\n") else None


class _Forked:
    """A fork for each request. One that stayed would keep the app's old memory and files alive."""

    def __init__(self, seconds: float, memory: int) -> None:
        # Imported before the fork, and only here, since Jinja is otherwise not in this process.
        from runtime_shim.generation import template_worker

        self._worker: Any = template_worker
        self._seconds, self._memory = seconds, memory

    def is_running(self) -> bool:
        return True

    def stop(self) -> None:
        """No process outlives its request."""

    def ask(self, request: str) -> list[str] | None:
        reading, writing = os.pipe()
        with open(reading, "rb") as answers:
            with open(writing, "wb") as pipe, warnings.catch_warnings():
                # The child uses none of the other threads, and is ended if it waits for one.
                warnings.simplefilter("ignore", DeprecationWarning)
                if not (child := os.fork()):
                    self._serve(request, pipe)
            try:
                return _answer_in(answers.readline())
            finally:
                # An app that ignores SIGCHLD has no child to end or to wait for.
                with contextlib.suppress(ProcessLookupError, ChildProcessError):
                    if not os.waitpid(child, os.WNOHANG)[0]:
                        os.kill(child, signal.SIGKILL)
                        os.waitpid(child, 0)

    def _serve(self, request: str, pipe: Any) -> NoReturn:
        """None of the app's finalizers or exit handlers may run in the child."""
        try:
            gc.freeze()
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.pthread_sigmask(signal.SIG_SETMASK, signal.valid_signals() - {signal.SIGALRM})
            signal.setitimer(signal.ITIMER_REAL, self._seconds)
            self._worker.limit_memory(self._memory)
            pipe.write(self._worker.answer_line(request).encode() + b"\n")
            pipe.flush()
        finally:
            os._exit(0)
