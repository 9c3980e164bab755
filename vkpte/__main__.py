"""The `vkpte` command, and what only an entry point may set: signals and standard streams."""

import atexit
import contextlib
import gc
import io
import os
import signal
import sys
from collections.abc import Iterator


def main() -> None:
    signals = _Signals()
    _prepare_streams()
    _collect_garbage_seldom()
    try:
        from vkpte.cli import run_app
    except ImportError as error:
        if error.name != "serialization":
            raise
        sys.exit(f"error: {error}")
    try:
        with signals.unwinding():
            run_app()
    finally:
        _drop_unwritten_output()


class _Stopped(BaseException):
    """Like KeyboardInterrupt, it passes every `except Exception`."""


class _Signals:
    """Ctrl-C, SIGTERM and SIGHUP end the process at once, except inside `unwinding()`."""

    def __init__(self) -> None:
        self._received: int | None = None
        # One that the parent ignores, as nohup does, stays ignored.
        self._numbers = [
            number
            for number in signal.Signals
            if number.name in ("SIGINT", "SIGTERM", "SIGHUP")
            and signal.getsignal(number) != signal.SIG_IGN
        ]
        self._restore()
        atexit.register(self._resend)  # The first to be registered is the last to run.

    @contextlib.contextmanager
    def unwinding(self) -> Iterator[None]:
        """Here a signal is an exception, so `finally` blocks and context managers run."""
        try:
            for number in self._numbers:
                is_ctrl_c = number == signal.SIGINT
                signal.signal(number, signal.default_int_handler if is_ctrl_c else self._stop)
            yield
        except KeyboardInterrupt:
            sys.exit(128 + signal.SIGINT)
        except BaseException:
            # A library may have turned `_Stopped` into an error of its own.
            if self._received is None:
                raise
        finally:
            self._restore()

    def _stop(self, number: int, _frame: object) -> None:
        self._received = number
        # A closing terminal sends two, and the second must not cut the cleaning short.
        error = sys.exception()
        while error is not None and not isinstance(error, _Stopped):
            error = error.__context__
        if error is None:
            raise _Stopped

    def _restore(self) -> None:
        for number in self._numbers:
            signal.signal(number, signal.SIG_DFL)

    def _resend(self) -> None:
        """Raise the signal again, so that the parent sees what ended the process."""
        if self._received is not None:
            signal.raise_signal(self._received)


def _collect_garbage_seldom() -> None:
    """Tracing keeps millions of objects, which each full collection and the exit would walk."""
    gc.set_threshold(50_000, 10, 20)
    atexit.register(_skip_the_last_collection)


def _skip_the_last_collection() -> None:
    # triton's bindings print a page of leaks unless that collection frees their objects.
    if "triton" not in sys.modules:
        gc.freeze()


def _prepare_streams() -> None:
    """Read input as UTF-8 with any line end, and escape what the output cannot encode."""
    # A closed descriptor's number would go to the next file that is opened, and with it whatever
    # a driver prints. Standard output's stand-in is read-only, so that a lost result is an error.
    for name, mode, flags in (
        ("stdin", "r", os.O_RDONLY),
        ("stdout", "w", os.O_RDONLY),
        ("stderr", "w", os.O_WRONLY),
    ):
        if getattr(sys, name) is None:
            setattr(sys, name, os.fdopen(os.open(os.devnull, flags), mode))
    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(encoding="utf-8-sig", errors="strict", newline=None)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")


def _drop_unwritten_output() -> None:
    """Python flushes once more as it exits, and would report again what has been reported."""
    for stream in (sys.stdout, sys.stderr):
        try:
            stream.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


if __name__ == "__main__":
    main()
