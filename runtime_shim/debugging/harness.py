"""Runs a loaded program's method on a debugger's own plans, through `Program.internals()`."""

import contextlib
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from runtime_shim.delegate import PlanMaker
from runtime_shim.host.cpu_values import Frame
from runtime_shim.host.interpreter import Interpreter
from runtime_shim.program import Program


class Harness:
    """Shares the program's weights, arena and state."""

    def __init__(self, usual: Interpreter, make_plan: PlanMaker) -> None:
        self.interpreter = usual.instrumented(make_plan, self._watch)
        self.position = 0
        """The position of the instruction that is running."""
        self.after_step: Callable[[int, float, Frame], None] | None = None
        """Is given each instruction's position and seconds, and the values after it."""

    def outputs(self, inputs: Sequence[Any]) -> list[np.ndarray]:
        # Copied, since a method may write to its inputs.
        copies = [np.array(v) if isinstance(v, np.ndarray) else v for v in inputs]
        return self.interpreter.run(copies)[0]

    @contextlib.contextmanager
    def _watch(self, position: int, frame: Frame) -> Iterator[None]:
        self.position, started = position, time.perf_counter()
        yield
        if self.after_step:
            self.after_step(position, time.perf_counter() - started, frame)


def bind(program: Program, method: str, inputs: Sequence[Any] | Mapping[str, Any]) -> list[Any]:
    """The method's flat inputs, checked and in its own dtypes. A lone array is one input."""
    named = inputs if isinstance(inputs, Mapping) else {}
    if not isinstance(inputs, list | tuple):
        inputs = () if isinstance(inputs, Mapping) else (inputs,)
    with program.internals() as internals:
        return internals.bind(method, inputs, named)


@contextlib.contextmanager
def harness(program: Program, method: str, make_plan: PlanMaker) -> Iterator[Harness]:
    """Holds the program's lock, and closes the plans at the end."""
    with program.internals() as internals:
        made = Harness(internals.interpreter(method), make_plan)
        try:
            yield made
        finally:
            if (engine := internals.engine) and not engine.device.closed:
                with engine.device.exclusive():
                    for delegate in made.interpreter.delegates:
                        delegate.close()
