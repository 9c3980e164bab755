"""A VK00 graph made ready to plan: operators looked up, constants and state found."""

import dataclasses
import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from runtime_shim.compiler.operators import OPERATORS, canonical_name
from runtime_shim.compiler.tensor import (
    BOOL,
    F16,
    F32,
    I32,
    I64,
    BlobInfo,
    Shape,
    State,
    Tensor,
    Weight,
    dense_strides,
)
from serialization.dtypes import ScalarType
from serialization.errors import FormatError, InputError, UnsupportedError
from serialization.plan import PackedWeight
from serialization.plan.packing import Encoding, Plain
from serialization.vk.graph import VkBytes, VkDataType, VkGraph, VkTensor
from serialization.vk.operator_names import (
    BFLOAT16_BITS,
    JOINED,
    PREPACK,
    REPLACEABLE,
    STATE,
    full_names,
)

# The host's type, the dtype on the device, and how a constant is held there.
_TYPES: dict[VkDataType, tuple[ScalarType, Encoding, Encoding]] = {
    VkDataType.BOOL: (ScalarType.bool, BOOL, Encoding.PACKED_U8),
    VkDataType.UINT8: (ScalarType.uint8, Encoding.U8, Encoding.PACKED_U8),
    VkDataType.INT8: (ScalarType.int8, Encoding.I8, Encoding.PACKED_I8),
    VkDataType.INT32: (ScalarType.int32, I32, I32),
    VkDataType.INT64: (ScalarType.int64, I64, I64),
    VkDataType.FLOAT16: (ScalarType.float16, F16, F16),
    VkDataType.FLOAT32: (ScalarType.float32, F32, F32),
    VkDataType.FLOAT64: (ScalarType.float64, F32, F32),
}
_BFLOAT16, _JOINED, _REPLACEABLE = map(canonical_name, (BFLOAT16_BITS, JOINED, REPLACEABLE))
_DECLARATIONS = {_BFLOAT16, _JOINED, _REPLACEABLE, canonical_name(STATE)}

_MAX_ELEMENTS = 1 << 16  # Of an input whose elements are used as sizes.
_FIRST_SLOTS = 256


Sizes = tuple[int | float, ...]
"""The arguments `slots`, `appends` and `best` of `sizes_of`, each input's shape or number, and then
the elements of the inputs that are used as sizes."""


def too_large(value: VkTensor, shape: Shape) -> str:
    return f"has shape {list(shape)}, but the file allows at most {list(value.dims)}"


def device_dtype(value: VkTensor) -> Encoding:
    return _TYPES[value.datatype][1]


def host_dtype(value: VkTensor) -> np.dtype:
    staged = value.staging_datatype
    return _TYPES[value.datatype if staged == VkDataType.UNSET else staged][0].numpy()


@dataclass(frozen=True)
class Step:
    call: int
    """Its position among the graph's calls."""
    name: str
    args: tuple[int, ...]
    output: int


