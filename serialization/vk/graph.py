"""The Vulkan delegate's graph (schema VK00) as plain Python objects."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from enum import IntEnum

from serialization.dtypes import ScalarType

NAMED_OFFSET = 2**64 - 1
"""The offset of a constant whose bytes are in the named data map."""

DEFAULT_TAG = 255
"""The storage or layout tag that leaves the choice to the runtime."""

HOST_BUFFER_PREFIX = "vkpte.host_buffer:"
"""A string value with this prefix names state that a method's host writes, and a delegate reads."""

CHECKS_HALVES = "vkpte.checks_halves"
"""A graph with this string among its values treats an overflow of a narrowed tensor as an error."""


class VkDataType(IntEnum):
    BOOL = 0
    UINT8 = 1
    INT8 = 2
    INT32 = 3
    FLOAT16 = 4
    FLOAT32 = 5
    FLOAT64 = 6
    INT64 = 7
    UNSET = 127


VK_SCALAR_TYPES: dict[VkDataType, ScalarType] = {
    kind: ScalarType[kind.name.lower()] for kind in VkDataType if kind != VkDataType.UNSET
}


@dataclass(frozen=True, slots=True)
class VkTensor:
    """A tensor value. `dims` are upper bounds, unless it is a constant."""

    datatype: VkDataType
    dims: tuple[int, ...]
    constant_id: int = -1
    mem_obj_id: int = -1
    storage_type: int = DEFAULT_TAG
    memory_layout: int = DEFAULT_TAG
    staging_datatype: VkDataType = VkDataType.UNSET


@dataclass(frozen=True, slots=True)
class IntList:
    items: tuple[int, ...]


@dataclass(frozen=True, slots=True)
class DoubleList:
    items: tuple[float, ...]


@dataclass(frozen=True, slots=True)
class BoolList:
    items: tuple[bool, ...]


@dataclass(frozen=True, slots=True)
class ValueList:
    """Indices of other values."""

    items: tuple[int, ...]


@dataclass(frozen=True, slots=True)
class SymInt:
    """An integer that an input or a call sets at run time."""

    value: int = 0


VkValue = (
    None
    | bool
    | int
    | float
    | str
    | VkTensor
    | IntList
    | DoubleList
    | BoolList
    | ValueList
    | SymInt
)


@dataclass(frozen=True, slots=True)
class OperatorCall:
    """`args` index the graph's values: every schema argument in order, then one output."""

    node_id: int
    name: str
    args: tuple[int, ...]


@dataclass(frozen=True, slots=True)
class VkBytes:
    """A constant's bytes: named data if `named_key` is set, else a range of the blob's tail."""

    offset: int
    length: int
    named_key: str = ""


@dataclass(slots=True)
class VkGraph:
    chain: list[OperatorCall] = field(default_factory=list)
    values: list[VkValue] = field(default_factory=list)
    input_ids: list[int] = field(default_factory=list)
    output_ids: list[int] = field(default_factory=list)
    constants: list[VkBytes] = field(default_factory=list)
    version: str = "0"

    def leaves(self, ids: Iterable[int]) -> Iterator[int]:
        """The values, with each list of values replaced by its items."""
        for index in ids:
            value = self.values[index]
            yield from value.items if isinstance(value, ValueList) else (index,)

    def checked_halves(self) -> set[int]:
        """The float16 values that stand for float32 ones, so that an overflow is an error."""
        narrowed = {
            index
            for index, value in enumerate(self.values)
            if isinstance(value, VkTensor)
            and (value.datatype, value.staging_datatype) == (VkDataType.FLOAT16, VkDataType.FLOAT32)
        }
        return narrowed if narrowed and CHECKS_HALVES in self.values else set()
