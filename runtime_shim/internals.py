"""The hook through which tools reach the inside of a loaded program."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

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


class _Bound(NamedTuple):
    graph: str
    arguments: Sequence[Any]
    """The flat inputs as they were given."""
    converted: list[Any]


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
        has_variants = len(self.model.graphs_of(method)) > 1
        return self._bound(method, inputs, named).graph if has_variants else method

    def interpreter(self, method: str) -> Interpreter:
        return self.methods[find_method(self.model, method).name][1]

    def select(self, states: "StateSet | None") -> None:
        """What follows in this block works on this set of state. None is the program's own."""
        if self.engine:
            sets, old = self.engine.state_sets, self.engine.player.states
            sets.select(new := states or sets.default)
            if new is not old:
                old.on_host, self.host.state = self.host.state, new.on_host

    def bind(self, method: str, inputs: Sequence[Any], named: Mapping[str, Any]) -> list[Any]:
        """The method's flat inputs, checked and converted to its own dtypes."""
        return self._bound(method, inputs, named).converted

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
        graph, arguments, converted = self._bound(method, inputs, named, by_capacity)
        binder, usual = self.methods[graph]
        interpreter = interpreter or usual
        changed_inputs = interpreter.layout.changed_inputs
        if changed_inputs:
            binder.refuse_aliases(changed_inputs, arguments)
        outputs, changed = interpreter.run(converted, on_device, shortlist)
        for position, value in zip(changed_inputs, changed, strict=True):
            target = as_array(arguments[position])
            if target.flags.writeable and target.shape == value.shape:
                np.copyto(target, value, casting="unsafe")
        return outputs

    def _bound(
        self,
        method: str,
        inputs: Sequence[Any],
        named: Mapping[str, Any],
        by_capacity: bool = False,
    ) -> _Bound:
        """For the first graph that takes the inputs. Among several, only exact sizes can decide."""
        graphs, refusals = self.model.graphs_of(method), []
        for graph in graphs:
            binder, _ = self.methods[graph.name]
            try:
                arguments = binder.arrange(inputs, named)
                converted = binder.convert(arguments, by_capacity and len(graphs) == 1)
                return _Bound(graph.name, arguments, converted)
            except InputError as error:
                if len(graphs) == 1:
                    raise
                refusals.append(error)
        raise InputError(f"{refusals[0]} (none of its {len(graphs)} graphs takes these inputs)")
