"""A plan: what the compiler makes of a graph, and all that a player needs to run it.

It is plain data. A number that depends on the sizes of a run is a `Ref` to one of the plan's
expressions, and `Plan.at` turns a plan for a range of sizes into the plan for one of them.
"""

import math
import struct
from collections.abc import Callable, Sequence

import msgspec
from msgspec.structs import replace

from serialization.errors import FormatError, UnsupportedError
from serialization.plan.expressions import Expression, Number, Ref, evaluate
from serialization.plan.packing import Encoding, Packing, Record

VERSION = 1
_HEADER = struct.Struct("<4sI")
_MAGIC = b"VKPL"
_WORD = struct.Struct("<i")

OPERANDS_AT, OPERAND_BYTES = 16, 16
"""Where a dispatch's parameters describe its operands; see common.glsl. An operand starts with the
index of its first element and the 64-bit address of its binding, which a player completes."""

HALF_OVERFLOW = 4
"""The status code of a result that is too large for float16."""


class Pipeline(Record, frozen=True):
    """A shader as the driver gets it. Binding 0 is its uniform buffer of parameters."""

    shader: str
    code: bytes
    constants: tuple[tuple[int, int], ...]
    """The specialisation constants, each with its id."""
    bindings: tuple[int, ...]
    """The binding index of each operand, and then of the status word."""
    full_subgroups: bool
    subgroup_size: int
    """The size to require, or 0 for the device's default."""

    def __repr__(self) -> str:
        return f"Pipeline({self.shader!r}, {self.constants}, {self.bindings})"


class Activation(Record, frozen=True, tag=True):
    """A buffer that needs memory from dispatch `first` to dispatch `last`.

    An input lives from -1, and an output until the number of dispatches.
    """

    encoding: Encoding
    nbytes: Number
    first: int
    last: int


class PackedWeight(Record, frozen=True, tag=True):
    """A weight, named by the keys of its parts in the file. Most have one part."""

    keys: tuple[str, ...]
    packing: Packing
    replaceable_as: tuple[str, tuple[int, ...]] | None = None
    """The name and the shape under which a caller may replace it."""

    @property
    def encoding(self) -> Encoding:
        return self.packing.encoding

    @property
    def nbytes(self) -> int:
        return (self.packing.units * self.packing.granule * self.encoding.bits + 7) // 8


class StateBuffer(Record, frozen=True, tag=True):
    """A buffer that keeps its contents between runs. Plans that name it alike share it."""

    name: str
    initial: PackedWeight
    whole_shape: tuple[int, ...]
    shape: tuple[Number, ...]
    """What the plan uses of it. A cache is shorter than the whole along its last axis but one."""

    @property
    def encoding(self) -> Encoding:
        return self.initial.encoding

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.encoding.bits // 8


Buffer = Activation | PackedWeight | StateBuffer


class BufferRange(Record, frozen=True):
    """The bytes of a buffer that one operand covers."""

    buffer: int
    start: Number
    size: Number
    written: bool


class View(Record, frozen=True, tag=True):
    """A tensor in a buffer. The strides and the offset count elements."""

    buffer: int
    shape: tuple[Number, ...]
    strides: tuple[Number, ...]
    offset: Number


class Demand(Record, frozen=True):
    """A dispatch does nothing unless one of `indices` is in this range, so it may be skipped."""

    indices: View
    start: int
    stop: int


class Dispatch(Record, frozen=True):
    pipeline: int
    operands: tuple[BufferRange | None, ...]
    """None where an operand is absent or needs no memory."""
    parameters: bytes
    variable_words: tuple[tuple[int, Ref], ...]
    """The 32-bit words of `parameters` that depend on sizes, each with its byte offset."""
    groups: tuple[Number, Number, Number]
    work: Number
    """Roughly, its arithmetic operations."""
    can_fail: bool
    """Whether it binds the status word."""
    demand: Demand | None


class Loop(Record, frozen=True):
    """The dispatches from `start` up to `stop` run `count` times. Loops do not nest."""

    start: int
    stop: int
    count: Number


class Backup(Record, frozen=True):
    """What a rollback must copy: the old `values` of the state that a run overwrites."""

    places: View
    offsets: View | None
    """Added to the addresses of `places`. The least int32 marks an element that is skipped."""
    values: View
    ready: int
    """How many dispatches must have run for `values` to be complete."""


