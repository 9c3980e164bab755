"""Turns plans into the records of a compiled file, and keeps what they have in common once."""

import math
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from serialization import UnsupportedError
from serialization.dtypes import ScalarType
from serialization.io.byte_range import ByteRange
from serialization.model import Model
from serialization.named_data import promised_digest
from serialization.plan import (
    Activation,
    BufferRange,
    Dispatch,
    PackedWeight,
    Pipeline,
    Plan,
    StateBuffer,
    View,
    compiled,
)
from serialization.plan.compiled import NONE, BufferKind, PackingKind, Value
from serialization.plan.expressions import FUNCTIONS, Ref
from serialization.plan.packing import Encoding, Plain, ScalePanels

_Key = TypeVar("_Key", bound=Hashable)
_FUNCTION_NUMBERS = {name: number for number, name in enumerate(FUNCTIONS)}
_LARGEST_PIECE = 1 << 30  # Vulkan promises allocations of this size.


def _number(table: dict[_Key, int], key: _Key) -> int:
    return table.setdefault(key, len(table))


def _held_as(encoding: Encoding) -> ScalarType:
    return ScalarType[encoding.numpy.name]


class Tables:
    """What all the plans of a file share."""

    def __init__(self) -> None:
        self.sections = compiled.Sections()
        self.weights: dict[compiled.StoredPiece, int] = {}
        self.states: dict[tuple[str, compiled.StoredState], int] = {}
        self.errors: dict[int, str] = {}
        self._keys: dict[str, int] = {}
        self._pipelines: dict[Pipeline, int] = {}

    def blobs(self, model: Model, data: Mapping[str, ByteRange]) -> tuple[compiled.StoredBlob, ...]:
        """Only a blob whose key is no SHA256 is read."""
        return tuple(
            compiled.StoredBlob(
                key,
                0 if key in model.data else data[key].offset,
                data[key].size,
                bytes.fromhex(promised_digest(key) or data[key].sha256()),
                model.describe(key),
            )
            for key in self._keys
        )

    def pipeline(self, each: Pipeline) -> int:
        if each not in self._pipelines:
            code, bindings = self.sections.add(each.code), max(each.bindings)
            fields = each.shader, code, each.constants, bindings, each.full_subgroups
            self._pipelines[each] = self.sections.add(compiled.StoredPipeline(*fields))
        return self._pipelines[each]

    def weight(self, each: PackedWeight, start: int, size: int) -> int:
        packing, blobs = each.packing, tuple(_number(self._keys, key) for key in each.keys)
        shape: tuple[Any, ...]
        if isinstance(packing, Plain):
            layout, shape = PackingKind.PLAIN, (1, packing.units, 1, 1, 1, False)
        else:
            layout = (
                PackingKind.SCALE_PANELS if isinstance(packing, ScalePanels) else PackingKind.PANELS
            )
            sides = packing.groups, packing.columns, packing.channels
            shape = *sides, packing.taps, packing.merged, packing.swap_nibbles
        types = packing.source, _held_as(packing.encoding)
        fields = blobs, layout, *types, *shape, start, size
        return _number(self.weights, compiled.StoredPiece(*fields))

    def state(self, each: StateBuffer, is_cache: bool) -> int:
        initial = self.weight(each.initial, 0, each.initial.nbytes)
        heads = math.prod(each.whole_shape[:-2]) if is_cache else 1
        return _number(self.states, (each.name, compiled.StoredState(initial, heads)))

    def add(
        self, plan: Plan, sources: Sequence[int], results: Sequence[int], caches: Sequence[str] = ()
    ) -> int:
        """Gives the plan's section. `sources` and `results` are those of its `EntryPoint`."""
        self.errors |= plan.errors
        return self.sections.add(_Lowering(self, plan, caches).record(sources, results))


