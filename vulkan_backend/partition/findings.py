"""Carries what the partitioner learns of a whole method to the backend, which sees only parts."""

import json
from collections.abc import Iterable
from dataclasses import astuple, dataclass, field

import torch
from torch.export import ExportedProgram

from serialization.extras.metadata import InputInfo
from vulkan_backend.compat.executorch_api import CompileSpec
from vulkan_backend.compat.quiet import quiet
from vulkan_backend.frontend.decompose import decompose
from vulkan_backend.frontend.half_ranges import Float32Values, find_float32_values
from vulkan_backend.frontend.interface import input_names
from vulkan_backend.frontend.size_conditions import size_conditions
from vulkan_backend.fx import nodes
from vulkan_backend.options import Options
from vulkan_backend.partition.shared_buffers import BufferUse

_KEY = "findings"


def observe_by_source(program: ExportedProgram) -> Float32Values:
    """What must stay float32, named by the traced nodes, to which ExecuTorch's nodes refer back."""
    with quiet(), torch.no_grad():
        functional = decompose(program)
    found, sources = find_float32_values(functional, program.example_inputs), _sources(functional)
    wide, exact = (
        {sources[n] for n in names & sources.keys()} for names in (found.wide, found.exact)
    )
    return Float32Values(wide, exact, found.weights)


def _sources(program: ExportedProgram) -> dict[str, str]:
    calls = nodes.all_calls(program.graph_module)
    return {node.name: (nodes.first_source(node) or node).name for node in calls}


@dataclass
class Findings:
    conditions: list[str] = field(default_factory=list)
    float32: Float32Values = field(default_factory=Float32Values)
    buffers: BufferUse = field(default_factory=BufferUse)

    @classmethod
    def of(cls, program: ExportedProgram, observed: Float32Values, options: Options) -> "Findings":
        """The findings for one method. `observed` is the result of `observe_by_source`."""
        found = cls(size_conditions(program, list(map(InputInfo, input_names(program)))))
        if options.precision == "fp16":
            found.float32 = values = find_float32_values(program, None)
            values.weights |= observed.weights
            for name, source in _sources(program).items():
                values.wide |= {name} if source in observed.wide else set()
                values.exact |= {name} if source in observed.exact else set()
        return found

    def to_specs(self) -> list[CompileSpec]:
        names = self.float32.wide, self.float32.exact, self.float32.weights
        lists = [self.conditions, *map(sorted, names), *astuple(self.buffers)]
        return [CompileSpec(_KEY, json.dumps(lists).encode())] if any(lists) else []

    @classmethod
    def from_specs(cls, specs: Iterable[CompileSpec]) -> "Findings":
        for spec in specs:
            if spec.key == _KEY:
                conditions, wide, exact, weights, *buffers = json.loads(spec.value)
                float32 = Float32Values(set(wide), set(exact), set(weights))
                return cls(conditions, float32, BufferUse(*buffers))
        return cls()
