"""Turns shader launches into a plan: final pipelines, buffers, and each dispatch's numbers."""

import functools
import struct
from collections.abc import Callable, Sequence
from itertools import groupby
from typing import Any

from runtime_shim.compiler.launch import Link, ShaderLaunch
from runtime_shim.compiler.planner import Planner
from runtime_shim.compiler.shaders import Shader, manifest, spirv
from runtime_shim.compiler.shaders.pruning import prune, without_half_storage
from runtime_shim.compiler.symbolic import Expr, Symbols, float32_bits, is_float
from runtime_shim.compiler.tensor import (
    F16,
    Axis,
    OperandRange,
    Scratch,
    SplatOrIota,
    State,
    Storage,
    Tensor,
    Weight,
    range_of,
)
from runtime_shim.limits import FLOAT16, STORAGE16
from serialization.errors import UnsupportedError
from serialization.plan import (
    HALF_OVERFLOW,
    Activation,
    Backup,
    Buffer,
    BufferRange,
    Demand,
    Dispatch,
    Loop,
    Pipeline,
    Plan,
    StateBuffer,
    View,
)
from serialization.plan.packing import INT_MAX, INT_MIN

# These follow common.glsl.
MAX_AXES = 16
_FIRST_ENCODING = 64
_ERRORS = {  # By the codes in common.glsl and formulas.glsl.
    1: "index {value} is out of range for an axis of size {limit}",
    2: "an int64 result does not fit the device's 32-bit integers",
    3: "integer division by zero",
    HALF_OVERFLOW: "a result of {number:.3g} is past float16's 65,504; export again with "
    "example inputs like these, or without precision='fp16' and with cache_precision='fp32'",
    5: "the condition is false",
}