class Graph:
    def __init__(
        self,
        source: VkGraph,
        label: str,
        blob_of: Callable[[VkBytes], BlobInfo],
        shared_states: dict[str, State],
        number: int = 0,
    ) -> None:
        """`number` is its place among a program's graphs, which share `shared_states`."""
        self._number = number
        self.source = source
        self.label = label
        self.leaves = source.leaves
        self.known: dict[int, Tensor] = {}
        """The values that exist before any call: constants and state."""
        self.states: dict[int, State] = {}
        self.named_states: set[int] = set()
        self.replaceable: list[tuple[list[str], PackedWeight]] = []
        """The weights that a caller may replace. Tied weights have several names."""
        self.caches: list[State] = []
        """The states that plans hold only in part. Set by whoever knows that no other uses them."""
        self.steps: list[Step] = []
        for index, value in enumerate(source.values):
            if isinstance(value, VkTensor) and value.datatype not in _TYPES:
                raise FormatError(f"{label}: value {index} has no data type")
            if isinstance(value, VkTensor) and value.constant_id >= 0:
                blob = blob_of(source.constants[value.constant_id])
                host, dtype, encoding = _TYPES[value.datatype]
                packing = Plain(host, encoding, math.prod(value.dims))
                self.known[index] = self._constant(blob, packing, dtype, value.dims)
        self.checked_halves = source.checked_halves()
        self._read_chain(shared_states)
        self.readers = Counter(self.leaves(source.output_ids))
        """How many arguments and outputs name each value."""
        for step in self.steps:
            self.readers.update(self.leaves(step.args))
        self.inputs = [source.values[index] for index in source.input_ids]
        self.size_inputs = self._inputs_used_as_sizes()

    def describe(self, call: int) -> str:
        return f"{self.label}, {self.call_name(call)}"

    def call_name(self, call: int) -> str:
        return f"call {call} ({self.source.chain[call].name})"

    def sizes_of(
        self, inputs: Sequence[Any], slots: int = 0, appends: bool = False, best: int = 0
    ) -> Sizes:
        """All that a plan depends on, for inputs that are arrays and numbers.

        `slots` is how much of its caches is held. With `appends`, the run writes only slots that
        still have their initial values, so the caches need no backup. With `best`, the plan has two
        more outputs: that many of the first one's largest values, and their indices.
        """
        sizes: list[int | float] = [slots, int(appends), best]
        for value, given in zip(self.inputs, inputs, strict=True):
            if not isinstance(value, VkTensor):
                sizes.append(given)
            elif len(given.shape) == len(value.dims):
                sizes += given.shape
            else:
                raise InputError(f"{self.label}: an input {too_large(value, given.shape)}")
        for position in self.size_inputs:
            sizes += np.asarray(inputs[position]).flat[:_MAX_ELEMENTS].tolist()
        return tuple(sizes)

    def written_states(self) -> set[State]:
        return {self.states[i] for step in self.steps for i in _targets(step) if i in self.states}

    def largest_inputs(self) -> list[np.ndarray | None]:
        """Zeros that take no memory, in each tensor's largest shape. A number's place has None."""
        return [
            np.broadcast_to(np.int8(0), value.dims) if isinstance(value, VkTensor) else None
            for value in self.inputs
        ]

    def _inputs_used_as_sizes(self) -> list[int]:
        """The positions of the inputs whose elements `select_as_symint` may read."""
        wanted: set[int] = set()
        for step in reversed(self.steps):
            if step.name == "et_vk.select_as_symint.default" or step.output in wanted:
                wanted.update(step.args[:1])
        inputs = enumerate(zip(self.source.input_ids, self.inputs, strict=True))
        return [at for at, (i, value) in inputs if i in wanted and isinstance(value, VkTensor)]

    def _constant(
        self, blob: BlobInfo, packing: Plain, dtype: Encoding, dims: Sequence[int]
    ) -> Tensor:
        if (needed := packing.source_offset(packing.units)) > blob.size:
            raise FormatError(
                f"{self.label}: {blob.label} has {blob.size} bytes, "
                f"but its shape {list(dims)} needs {needed}"
            )
        return Tensor(Weight(blob, packing), dtype, tuple(dims), dense_strides(dims))

    def _read_chain(self, shared_states: dict[str, State]) -> None:
        steps = []
        for position, call in enumerate(self.source.chain):
            if not call.args:
                raise FormatError(f"{self.describe(position)} has no output")
            steps.append(Step(position, canonical_name(call.name), call.args[:-1], call.args[-1]))
        supported = OPERATORS.keys() | _DECLARATIONS
        if unknown := sorted(
            {self.source.chain[s.call].name for s in steps if s.name not in supported}
        ):
            raise UnsupportedError(
                f"{self.label} calls {', '.join(map(repr, unknown))}, which this runtime does not "
                "have; a newer vkpte may, and your own need runtime_shim.register_shader"
            )
        for step in steps:
            if step.name == _JOINED:
                self.known[step.output] = self._joined(step)
            elif step.name in _DECLARATIONS:
                self._declare(step, shared_states)
            elif step.name == PREPACK and step.args[:1] and step.args[0] in self.known:
                self.known[step.output] = self.known[step.args[0]]
            else:
                self.steps.append(step)
        # A call that writes to a constant makes it state of this delegate alone.
        for step in self.steps:
            for index in _targets(step):
                if index in self.known and index not in self.states:
                    name = f"\0graph {self._number}, value {index}"  # No user's name starts so.
                    self._make_state(index, self._state(name, step, self.known[index], index))

    def _joined(self, step: Step) -> Tensor:
        """The constants one below the other. All but the last have one shape."""
        parts = [self.known.get(index) for index in self.leaves(step.args)]
        weights = [w for part in parts if part and isinstance(w := part.storage, Weight)]
        matrices = [part for part in parts if part and part.rank == 2 and part.count]
        if not parts or not len(parts) == len(weights) == len(matrices):
            raise FormatError(f"{self.describe(step.call)} needs constant matrices")
        first, (rows, width), packing = matrices[0], matrices[0].shape, weights[0].packing
        for part, weight in zip(matrices, weights, strict=True):
            is_alike = part.shape == (rows, width) or (
                part is matrices[-1] and part.shape[0] < rows and part.shape[1] == width
            )
            is_whole = weight.blob.size == packing.source_offset(part.count)
            if not (is_alike and is_whole and weight.packing.source == packing.source):
                raise FormatError(f"{self.describe(step.call)} has parts that differ")
        shape = sum(part.shape[0] for part in matrices), width
        keys = tuple(key for weight in weights for key in weight.blob.keys)
        if len(keys) != len(weights) or any(weight.blob.replaceable_as for weight in weights):
            raise FormatError(f"{self.describe(step.call)} needs parts that are plain constants")
        blob = BlobInfo(keys, sum(w.blob.size for w in weights), weights[0].blob.label, rows)
        whole = Plain(packing.source, packing.encoding, math.prod(shape))
        return self._constant(blob, whole, first.dtype, shape)

    def _declare(self, step: Step, shared_states: dict[str, State]) -> None:
        initial = self.known.get(step.args[0]) if step.args else None
        if initial is None or not isinstance(weight := initial.storage, Weight):
            raise FormatError(f"{self.describe(step.call)} needs a constant")
        if step.name == _BFLOAT16:
            packing = Plain(ScalarType.bfloat16, Encoding.BF16, initial.count)
            self.known[step.output] = self._constant(weight.blob, packing, F32, initial.shape)
            return
        names: list[Any] = [self.source.values[index] for index in self.leaves(step.args[1:])]
        if not names or not all(isinstance(name, str) for name in names):
            raise FormatError(f"{self.describe(step.call)} needs a name")
        if step.name == _REPLACEABLE:
            identity, label = (names[0], initial.shape), f"weight {names[0]!r}"
            blob = BlobInfo(weight.blob.keys, weight.blob.size, label, 0, identity)
            replaceable = Weight(blob, weight.packing)
            self.replaceable.append((names, replaceable.record))
            self.known[step.output] = dataclasses.replace(initial, storage=replaceable)
            return
        name = names[0]
        state = shared_states.setdefault(name, self._state(name, step, initial, step.output))
        if state.whole_shape != initial.shape:
            raise FormatError(f"{self.label}: the buffer {name!r} has two different shapes")
        self._make_state(step.output, state)
        self.named_states.add(step.output)

    def _state(self, name: str, step: Step, initial: Tensor, index: int) -> State:
        value, weight = self.source.values[index], initial.storage
        if not (isinstance(value, VkTensor) and isinstance(weight, Weight)):
            raise FormatError(f"{self.describe(step.call)} needs a tensor as value {index}")
        return State(name, weight, device_dtype(value), initial.shape)

    def _make_state(self, index: int, state: State) -> None:
        self.states[index] = state
        self.known[index] = state.tensor


