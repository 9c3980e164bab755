"""Runs a loaded program's method with a debugger playing its plans."""

import contextlib
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from runtime_shim.delegate import Invocation, Tool
from runtime_shim.host.cpu_values import Frame
from runtime_shim.host.interpreter import Interpreter
from runtime_shim.program import Program


class Harness:
    """Shares the program's weights, arena and state."""

    def __init__(self, usual: Interpreter, tool: Tool) -> None:
        self.interpreter = usual.instrumented(tool._replace(play=self._play), self._watch)
        self._tool = tool
        self.setup = dict.fromkeys(("plan", "compile", "prepack"), 0.0)
        """The seconds spent on each, which count for no instruction."""
        self.position = 0
        """The position of the instruction that is running."""
        self.after_step: Callable[[int, float, Frame], None] | None = None
        """Is given each instruction's position and seconds, and the values after it."""

    def outputs(self, inputs: Sequence[Any]) -> list[np.ndarray]:
        # Copied, since a method may write to its inputs.
        copies = [np.array(v) if isinstance(v, np.ndarray) else v for v in inputs]
        return self.interpreter.run(copies)[0]

    def _play(self, run: Invocation) -> None:
        if run.plan_seconds:
            self.setup["plan"] += run.plan_seconds
            for name, step in ("compile", run.player.compile), ("prepack", run.player.prepack):
                started = time.perf_counter()
                step(run.playback)
                run.player.device.queue.wait()
                self.setup[name] += time.perf_counter() - started
        run.player.begin(run.playback, run.inputs)
        self._tool.play(run)

    @contextlib.contextmanager
    def _watch(self, position: int, frame: Frame) -> Iterator[None]:
        self.position, started = position, self._clock()
        yield
        if self.after_step:
            self.after_step(position, self._clock() - started, frame)

    def _clock(self) -> float:
        return time.perf_counter() - sum(self.setup.values())


def bind(program: Program, method: str, inputs: Sequence[Any] | Mapping[str, Any]) -> list[Any]:
    """The method's flat inputs, checked and in its own dtypes. A lone array is one input."""
    named = inputs if isinstance(inputs, Mapping) else {}
    if not isinstance(inputs, list | tuple):
        inputs = () if isinstance(inputs, Mapping) else (inputs,)
    with program.internals() as internals:
        return internals.bind(method, inputs, named)


@contextlib.contextmanager
def harness(program: Program, method: str, tool: Tool) -> Iterator[Harness]:
    """Holds the program's lock, and frees the tool's playbacks at the end."""
    with program.internals() as internals:
        made = Harness(internals.interpreter(method), tool)
        try:
            yield made
        finally:
            if (engine := internals.engine) and not engine.device.closed:
                with engine.device.exclusive():
                    for delegate in made.interpreter.delegates:
                        delegate.close()