class Plan(Record, frozen=True):
    sizes: tuple[int | float | None, ...]
    """The sizes that it was compiled for, with None for each that may vary."""
    expressions: tuple[Expression, ...]
    pipelines: tuple[Pipeline, ...]
    buffers: tuple[Buffer, ...]
    inputs: tuple[View | None, ...]
    """None for a number, which is one of the sizes."""
    outputs: tuple[View | Number | float | bool, ...]
    dispatches: tuple[Dispatch, ...]
    loops: tuple[Loop, ...]
    backups: tuple[Backup, ...]
    errors: dict[int, str]
    """The text for each status code, with the fields {value}, {number} and {limit}."""
    calls: dict[int, str]
    """The name of each call that can fail, by the number that its kernel reports."""

    def at(self, sizes: Sequence[int | float]) -> "Plan | None":
        """The plan for these sizes, which holds no `Ref`. None if they fail one of its guards."""
        if len(sizes) != len(self.sizes):
            return None
        if any(own not in (None, size) for own, size in zip(self.sizes, sizes, strict=True)):
            return None
        if None not in self.sizes:
            return self
        try:
            values = evaluate(self.expressions, sizes)
            return None if values is None else self._with_values(values, tuple(sizes))
        except (ArithmeticError, ValueError, struct.error):
            return None  # Compiling for these sizes gives the error, with the call that has it.

    def _with_values(self, values: list[int], sizes: tuple[int | float, ...]) -> "Plan":
        def number(each: Number) -> int:
            return values[each.index] if type(each) is Ref else each

        def view(each: View) -> View:
            shape, strides = tuple(map(number, each.shape)), tuple(map(number, each.strides))
            return View(each.buffer, shape, strides, number(each.offset))

        def buffer(each: Buffer) -> Buffer:
            if isinstance(each, Activation):
                return replace(each, nbytes=number(each.nbytes))
            if isinstance(each, StateBuffer):
                return replace(each, shape=tuple(map(number, each.shape)))
            return each

        return replace(
            self,
            sizes=sizes,
            expressions=(),
            buffers=tuple(map(buffer, self.buffers)),
            inputs=tuple(each and view(each) for each in self.inputs),
            outputs=tuple(view(o) if isinstance(o, View) else number(o) for o in self.outputs),
            dispatches=tuple([_dispatch_with(each, values, view) for each in self.dispatches]),
            loops=tuple(replace(each, count=number(each.count)) for each in self.loops),
            backups=tuple(
                Backup(view(b.places), b.offsets and view(b.offsets), view(b.values), b.ready)
                for b in self.backups
            ),
        )

    def to_bytes(self) -> bytes:
        return _HEADER.pack(_MAGIC, VERSION) + msgspec.msgpack.encode(self)

    @classmethod
    def from_bytes(cls, content: bytes) -> "Plan":
        """A plan is code: its numbers are raw offsets and loop counts. Read only your own."""
        if len(content) < _HEADER.size or not content.startswith(_MAGIC):
            raise FormatError("this is not a plan")
        if (version := _HEADER.unpack_from(content)[1]) != VERSION:
            raise UnsupportedError(
                f"the plan has version {version}, and this vkpte reads {VERSION}"
            )
        try:
            return msgspec.msgpack.decode(memoryview(content)[_HEADER.size :], type=cls)
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            raise FormatError(f"the plan is damaged: {error}") from None


def _dispatch_with(dispatch: Dispatch, values: list[int], view: Callable[[View], View]) -> Dispatch:
    """This is most of what a new size costs, so it calls no function for a number."""
    parameters, demand = bytearray(dispatch.parameters), dispatch.demand
    for offset, word in dispatch.variable_words:
        _WORD.pack_into(parameters, offset, values[word.index])
    operands = list(dispatch.operands)
    for slot, each in enumerate(operands):
        if each and Ref in (type(each.start), type(each.size)):
            start, size = [
                values[n.index] if type(n) is Ref else n for n in (each.start, each.size)
            ]
            operands[slot] = BufferRange(each.buffer, start, size, each.written)
    numbers = *dispatch.groups, dispatch.work
    x, y, z, work = [values[n.index] if type(n) is Ref else n for n in numbers]
    demand = demand and replace(demand, indices=view(demand.indices))
    return Dispatch(
        dispatch.pipeline,
        tuple(operands),
        bytes(parameters),
        (),
        (x, y, z),
        work,
        dispatch.can_fail,
        demand,
    )
