"""Runs a loaded program's method on plans of our own, so that a normal run needs no hooks."""

import contextlib
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from runtime_shim.execution.delegate import Delegate
from runtime_shim.execution.plan import Plan
from runtime_shim.execution.resources import Resources
from runtime_shim.host.cpu_values import Frame
from runtime_shim.host.interpreter import Interpreter
from runtime_shim.lowering.graph import Graph
from runtime_shim.lowering.tracing import Shapes
from runtime_shim.program import Program
from serialization import pte

PlanMaker = Callable[[Graph, Shapes, Resources], Plan]


class _Delegate(Delegate):
    def __init__(self, original: Delegate, make_plan: PlanMaker) -> None:
        super().__init__(original.graph, original._resources, original._peers)
        self._make_plan = make_plan

    def _new_plan(self, shapes: Shapes) -> Plan:
        return self._make_plan(self.graph, shapes, self._resources)


class Harness(Interpreter):
    """Shares the program's weights, arena and state."""

    def __init__(self, program: Program, method: str, make_plan: PlanMaker) -> None:
        _, usual = program._find(method)
        delegates = [_Delegate(delegate, make_plan) for delegate in usual.delegates]
        super().__init__(usual._method, delegates, usual._engine, usual._host, usual._label)
        self._direct = None
        self._positions = {
            id(step.args): position
            for position, step in enumerate(self._method.instructions)
            if isinstance(step, pte.DelegateCall | pte.KernelCall)
        }
        self.position = 0
        """Of the instruction whose delegate is running."""
        self.after_kernel: Callable[[int, str, float], None] | None = None
        """Is given each CPU operator's position, name and seconds."""

    def outputs(self, inputs: Sequence[Any]) -> list[np.ndarray]:
        # Copied, since a method may write to its inputs.
        return self.run([np.array(v) if isinstance(v, np.ndarray) else v for v in inputs])[0]

    def _call_delegate(self, step: pte.DelegateCall, frame: Frame) -> None:
        self.position = self._positions[id(step.args)]
        super()._call_delegate(step, frame)

    def _call_kernel(self, name: str, args: tuple[int, ...], frame: Frame) -> None:
        started = time.perf_counter()
        super()._call_kernel(name, args, frame)
        if self.after_kernel:
            self.after_kernel(self._positions[id(args)], name, time.perf_counter() - started)


def bind(program: Program, method: str, inputs: Sequence[Any] | Mapping[str, Any]) -> list[Any]:
    """The method's flat inputs, checked and in its own dtypes. A lone array is one input."""
    named = inputs if isinstance(inputs, Mapping) else {}
    if not isinstance(inputs, list | tuple):
        inputs = () if isinstance(inputs, Mapping) else (inputs,)
    with program._open():
        binder, _ = program._find(method)
        return binder.convert(binder.arrange(inputs, named))


@contextlib.contextmanager
def harness(program: Program, method: str, make_plan: PlanMaker) -> Iterator[Harness]:
    """Holds the program's lock."""
    with program._open():
        made = Harness(program, method, make_plan)
        try:
            yield made
        finally:
            if (engine := program._engine) and not engine.device.closed:
                with engine.device.exclusive():
                    for delegate in made.delegates:
                        delegate.close()
