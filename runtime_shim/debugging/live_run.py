"""A method on a device, as one side of a comparison or the source of a capture."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from runtime_shim.debugging.calls import call_table
from runtime_shim.debugging.harness import bind
from runtime_shim.debugging.probe import Visitor, probe
from runtime_shim.program import Program
from serialization.extras.generation import SETTINGS, Settings, cached_method


class LiveRun:
    """It has the same interface as a `Capture`."""

    def __init__(
        self, program: Program, method: str, inputs: Sequence[Any] | Mapping[str, Any]
    ) -> None:
        flat = bind(program, method, inputs)
        self.inputs = [np.asarray(v) if hasattr(v, "shape") else v for v in flat]
        with program.internals() as internals:
            self.table = call_table(internals.model, method)
            self.model, self.origin = internals.model, internals.model.origin
            delegates = internals.interpreter(method).delegates
        info, signature = program.device, program.methods[method]
        self.device = f"{info.name}, {info.driver}" if info else "CPU"
        self.input_names = [spec.name for spec in signature.inputs]
        self.output_names = [spec.name for spec in signature.outputs]
        self._program = program
        self.fuses = bool(delegates)
        self.context = None
        """How many tokens a language model's cache holds."""
        if SETTINGS in program.objects and method == cached_method(program.methods):
            self.context = Settings.from_bytes(program.objects[SETTINGS], self.origin).context

    def replay(self, visit: Visitor, *, fused: bool) -> list[np.ndarray]:
        return probe(self._program, self.table.method, self.inputs, visit, fused=fused)
