"""The choices that shape a delegate, and how they travel from partitioner to backend."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass

from serialization.errors import InputError
from vulkan_backend.executorch_api import CompileSpec

PRECISIONS = ("fp32", "fp16")


@dataclass(frozen=True)
class Options:
    precision: str = "fp32"

    def __post_init__(self) -> None:
        if self.precision not in PRECISIONS:
            raise InputError(f"precision is {self.precision!r}; use 'fp32' or 'fp16'")

    def to_specs(self) -> list[CompileSpec]:
        return [CompileSpec(key, value.encode()) for key, value in asdict(self).items()]

    @classmethod
    def from_specs(cls, specs: Iterable[CompileSpec]) -> "Options":
        known = asdict(cls())
        return cls(**{spec.key: spec.value.decode() for spec in specs if spec.key in known})
