"""The hook through which tools reach the inside of a loaded program."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from runtime_shim.host.cpu_values import HostData
from runtime_shim.host.interpreter import Interpreter
from runtime_shim.inputs import Binder, as_array
from serialization import InputError
from serialization.model import Model, find_method

if TYPE_CHECKING:
    from runtime_shim.delegate import Shortlist
    from runtime_shim.engine import Engine
    from runtime_shim.player.state import StateSet


@dataclass
class Internals:
    """The parts of a loaded program. `Program.internals()` lends them while it holds the lock.

    The debuggers, the tuner and the `executorch.runtime` look-alike use this and nothing private.
    To play a method's plans in its own way, a tool calls `interpreter(method).instrumented(...)`.
    """

    model: Model
    host: HostData
    engine: "Engine | None" = None
    """None if the program has no Vulkan delegate."""
    methods: dict[str, tuple[Binder, Interpreter]] = field(default_factory=dict)
    """Each graph, by its name in the file."""

    def graph_for(self, method: str, inputs: Sequence[Any], named: Mapping[str, Any]) -> str:
        """The name of the first of the method's graphs that takes these inputs' sizes."""
        names = [each.name for each in self.model.graphs_of(method)]
        if len(names) == 1:
            return method
        refusals = []
        for name in names:
            binder, _ = self.methods[name]
            try:
                binder.convert(binder.arrange(inputs, named))
                return name
            except InputError as error:
                refusals.append(error)
        raise InputError(f"{refusals[0]} (none of its {len(names)} graphs takes these inputs)")

    def interpreter(self, method: str) -> Interpreter:
        return self._find(method)[1]

    def select(self, states: "StateSet | None") -> None:
        """What follows in this block works on this set of state. None is the program's own."""
        if self.engine:
            sets, old = self.engine.state_sets, self.engine.player.states
            sets.select(new := states or sets.default)
            if new is not old:
                old.on_host, self.host.state = self.host.state, new.on_host

    def bind(self, method: str, inputs: Sequence[Any], named: Mapping[str, Any]) -> list[Any]:
        """The method's flat inputs, checked and converted to its own dtypes."""
        binder, _ = self._find(self.graph_for(method, inputs, named))
        return binder.convert(binder.arrange(inputs, named))

    def run(
        self,
        method: str,
        inputs: Sequence[Any],
        named: Mapping[str, Any],
        *,
        by_capacity: bool = False,
        on_device: bool = False,
        shortlist: "Shortlist | None" = None,
        interpreter: Interpreter | None = None,
    ) -> list[Any]:
        """Check the inputs, run the method, and write back the inputs that it changes.

        Args:
            by_capacity: accept a dynamic input of any shape that has no more elements than its
                largest one, as ExecuTorch does.
            on_device: return the outputs as `DeviceArray`s where that is possible.
            shortlist: read only the output's largest values where that is possible.
            interpreter: an instrumented one, in place of the method's own.
        """
        binder, usual = self._find(self.graph_for(method, inputs, named))
        interpreter = interpreter or usual
        arguments = binder.arrange(inputs, named)
        converted = binder.convert(arguments, by_capacity)
        changed_inputs = interpreter.layout.changed_inputs
        if changed_inputs:
            binder.refuse_aliases(changed_inputs, arguments)
        outputs, changed = interpreter.run(converted, on_device, shortlist)
        for position, value in zip(changed_inputs, changed, strict=True):
            target = as_array(arguments[position])
            if target.flags.writeable and target.shape == value.shape:
                np.copyto(target, value, casting="unsafe")
        return outputs

    def _find(self, method: str) -> tuple[Binder, Interpreter]:
        return self.methods[find_method(self.model, method).name]