def _targets(step: Step) -> list[int]:
    """The values that a call writes."""
    mutated = [step.args[at] for at in OPERATORS[step.name].mutates if at < len(step.args)]
    return [step.output, *mutated]


def in_place_calls(graph: Graph) -> set[int]:
    """Those whose result replaces their first argument, a buffer that nothing else reads."""
    write_backs = {
        (step.args[0], step.output)
        for step in graph.steps
        if step.name == "aten.clone.default" and step.args and step.output in graph.states
    }
    return {
        step.call
        for step in graph.steps
        if step.args
        and (step.output, step.args[0]) in write_backs
        and graph.readers[step.args[0]] == 1
    }


# Where each form of attention has the last key that a row sees. Keys and values are 1 and 2.
_LAST = {"cached_attention.default": 3, "attention.default": 6}
_VIEWS = full_names("expand_copy slice_copy:Tensor unsqueeze_copy view_copy")


class CachePair(NamedTuple):
    """One attention's keys and values, whose slots lie along the last axis but one."""

    keys: State
    values: State
    positions: int
    """Which of the graph's inputs says where they are written."""


def find_caches(graph: Graph) -> list[CachePair]:
    """A decoder's key-value caches, which need only be as long as the text so far.

    A cache is a buffer that is written only at the positions that an input gives, and read only by
    attention that looks no further than those positions.
    """
    producers = {step.output: step for step in graph.steps}
    in_place = in_place_calls(graph)

    def source(index: int) -> int:
        """The value whose elements a view repeats. A file's views may form a cycle."""
        for _ in graph.steps:
            if (step := producers.get(index)) is None or step.name not in _VIEWS or not step.args:
                break
            index = step.args[0]
        return index

    def bound(index: int) -> int:
        """The value whose elements this one's do not pass: itself, or a minimum's second."""
        step = producers.get(index := source(index))
        is_minimum = step and step.name == "aten.minimum.default" and len(step.args) > 1
        return source(step.args[1]) if step and is_minimum else index

    def written(index: int, positions: int) -> State | None:
        """The buffer, if `index` is its new value after a write at `positions`."""
        step = producers.get(index)
        if step is None or step.call not in in_place or step.name != "aten.index_put.default":
            return None
        state, indices = graph.states[step.args[0]], list(graph.leaves(step.args[1:2]))
        if not indices or len(indices) != state.tensor.rank - 1:
            return None
        whole = all(graph.source.values[each] is None for each in indices[:-1])
        return state if whole and source(indices[-1]) == positions else None

    def pairs() -> Iterator[CachePair]:
        for step in graph.steps:
            if len(step.args) <= (at := _LAST.get(step.name, len(step.args))):
                continue
            positions, both = bound(step.args[at]), step.args[1:3]
            keys, values = (written(index, positions) for index in both)
            # Each is read by this call and by its write-back, and by nothing else.
            alone = all(graph.readers[index] == 2 for index in both)
            if keys and values and alone and positions in graph.source.input_ids:
                yield CachePair(keys, values, graph.source.input_ids.index(positions))

    return list(pairs()) if graph.states else []


def own_caches(graph: Graph, users: Mapping[State, int]) -> tuple[list[State], int | None]:
    """The caches that may be held in part, as they have no second user, and their `positions`."""
    own = [pair for pair in find_caches(graph) if all(users[s] == 1 and s.size for s in pair[:2])]
    positions = own[0].positions if own else None
    return [state for pair in own if pair.positions == positions for state in pair[:2]], positions


def cache_sizes(caches: Sequence[State]) -> list[int]:
    """The numbers of slots that caches take as they grow."""
    most = max(state.whole_shape[-2] for state in caches)
    return sorted({min(_FIRST_SLOTS << n, most) for n in range(most.bit_length())})
