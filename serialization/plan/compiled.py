"""The file that `vkpte compile` writes: every plan of a model, in the form that the C player reads.

It is a header, an index, and then sections. The header has the index's SHA256, and the index has
each section's, so a player checks just what it reads. A section is SPIR-V, a pipeline or a plan;
equal ones are stored once. Records are MessagePack arrays of their fields, and
runtime_shim/native/src/plan.c reads them in this order.
"""

import hashlib
import struct
from enum import IntEnum, IntFlag

import msgspec

from serialization.dtypes import ScalarType
from serialization.plan.packing import Record

VERSION = 1
MAGIC = b"VKPTEPLN"
_HEADER = struct.Struct("<8sII32s")  # Magic, version, and the index's size and SHA256.

Value = int
"""An index among a plan's values: the sizes, then its constants, then its expressions' results.

The sizes are the slots that the method's caches hold, and then every axis of every input."""

NONE = -1


class StoredSection(Record, frozen=True):
    offset: int
    """From the end of the index."""
    size: int
    digest: bytes


class StoredBlob(Record, frozen=True):
    """Bytes that the model's files hold. A player finds them by key, and checks their digest."""

    key: str
    offset: int
    """Where the .pte has them if no file has the key, as with a delegate's inline constants."""
    size: int
    digest: bytes
    label: str


class PackingKind(IntEnum):
    """The classes of packing.py."""

    PLAIN = 0
    PANELS = 1
    SCALE_PANELS = 2


class StoredPiece(Record, frozen=True):
    """`size` bytes from `start` of the device's form of some blobs, which lie one after another."""

    blobs: tuple[int, ...]
    layout: PackingKind
    source: ScalarType
    held_as: ScalarType
    groups: int
    columns: int
    """For a plain weight, its elements."""
    channels: int
    taps: int
    merged: int
    swap_nibbles: bool
    start: int
    size: int


class StoredState(Record, frozen=True):
    initial: int
    """Its weight."""
    heads: int
    """A cache is held as this many equal parts, each of which grows at its end."""


class StoredPort(Record, frozen=True):
    """An input or an output."""

    name: str
    dtype: ScalarType
    min_shape: tuple[int, ...]
    max_shape: tuple[int, ...]
    fill: float | None = None
    """If the input may be omitted, the value of its elements."""
    like: tuple[Value, ...] = ()
    """For each axis of an omitted input, the size that it takes, or NONE for its least."""


class StoredMethod(Record, frozen=True):
    name: str
    inputs: tuple[StoredPort, ...]
    outputs: tuple[StoredPort, ...]
    positions: int
    """The input that says which slots of the caches a run writes, or NONE."""
    slots: tuple[int, ...]
    """The sizes that the caches may have, least first."""
    conditions: str
    """What the sizes must meet beyond their bounds, in words. The plans' guards check it."""
    calls: tuple[tuple[int, str], ...]
    """The place in the model of each call that can fail."""


class Needs(IntFlag):
    """What a target's plans ask of a device."""

    LANES = 1
    SUBGROUPS = 2
    STORAGE16 = 4
    FLOAT16 = 8
    COOPERATIVE = 16
    DOT = 32
    FAST_SIGNED_DOT = 64
    FAST_MIXED_DOT = 128
    UNPACKS_HALVES = 256
    """Its unpackHalf2x16 is right, which holds but for a CPU driver without float16."""


class StoredChoice(Record, frozen=True):
    """A plan, with bounds on the sizes that it serves. Its guards decide within those."""

    section: int
    low: tuple[int, ...]
    high: tuple[int, ...]


class StoredTarget(Record, frozen=True):
    """The plans for one kind of device. Of a profile's targets, the better ones come first."""

    profile: str
    needs: Needs
    subgroup_size: int
    matrix_shape: tuple[int, int, int]
    bindings: int
    binding_bytes: int
    trial: int
    """A plan with no input that tries the device's subgroups, or NONE."""
    trial_digest: bytes
    """The SHA256 of that plan's output, on a device that passes."""
    plans: tuple[tuple[StoredChoice, ...], ...]
    """For each method."""


class StoredIndex(Record, frozen=True):
    sections: tuple[StoredSection, ...]
    data_files: tuple[str, ...]
    """The names of the .ptd files that lay beside the model."""
    blobs: tuple[StoredBlob, ...]
    weights: tuple[StoredPiece, ...]
    states: tuple[StoredState, ...]
    errors: tuple[tuple[int, str], ...]
    """The text for each status code, as in `Plan.errors`."""
    methods: tuple[StoredMethod, ...]
    targets: tuple[StoredTarget, ...]


class StoredPipeline(Record, frozen=True):
    shader: str
    code: int
    """The section with its SPIR-V."""
    constants: tuple[tuple[int, int], ...]
    bindings: int
    """Its storage buffers, which follow the parameters at binding 0."""
    uses_subgroups: bool


class BufferKind(IntEnum):
    ACTIVATION = 0
    WEIGHT = 1
    STATE = 2


class StoredBuffer(Record, frozen=True):
    kind: BufferKind
    which: int
    """Its index among the weights or the states."""
    bits: int
    size: Value
    """In bytes, but for a state."""
    first: int = 0
    last: int = 0
    """An activation lives from dispatch `first` to `last`, as in `Plan`."""
    slots: int = 1
    """A state's slots when it is whole. Its `size` is then the slots that the plan uses."""


class StoredTensor(Record, frozen=True):
    """Dense elements in an activation, for one of the method's inputs or outputs."""

    port: int
    buffer: int
    held_as: ScalarType
    offset: Value
    shape: tuple[Value, ...]


class StoredOperand(Record, frozen=True):
    slot: int
    binding: int
    buffer: int
    start: Value
    size: Value
    written: bool


class StoredDispatch(Record, frozen=True):
    pipeline: int
    """Its section."""
    groups: tuple[Value, Value, Value]
    work: Value
    status_binding: int
    """0 if it cannot fail."""
    operands: tuple[StoredOperand, ...]
    words: int
    """How many 32-bit words its parameters have."""
    like: int
    """The words start as those of this earlier dispatch, or with NONE, as zeros."""
    changes: tuple[tuple[int, Value], ...]
    """The words that differ, each after its position."""


class StoredPlan(Record, frozen=True):
    constants: tuple[int | float, ...]
    expressions: tuple[tuple[int, Value, Value], ...]
    """Each function is given by its position in `FUNCTIONS`."""
    buffers: tuple[StoredBuffer, ...]
    inputs: tuple[StoredTensor, ...]
    outputs: tuple[StoredTensor, ...]
    dispatches: tuple[StoredDispatch, ...]
    loops: tuple[tuple[int, int, Value], ...]


class Sections:
    """Collects a file's sections."""

    def __init__(self) -> None:
        self._numbers: dict[bytes, int] = {}

    def add(self, content: bytes | Record) -> int:
        encoded = content if isinstance(content, bytes) else msgspec.msgpack.encode(content)
        return self._numbers.setdefault(encoded, len(self._numbers))

    def table(self) -> tuple[StoredSection, ...]:
        sections, offset = [], 0
        for content in self._numbers:
            sections.append(StoredSection(offset, len(content), hashlib.sha256(content).digest()))
            offset += len(content)
        return tuple(sections)

    def file(self, index: StoredIndex) -> bytes:
        encoded = msgspec.msgpack.encode(index)
        header = _HEADER.pack(MAGIC, VERSION, len(encoded), hashlib.sha256(encoded).digest())
        return b"".join([header, encoded, *self._numbers])
