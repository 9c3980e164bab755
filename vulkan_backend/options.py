"""The choices that shape a delegate, and how they travel from partitioner to backend."""

import json
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field

from serialization.errors import InputError
from vulkan_backend.executorch_api import CompileSpec
from vulkan_backend.quantisation import GROUP_STEP

PRECISIONS = ("fp32", "fp16")
QUANTISATIONS = ("int8", "int4")
GROUP_SIZE = 32


@dataclass(frozen=True)
class Options:
    precision: str = "fp32"
    quantize: str | None = None
    group_size: int | None = None
    debug_info: bool = field(default=True, kw_only=True)

    def __post_init__(self) -> None:
        if self.precision not in PRECISIONS:
            raise InputError(f"precision is {self.precision!r}; use 'fp32' or 'fp16'")
        if self.quantize not in (None, *QUANTISATIONS):
            raise InputError(f"quantize is {self.quantize!r}; use 'int8' or 'int4'")
        if (size := self.group_size) is not None:
            if self.quantize != "int4":
                raise InputError("a group size needs int4 quantisation; int8 has one scale a row")
            if type(size) is not int or size <= 0 or size % GROUP_STEP:
                raise InputError(f"the group size is {size!r}; use a multiple of {GROUP_STEP}")

    def to_specs(self) -> list[CompileSpec]:
        return [CompileSpec(key, json.dumps(value).encode()) for key, value in asdict(self).items()]

    @classmethod
    def from_specs(cls, specs: Iterable[CompileSpec]) -> "Options":
        known = asdict(cls())
        return cls(**{spec.key: json.loads(spec.value) for spec in specs if spec.key in known})
