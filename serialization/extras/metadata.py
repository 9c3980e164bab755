"""What vkpte knows beyond the .pte schema, stored as one named JSON object."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from serialization.extras.conditions import size_name
from serialization.io.records import JsonRecord

METADATA_KEY = "vkpte/metadata"
METADATA_PREFIX = "vkpte.metadata:"
"""The partitioner cannot write that object, so each of its delegates has a part as a string."""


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
    variants: list[str] = field(default_factory=list)
    """The methods that hold its graphs for other sizes. The first that takes the inputs runs."""

    def bounds(self) -> list[str]:
        """The bounds of the inputs' sizes, as conditions."""
        return [
            f"{size_name(position, axis)} {sign} {size}"
            for position, item in enumerate(self.inputs)
            for sign, shape in ((">=", item.min_shape), ("<=", item.max_shape))
            for axis, size in enumerate(shape or ())
        ]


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
        for method in content["methods"].values():
            if not method["variants"]:
                del method["variants"]
        return content

    def whole(self, name: str) -> MethodInfo:
        """What a method takes with all of its variants."""
        first = self.methods[name]
        if not first.variants:
            return first
        graphs = [first, *(self.methods[each] for each in first.variants)]
        inputs = [
            replace(
                items[0],
                min_shape=outer_shape(min, [each.min_shape for each in items]),
                max_shape=outer_shape(max, [each.max_shape for each in items]),
            )
            for items in zip(*(each.inputs for each in graphs), strict=True)
        ]
        whole = MethodInfo(inputs, first.outputs)
        sides = (
            [text for text in (*each.bounds(), *each.conditions) if text not in whole.bounds()]
            for each in graphs
        )
        either = " or ".join(" and ".join(f"({text})" for text in each) or "1" for each in sides)
        return replace(whole, conditions=[either])

    def validate(self) -> None:
        for name, method in self.methods.items():
            for variant in map(self.methods.get, method.variants):
                if not variant or variant.variants or len(variant.inputs) != len(method.inputs):
                    raise ValueError(f"a variant of the method {name!r} does not match it")
        for name in self.data_files:
            if name in ("", ".", "..") or any(character in name for character in "/\\:\0"):
                raise ValueError(
                    f"it names the weights file {name!r}, but only a plain file name in the same "
                    "folder is allowed"
                )


def outer_shape(
    pick: Callable[..., int], shapes: Sequence[Sequence[int] | None]
) -> list[int] | None:
    """The least or the greatest size on each axis. None unless all are shapes."""
    known = [shape for shape in shapes if shape is not None]
    return list(map(pick, zip(*known, strict=False))) if len(known) == len(shapes) else None