class _Lowering:
    def __init__(self, tables: Tables, plan: Plan, caches: Sequence[str]) -> None:
        self._tables, self._plan, self._caches = tables, plan, caches
        self._constants: dict[tuple[str, Any], int] = {}
        self._buffers: dict[compiled.StoredBuffer | int, int] = {}
        self._first_expression = 0

    def record(self, sources: Sequence[int], results: Sequence[int]) -> compiled.StoredPlan:
        """It is made twice, because the expressions' values come after all the constants."""
        self._record(sources, results)
        self._first_expression = len(self._plan.sizes) + len(self._constants)
        self._buffers.clear()
        return self._record(sources, results)

    def _record(self, sources: Sequence[int], results: Sequence[int]) -> compiled.StoredPlan:
        plan, value = self._plan, self._value
        expressions = [(_FUNCTION_NUMBERS[f], value(x), value(y)) for f, x, y in plan.expressions]
        inputs = tuple(map(self._tensor, sources, plan.inputs))
        outputs = tuple(self._tensor(port, plan.outputs[at]) for port, at in enumerate(results))
        latest: dict[tuple[int, int], tuple[int, list[Any]]] = {}
        dispatches = tuple(self._dispatch(*pair, latest) for pair in enumerate(plan.dispatches))
        loops = tuple((each.start, each.stop, value(each.count)) for each in plan.loops)
        buffers = tuple(self._activation(b) if isinstance(b, int) else b for b in self._buffers)
        constants = tuple(number for _, number in self._constants)
        return compiled.StoredPlan(
            constants, tuple(expressions), buffers, inputs, outputs, dispatches, loops
        )

    def _value(self, number: Any) -> Value:
        sizes = len(self._plan.sizes)
        if type(number) is Ref:
            return number.index + (0 if number.index < sizes else self._first_expression - sizes)
        if isinstance(number, float):
            return sizes + _number(self._constants, (number.hex(), number))
        if not -(2**63) <= number < 2**63:
            raise UnsupportedError(f"a plan has the number {number}, which 64 bits do not hold")
        return sizes + _number(self._constants, ("", int(number)))

    def _activation(self, index: int) -> compiled.StoredBuffer:
        each = self._plan.buffers[index]
        assert isinstance(each, Activation)
        size = each.encoding.bits, self._value(each.nbytes)
        return compiled.StoredBuffer(BufferKind.ACTIVATION, 0, *size, each.first, each.last)

    def _tensor(self, port: int, view: View | Any) -> compiled.StoredTensor:
        held_as = _held_as(self._plan.buffers[view.buffer].encoding)
        place = self._value(view.offset), tuple(map(self._value, view.shape))
        return compiled.StoredTensor(port, _number(self._buffers, view.buffer), held_as, *place)

    def _operand(self, slot: int, binding: int, operand: BufferRange) -> compiled.StoredOperand:
        each, start = self._plan.buffers[operand.buffer], operand.start
        key: compiled.StoredBuffer | int = operand.buffer
        if isinstance(each, PackedWeight):
            piece = 0, each.nbytes
            if each.nbytes > _LARGEST_PIECE:
                piece, start = (operand.start, operand.size), 0
                if Ref in map(type, piece):
                    raise UnsupportedError(f"a weight of {each.nbytes:,} bytes is too large")
            which, size = self._tables.weight(each, *piece), self._value(piece[1])
            key = compiled.StoredBuffer(BufferKind.WEIGHT, which, each.encoding.bits, size)
        elif isinstance(each, StateBuffer):
            is_cache = each.name in self._caches
            which = self._tables.state(each, is_cache)
            size = self._value(each.shape[-2] if is_cache else 1)
            slots = each.whole_shape[-2] if is_cache else 1
            key = compiled.StoredBuffer(
                BufferKind.STATE, which, each.encoding.bits, size, slots=slots
            )
        place = _number(self._buffers, key), self._value(start), self._value(operand.size)
        return compiled.StoredOperand(slot, binding, *place, operand.written)

    def _dispatch(
        self, position: int, each: Dispatch, latest: dict[tuple[int, int], tuple[int, list[Any]]]
    ) -> compiled.StoredDispatch:
        """`latest` has the position and the words of the last dispatch of each pipeline."""
        pipeline, words = self._plan.pipelines[each.pipeline], _words(each)
        like, before = latest.get((each.pipeline, len(words)), (NONE, [0] * len(words)))
        latest[each.pipeline, len(words)] = position, words
        operands = enumerate(zip(pipeline.bindings, each.operands, strict=False))
        x, y, z = map(self._value, each.groups)
        return compiled.StoredDispatch(
            self._tables.pipeline(pipeline),
            (x, y, z),
            self._value(each.work),
            pipeline.bindings[-1] if each.can_fail else 0,
            tuple(self._operand(slot, at, operand) for slot, (at, operand) in operands if operand),
            len(words),
            like,
            tuple((at, self._value(word)) for at, word in enumerate(words) if word != before[at]),
        )


def _words(dispatch: Dispatch) -> list[Any]:
    words: list[Any] = np.frombuffer(dispatch.parameters, "<i4").tolist()
    for offset, word in dispatch.variable_words:
        words[offset // 4] = word
    return words
