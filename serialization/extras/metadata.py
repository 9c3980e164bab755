"""What vkpte knows beyond the .pte schema, stored as one named JSON object."""

from dataclasses import dataclass, field
from typing import Any

from serialization.io.records import JsonRecord

METADATA_KEY = "vkpte/metadata"


@dataclass
class InputAxis:
    input: str
    axis: int


@dataclass
class InputDefault:
    """What stands in for an optional input that the caller omits."""

    fill: float
    """The value of every element."""
    sizes: list[InputAxis | None]
    """For each dynamic axis, the axis of a required input whose size it takes."""


@dataclass
class InputInfo:
    """One flat input. An axis whose bounds are equal is static."""

    name: str
    min_shape: list[int] | None = None
    max_shape: list[int] | None = None
    default: InputDefault | None = None


@dataclass
class MethodInfo:
    inputs: list[InputInfo] = field(default_factory=list)
    outputs: list[str] = field(default_factory=list)
    conditions: list[str] = field(default_factory=list)
    """What tracing assumed of the inputs' sizes, in the notation of `conditions.py`."""


@dataclass
class ObjectInfo:
    key: str
    kind: str = "bytes"


@dataclass
class CpuOperator:
    """An operator that export left outside the delegate."""

    operator: str
    reason: str
    method: str = "forward"
    layer: str = ""


@dataclass
class Metadata(JsonRecord):
    NOUN = "metadata"

    methods: dict[str, MethodInfo] = field(default_factory=dict)
    weights: dict[str, list[str]] = field(default_factory=dict)
    """Named-data key to the names of the parameters that it holds."""
    objects: dict[str, ObjectInfo] = field(default_factory=dict)
    data_files: list[str] = field(default_factory=list)
    """Bare names of the .ptd files, which are looked for beside the .pte."""
    cpu_operators: list[CpuOperator] = field(default_factory=list)
    sealed: bool = False
    """The header is followed by digests of the file's other bytes."""
    int8_activations: bool = False
    """A GPU may round the input of a linear layer with quantised weights to int8."""

    def content(self) -> dict[str, Any]:
        content = super().content()
        if not self.int8_activations:
            del content["int8_activations"]
        return content

    def validate(self) -> None:
        for name in self.data_files:
            if name in ("", ".", "..") or any(character in name for character in "/\\:\0"):
                raise ValueError(
                    f"it names the weights file {name!r}, but only a plain file name in the same "
                    "folder is allowed"
                )
