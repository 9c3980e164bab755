"""Turns a shader launch into a dispatch: a pipeline's key, windows, and parameter bytes."""

import functools
import struct
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from runtime_shim.compiler.launch import Demand, Link, ShaderLaunch
from runtime_shim.compiler.planner import Planner
from runtime_shim.compiler.shaders import Shader, manifest
from runtime_shim.compiler.tensor import (
    F16,
    INT_MAX,
    INT_MIN,
    Axis,
    OperandRange,
    Scratch,
    SplatOrIota,
    Storage,
    Tensor,
    range_of,
)
from runtime_shim.player.device.features import STORAGE16
from runtime_shim.player.device.pipelines import Kernel
from runtime_shim.player.weight import Weight
from serialization.errors import UnsupportedError


def routes_of(windows: Sequence[OperandRange | None], can_fail: bool, most: int) -> tuple[int, ...]:
    """The binding of each operand, and then of the status word. What goes unused gets the first.

    Usually each has its own. On a device with too few, activations share one, which then covers
    the arena between them.
    """
    homes: list[Hashable] = [window and slot + 1 for slot, window in enumerate(windows)]
    if len(windows) - homes.count(None) + can_fail > most:
        homes = list(map(_home, windows))
    homes.append("status" if can_fail else None)
    numbers = {home: at for at, home in enumerate(dict.fromkeys(filter(None, homes)), 1)}
    if len(numbers) > most:
        raise UnsupportedError(f"it needs {len(numbers)} buffers, and the device binds {most}")
    return tuple([numbers.get(home, 1) for home in homes])


def _home(window: OperandRange | None) -> Hashable:
    """Equal for windows that are sure to lie in one buffer."""
    if window is None or isinstance(window.storage, Weight):
        return window
    return Scratch if isinstance(window.storage, Scratch) else window.storage


# These follow common.glsl.
OPERANDS_AT, OPERAND_BYTES = 16, 16
MAX_AXES = 16
_FIRST_ENCODING = 64

_kernel = functools.cache(Kernel)


class Dispatch(NamedTuple):
    kernel: Kernel
    windows: tuple[OperandRange | None, ...]
    """By operand. None where an operand is absent or needs no memory."""
    can_fail: bool
    parameters: bytes
    groups: tuple[int, int, int]
    work: int
    calls: tuple[int, ...]
    """The positions in the graph's chain of the calls that it belongs to."""
    demand: Demand | None = None

    @property
    def storages(self) -> list[Storage]:
        """Those that it binds, and the one that says whether it runs."""
        bound = [window.storage for window in self.windows if window]
        return [*bound, self.demand.indices.storage] if self.demand else bound


