"""What vkpte knows beyond the .pte schema, stored as one named JSON object.

Adding a field with a default keeps the version; changing a field's meaning raises it.
"""

import dataclasses
import json
from dataclasses import dataclass, field
from typing import Any

from serialization.errors import FormatError, UnsupportedError
from serialization.io.json_records import from_json

METADATA_KEY = "vkpte/metadata"
VERSION = 1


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
class Metadata:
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

    def to_bytes(self) -> bytes:
        content = {"version": VERSION, **dataclasses.asdict(self)}
        if not self.int8_activations:
            del content["int8_activations"]
        return json.dumps(content, separators=(",", ":")).encode()

    @classmethod
    def from_bytes(cls, data: bytes, origin: str = "<bytes>") -> "Metadata":
        try:
            content = json.loads(data)
            version = from_json(dict[str, Any], content, "metadata").get("version")
            if from_json(int, version, "version") > VERSION:
                raise UnsupportedError(
                    f"{origin}: its metadata has version {version}, and this vkpte reads up to "
                    f"{VERSION}; upgrade vkpte"
                )
            metadata: Metadata = from_json(cls, content, "metadata")
        except (ValueError, TypeError, RecursionError) as error:
            raise FormatError(f"{origin}: damaged metadata: {error}") from None
        for name in metadata.data_files:
            if name in ("", ".", "..") or any(character in name for character in "/\\:\0"):
                raise FormatError(
                    f"{origin}: its metadata names the weights file {name!r}, but only a plain "
                    "file name in the same folder is allowed"
                )
        return metadata