class Encoder:
    """Collects one plan. Give it the launches in order."""

    def __init__(
        self,
        planner: Planner,
        symbols: Symbols,
        inputs: Sequence[Tensor | None],
        outputs: Sequence[Tensor | int],
    ) -> None:
        self._planner, self._symbols, self._number = planner, symbols, symbols.number
        self._inputs, self._outputs = inputs, outputs
        self._launches: list[ShaderLaunch] = []
        self._dispatches: list[Dispatch] = []
        self._pipelines: dict[Pipeline, int] = {}
        self.buffers: dict[Storage, int] = {}
        self._lifetimes: list[list[int]] = []
        self._last_writes: dict[Storage, int] = {}
        saved = (t for backup in planner.worklist.backups for t in (backup.offsets, backup.values))
        self.outliving = [t.storage for t in (*outputs, *saved) if isinstance(t, Tensor)]
        """The storages that are read after the last dispatch."""
        for tensor in filter(None, inputs):
            self._use(tensor.storage, -1)

    def add(self, launch: ShaderLaunch) -> None:
        threads, limits, position = launch.threads, self._planner.limits, len(self._dispatches)
        if len(launch.axes) > MAX_AXES or threads > INT_MAX - launch.workgroup:
            raise UnsupportedError(f"{threads:,} threads over {len(launch.axes)} axes are too many")
        shader, groups = manifest()[launch.shader], -(-threads // launch.workgroup)
        x, y, z = _grid(groups, limits.max_groups)
        words = [groups, x, y, launch.calls[0]] + [0] * 4 * len(shader.operands)
        ranges: list[OperandRange | None] = [None] * len(shader.operands)
        constants, stores_halves = _constants(launch, shader), False
        for name, tensor in launch.operands.items():
            slot, written = shader.operands.index(name), name in shader.outputs
            ranges[slot], words[4 + 4 * slot] = _bind(tensor, written, self._planner)
            constants[_FIRST_ENCODING + slot] = int(tensor.storage.encoding)
            stores_halves |= written and tensor.storage.encoding == F16
        typed: list[Any] = [*(t.storage for t in launch.operands.values()), *launch.chain]
        has_halves = any(each.encoding == F16 for each in typed)
        checks_halves = stores_halves and launch.checks_halves
        can_fail = launch.can_fail or checks_halves
        for name, value in (
            ("CHECKS_HALVES", checks_halves),
            ("HALF_STORAGE", stores_halves and STORAGE16 in limits.features),
            ("HALVES_BY_BITS", has_halves and limits.software and FLOAT16 not in limits.features),
        ):
            constants[shader.constants[name]] = int(value)
        pipeline = _final_pipeline(
            launch.shader,
            tuple(sorted(constants.items())),
            _binding_indices(ranges, can_fail, limits.max_bindings),
            limits.subgroup_size if shader.subgroups and limits.requires_subgroup_size else 0,
        )
        number, demand = self._number, launch.demand
        self._launches.append(launch)
        self._dispatches.append(
            Dispatch(
                self._pipelines.setdefault(pipeline, len(self._pipelines)),
                tuple([each and self._range(each, position) for each in ranges]),
                *self._parameters(words + _own_words(launch, shader)),
                (number(x), number(y), number(z)),
                number(launch.work),
                can_fail,
                demand and Demand(self._view(demand.indices, position), demand.start, demand.stop),
            )
        )

    def plan(self, call_name: Callable[[int], str]) -> Plan:
        end, number = len(self._dispatches), self._number
        inputs = tuple(self._view(tensor, -1) if tensor else None for tensor in self._inputs)
        outputs = [
            self._view(o, end) if isinstance(o, Tensor) else number(o) for o in self._outputs
        ]
        backups = tuple(
            Backup(
                self._view(Tensor(state, state.encoding, at.shape, at.strides, at.offset), end),
                None if isinstance(jumps.storage, SplatOrIota) else self._view(jumps, end),
                self._view(values, end),
                self._last_writes[values.storage] + 1,
            )
            for state, at, jumps, values in self._planner.worklist.backups
        )
        loops = self._loops()
        buffers = tuple(map(self._buffer, self.buffers, self._lifetimes))
        pairs = zip(self._launches, self._dispatches, strict=True)
        calls = {call: call_name(call) for each, d in pairs if d.can_fail for call in each.calls}
        return Plan(
            sizes=tuple(self._symbols.fixed),
            expressions=tuple(self._symbols.expressions),
            pipelines=tuple(self._pipelines),
            buffers=buffers,
            inputs=inputs,
            outputs=tuple(outputs),
            dispatches=tuple(self._dispatches),
            loops=loops,
            backups=backups,
            errors=_ERRORS if calls else {},
            calls=calls,
        )

    def _use(self, storage: Storage, position: int) -> int:
        """The storage's index among the buffers. It now lives until this dispatch at least."""
        if (index := self.buffers.get(storage)) is None:
            index = self.buffers[storage] = len(self.buffers)
            self._lifetimes.append([position, position])
        elif position > self._lifetimes[index][1]:
            self._lifetimes[index][1] = position
        return index

    def _range(self, operand: OperandRange, position: int) -> BufferRange:
        storage, start, size, written = operand
        if written:
            self._last_writes[storage] = position
        index = self._use(storage, position)
        return BufferRange(index, self._number(start), self._number(size), written)

    def _view(self, tensor: Tensor, position: int) -> View:
        shape, strides = (tuple(map(self._number, each)) for each in (tensor.shape, tensor.strides))
        index = self._use(tensor.storage, position)
        return View(index, shape, strides, self._number(tensor.offset))

    def _parameters(self, words: list[Any]) -> tuple[bytes, tuple[tuple[int, Any], ...]]:
        """The bytes with zero for each symbolic word, and those words by their offsets."""
        variable = [(4 * at, word) for at, word in enumerate(words) if type(word) is Expr]
        for offset, _ in variable:
            words[offset // 4] = 0
        references = tuple([(offset, self._number(word)) for offset, word in variable])
        return struct.pack(f"<{len(words)}i", *words), references

    def _loops(self) -> tuple[Loop, ...]:
        """Also makes whatever a loop uses live through all of it, for its next round."""
        loops, start = [], 0
        for repeat, body in groupby(self._launches, lambda launch: launch.loop):
            stop = start + len(list(body))
            if repeat:
                loops.append(Loop(start, stop, self._number(repeat.count)))
                for operand in (o for d in self._dispatches[start:stop] for o in d.operands if o):
                    life = self._lifetimes[operand.buffer]
                    life[:] = min(life[0], start), max(life[1], stop - 1)
            start = stop
        return tuple(loops)

    def _buffer(self, storage: Storage, lifetime: Sequence[int]) -> Buffer:
        if isinstance(storage, Weight):
            return storage.record
        if isinstance(storage, State):
            shape = tuple(map(self._number, storage.tensor.shape))
            return StateBuffer(storage.name, storage.initial.record, storage.whole_shape, shape)
        return Activation(storage.encoding, self._number(storage.nbytes), *lifetime)


@functools.cache
def _final_pipeline(
    name: str, constants: tuple[tuple[int, int], ...], bindings: tuple[int, ...], subgroup_size: int
) -> Pipeline:
    shader, values = manifest()[name], dict(constants)
    code = prune(spirv(name), values, (0, *bindings))
    if not values[shader.constants["HALF_STORAGE"]]:
        code = without_half_storage(code)
    return Pipeline(name, code, constants, bindings, shader.subgroups, subgroup_size)


def _constants(launch: ShaderLaunch, shader: Shader) -> dict[int, int]:
    """Specialisation constants by id. A string names one of a constant's cases."""
    ids, cases = shader.constants, shader.cases
    constants = {
        ids[name]: cases[f"{name}_{value.upper()}"] if isinstance(value, str) else int(value)
        for name, value in launch.constants.items()
    }
    if launch.chain:
        constants[ids["LINKS"]] = len(launch.chain)
    for number, link in enumerate(launch.chain):
        constants[ids[f"OP{number}"]] = cases[f"OP_{link.op.upper()}"]
        constants[ids[f"FORM{number}"]] = link.form
    return constants


def _binding_indices(
    ranges: Sequence[OperandRange | None], can_fail: bool, most: int
) -> tuple[int, ...]:
    """The binding of each operand, and then of the status word. What goes unused gets the first.

    Usually each has its own. On a device with too few, activations share one, which then covers
    the arena between them.
    """
    homes: list[object] = [each and slot + 1 for slot, each in enumerate(ranges)]
    if len(ranges) - homes.count(None) + can_fail > most:
        homes = list(map(_home, ranges))
    homes.append("status" if can_fail else None)
    distinct = [home for at, home in enumerate(homes) if home and homes.index(home) == at]
    if len(distinct) > most:
        raise UnsupportedError(f"it needs {len(distinct)} buffers, and the device binds {most}")
    return tuple([distinct.index(home) + 1 if home else 1 for home in homes])


def _home(operand: OperandRange | None) -> object:
    """Equal for ranges that are sure to lie in one buffer."""
    if operand is None or isinstance(operand.storage, Weight):
        return operand
    return Scratch if isinstance(operand.storage, Scratch) else operand.storage


def _bind(tensor: Tensor, written: bool, planner: Planner) -> tuple[OperandRange | None, int]:
    """The operand's range, and what the shader gets as its base."""
    storage = tensor.storage
    if not isinstance(storage, SplatOrIota):
        covered = range_of(tensor, planner.limits.alignment, written)
        if covered.size > planner.binding_bytes(storage):
            raise planner.too_large(tensor)
        if written and isinstance(storage, Weight):
            raise ValueError("it would write to a constant")
        return covered, tensor.offset - covered.start * 8 // storage.bits
    if storage.value is not None:
        return None, _word(storage.value)
    low, high = tensor.span()
    _word(low), _word(high - 1)
    return None, tensor.offset


def _word(number: Any) -> Any:
    """The bits of a float, or an integer that fits."""
    if is_float(number):
        return float32_bits(number)
    if not INT_MIN <= number <= INT_MAX:
        raise UnsupportedError(f"{number} does not fit the device's 32-bit integers")
    return number


def _grid(groups: int, cap: int) -> tuple[int, int, int]:
    z = -(-groups // cap**2)
    if z > cap:
        raise UnsupportedError(f"{groups:,} workgroups are more than the device's grid holds")
    y = -(-groups // (cap * z))
    return -(-groups // (y * z)), y, z


def _own_words(launch: ShaderLaunch, shader: Shader) -> list[Any]:
    """The parameters after the operands: the links, the arguments padded to fours, and the axes."""
    if launch.arguments.keys() != shader.arguments.keys():
        name = min(launch.arguments.keys() ^ shader.arguments.keys())
        problem = "needs the" if name in shader.arguments else "has no"
        raise TypeError(f"the shader {launch.shader} {problem} argument {name!r}")
    words = [word for link in launch.chain for word in _link_words(link)]
    words += [0] * 4 * (shader.links - len(launch.chain))
    for name, kind in shader.arguments.items():
        words.append(
            float32_bits(launch.arguments[name]) if kind == "f" else launch.arguments[name]
        )
    words += [0] * (-len(shader.arguments) % 4)
    for axis in launch.axes:
        words += _axis_words(axis)
    return words


def _link_words(link: Link) -> list[int]:
    numbers = [_word(each) if isinstance(each, int | float | Expr) else 0 for each in link.sources]
    return [*numbers, *[0] * (3 - len(numbers)), link.call]


def _axis_words(axis: Axis) -> list[int]:
    """n // size is (mulhi(n, magic) + n) >> shift for every n below 2**31."""
    size, strides = axis
    shift = (size - 1).bit_length()
    magic = ((1 << shift) - size) * 2**32 // size + 1
    signed = (magic + 2**31) % 2**32 - 2**31
    return [size, signed, shift, 0, *strides, *[0] * (4 - len(strides))]