def encode(launch: ShaderLaunch, planner: Planner) -> Dispatch:
    threads, axes, limits = launch.threads, launch.axes, planner.limits
    if len(axes) > MAX_AXES or threads > INT_MAX - launch.workgroup:
        raise UnsupportedError(f"{threads:,} threads over {len(axes)} axes are too many")
    shader = manifest()[launch.shader]
    groups = -(-threads // launch.workgroup)
    grid = _grid(groups, limits.max_groups)
    header = [groups, grid[0], grid[1], launch.calls[0]] + [0] * 4 * len(shader.operands)
    windows: list[OperandRange | None] = [None] * len(shader.operands)
    constants, stores_halves = _constants(launch, shader), False
    bound: dict[tuple[int, bool], tuple[OperandRange | None, int]] = {}
    for name, tensor in launch.operands.items():
        slot, written = shader.operands.index(name), name in shader.outputs
        if (key := (id(tensor), written)) not in bound:  # A stand-in repeats another operand.
            bound[key] = _bind(tensor, written, planner)
        windows[slot], header[4 + 4 * slot] = bound[key]
        constants.append((_FIRST_ENCODING + slot, int(tensor.storage.encoding)))
        stores_halves |= written and tensor.storage.encoding == F16
    can_fail = launch.can_fail
    if stores_halves and launch.checks_halves:
        can_fail = True
        constants.append((shader.constants["CHECKS_HALVES"], 1))
    if stores_halves and STORAGE16 in limits.features:
        constants.append((shader.constants["HALF_STORAGE"], 1))
    if launch.arguments.keys() != shader.arguments.keys():
        name = min(launch.arguments.keys() ^ shader.arguments.keys())
        problem = "needs the" if name in shader.arguments else "has no"
        raise TypeError(f"the shader {launch.shader} {problem} argument {name!r}")
    parameters = b"".join(
        [
            struct.pack(f"<{len(header)}i", *header),
            *map(_packed_link, launch.chain),
            bytes(16 * (shader.links - len(launch.chain))),
            shader.layout.pack(*map(launch.arguments.__getitem__, shader.arguments)),
            *map(_packed_axis, axes),
        ]
    )
    routes = routes_of(windows, can_fail, limits.max_bindings)
    kernel = _kernel(launch.shader, routes, tuple(sorted(constants)))
    return Dispatch(
        kernel, tuple(windows), can_fail, parameters, grid, launch.work, launch.calls, launch.demand
    )


@functools.lru_cache(4096)
def _numbered(
    name: str, constants: tuple[tuple[str, int | str], ...]
) -> tuple[tuple[int, int], ...]:
    """Specialisation constants by id. A string names one of a constant's cases."""
    shader = manifest()[name]
    return tuple(
        (
            shader.constants[key],
            shader.cases[f"{key}_{value.upper()}"] if isinstance(value, str) else int(value),
        )
        for key, value in constants
    )


def _constants(launch: ShaderLaunch, shader: Shader) -> list[tuple[int, int]]:
    constants = list(_numbered(launch.shader, tuple(launch.constants.items())))
    if launch.chain:
        constants.append((shader.constants["LINKS"], len(launch.chain)))
    for number, link in enumerate(launch.chain):
        constants.append((shader.constants[f"OP{number}"], shader.cases[f"OP_{link.op.upper()}"]))
        constants.append((shader.constants[f"FORM{number}"], link.form))
    return constants


def _bind(tensor: Tensor, written: bool, planner: Planner) -> tuple[OperandRange | None, int]:
    """The operand's window, and what the shader gets as its base."""
    storage = tensor.storage
    if not isinstance(storage, SplatOrIota):
        window = range_of(tensor, planner.limits.alignment, written)
        if window.size > planner.binding_bytes(storage):
            raise planner.too_large(tensor)
        if written and isinstance(storage, Weight):
            raise ValueError("it would write to a constant")
        return window, tensor.offset - window.start * 8 // storage.bits
    if storage.value is not None:
        return None, _word(storage.value)
    low, high = tensor.span()
    _word(low), _word(high - 1)
    return None, tensor.offset


def _word(number: float) -> int:
    """The bits of a float, or an integer that fits."""
    if isinstance(number, float):
        return int(struct.unpack("<i", struct.pack("<f", number))[0])
    if not INT_MIN <= number <= INT_MAX:
        raise UnsupportedError(f"{number} does not fit the device's 32-bit integers")
    return number


def _grid(groups: int, cap: int) -> tuple[int, int, int]:
    z = -(-groups // cap**2)
    if z > cap:
        raise UnsupportedError(f"{groups:,} workgroups are more than the device's grid holds")
    y = -(-groups // (cap * z))
    return -(-groups // (y * z)), y, z


def _packed_link(link: Link) -> bytes:
    numbers = [_word(source) if isinstance(source, int | float) else 0 for source in link.sources]
    return struct.pack("<4i", *numbers, *[0] * (3 - len(numbers)), link.call)


@functools.lru_cache(1024)
def _packed_axis(axis: Axis) -> bytes:
    """n // size is (mulhi(n, magic) + n) >> shift for every n below 2**31."""
    size, strides = axis
    shift = (size - 1).bit_length()
    magic = (((1 << shift) - size) << 32) // size + 1
    return struct.pack("<iIi4x4i", size, magic, shift, *strides, *[0] * (4 - len(strides)))
