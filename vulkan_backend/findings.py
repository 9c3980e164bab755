"""What the partitioner learns from a whole method, on its way to the backend, which sees parts."""

import json
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from torch.export import ExportedProgram

from serialization.metadata import InputInfo
from vulkan_backend.executorch_api import CompileSpec
from vulkan_backend.half_ranges import Float32Values, find_float32_values
from vulkan_backend.interface import input_names
from vulkan_backend.options import Options
from vulkan_backend.size_conditions import size_conditions

_KEY = "findings"


@dataclass
class Findings:
    conditions: list[str] = field(default_factory=list)
    float32: Float32Values = field(default_factory=Float32Values)

    @classmethod
    def of(cls, program: ExportedProgram, examples: Any, options: Options) -> "Findings":
        found = cls(size_conditions(program, list(map(InputInfo, input_names(program)))))
        if options.precision == "fp16":
            found.float32 = find_float32_values(program, examples)
        return found

    def to_specs(self) -> list[CompileSpec]:
        names = self.float32.wide, self.float32.exact, self.float32.weights
        lists = [self.conditions, *map(sorted, names)]
        return [CompileSpec(_KEY, json.dumps(lists).encode())] if any(lists) else []

    @classmethod
    def from_specs(cls, specs: Iterable[CompileSpec]) -> "Findings":
        for spec in specs:
            if spec.key == _KEY:
                conditions, wide, exact, weights = json.loads(spec.value)
                return cls(conditions, Float32Values(set(wide), set(exact), set(weights)))
        return cls()
