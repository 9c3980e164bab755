"""An ExecuTorch program (.pte, schema ET12) as plain Python objects."""

from collections.abc import Callable
from dataclasses import dataclass, field

from serialization.dtypes import TensorLayout
from serialization.io.byte_range import ByteRange


@dataclass(frozen=True, slots=True)
class PteTensor:
    """A tensor value. If `dynamic`, its sizes are upper bounds."""

    layout: TensorLayout
    dynamic: bool
    bounded: bool
    """False if the sizes say nothing at all."""
    allocation: tuple[int, int] | None
    """Arena and offset of planned memory. Constants have none."""
    data: ByteRange | None
    """A constant's bytes, or a mutable buffer's initial ones."""
    name: str
    external: bool
    """The bytes are named data, under `name`."""


@dataclass(frozen=True, slots=True)
class References:
    """A list of other values, by index: integers, or tensors with -1 for None."""

    items: tuple[int, ...]


Value = None | bool | int | float | str | PteTensor | References | tuple[float, ...]


@dataclass(frozen=True, slots=True)
class KernelCall:
    """`args` are the out-variant's arguments in schema order, then its return value."""

    operator: int
    args: tuple[int, ...]


@dataclass(frozen=True, slots=True)
class DelegateCall:
    """`args` are the delegate's inputs, then its outputs."""

    delegate: int
    args: tuple[int, ...]


@dataclass(frozen=True, slots=True)
class Move:
    source: int
    target: int


@dataclass(frozen=True, slots=True)
class JumpFalse:
    condition: int
    destination: int


@dataclass(frozen=True, slots=True)
class Free:
    value: int


Instruction = KernelCall | DelegateCall | Move | JumpFalse | Free


@dataclass(frozen=True, slots=True)
class PteDelegate:
    backend: str
    blob: ByteRange
    segment: int | None
    """None if the blob lies inside the program's flatbuffer."""
    read_specs: Callable[[], list[tuple[str, bytes]]] = field(default=list, compare=False)
    """Reads its compile specs, which only another backend's runtime needs."""


@dataclass(frozen=True, slots=True)
class PteMethod:
    name: str
    values: list[Value]
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    instructions: list[Instruction]
    operators: list[str]
    """Each is `namespace::name.overload`."""
    delegates: list[PteDelegate]


@dataclass(frozen=True, slots=True)
class PteFile:
    file: ByteRange
    methods: dict[str, PteMethod]
    named_data: dict[str, ByteRange]
    segments: list[ByteRange]
    table: ByteRange
    """The header and the flatbuffer."""
    named_segments: dict[str, int]
