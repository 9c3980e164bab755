"""What operators plan with: scratch tensors, and dispatches of shaders over views."""

import functools
import struct
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from runtime_shim.device.limits import Limits
from runtime_shim.device.pipelines import Kernel
from runtime_shim.shaders import manifest
from runtime_shim.tensor import (
    F16,
    F32,
    INT_MAX,
    INT_MIN,
    Axis,
    Encoding,
    Formula,
    Scratch,
    Storage,
    Tensor,
    constant,
    dense_strides,
)
from runtime_shim.weights.state import Backup, State
from runtime_shim.weights.weight import Weight
from serialization.errors import InputError, UnsupportedError
from serialization.limits import MAX_DISPATCHES
from serialization.rounding import round_up

WORKGROUP = 64

OPERANDS_AT, OPERAND_BYTES = 16, 16  # The layout of Parameters in common.glsl.
_MAX_OPERANDS, _MAX_AXES = 8, 16


class Window(NamedTuple):
    """The bytes of a storage that one binding covers."""

    storage: Storage
    start: int
    size: int
    written: bool


class BudgetError(InputError):
    """A part of a weight that cannot be split is larger than the memory budget allows."""

    def __init__(self, message: str, piece_bytes: int = 0) -> None:
        super().__init__(message)
        self.piece_bytes = piece_bytes


@dataclass(frozen=True, slots=True)
class Dispatch:
    kernel: Kernel
    windows: tuple[Window | None, ...]
    """By operand. None where an operand is absent or needs no memory."""
    can_fail: bool
    parameters: bytes
    groups: tuple[int, int, int]
    work: int
    call: int
    """The position in the graph's chain of the call that it belongs to."""


class Planner:
    """Collects the dispatches of one graph for one set of input shapes. It touches no device."""

    def __init__(self, limits: Limits, piece_bytes: int, tuned: Mapping[str, str]) -> None:
        self.limits = limits
        self.tuned = tuned
        """The fastest variant, by matrix product."""
        self.products: dict[Any, Any] = {}
        """One of each kind of matrix product that was planned, for tuning."""
        self.dispatches: list[Dispatch] = []
        self.backups: list[Backup] = []
        self.known_indices: dict[Hashable, Tensor] = {}
        """Index arithmetic that is already planned, by its operation and operands."""
        self._piece_bytes = piece_bytes
        self.host_values: dict[Storage, Sequence[int]] = {}
        """The elements of the inputs that the plan depends on."""
        # The rest describe the call that is being planned.
        self.call = 0
        self.dtypes: Sequence[Encoding] = (F32,)
        self.bounds: Sequence[int] = ()
        """The largest shape that the file allows its first result."""
        self.wanted: Sequence[bool] = (True,)
        """Which of its results anything reads."""
        self.in_place = False
        """Whether it may overwrite its first argument."""
        self.checks_halves = False
        """Whether its float16 results stand for float32 ones, and so must not overflow."""

    @property
    def dtype(self) -> Encoding:
        """The dtype of the call's first result."""
        return self.dtypes[0]

    def empty(
        self, shape: Sequence[int], dtype: Encoding, order: Sequence[int] | None = None
    ) -> Tensor:
        """A new activation. `order` lists its axes from outermost to innermost."""
        storage = Scratch(dtype, 0)
        tensor = Tensor(storage, dtype, (), ()).view(shape, dense_strides(shape, order))
        storage.size = tensor.count
        if storage.nbytes > self.limits.max_allocation_bytes:
            raise UnsupportedError(
                f"a tensor of shape {tensor.shape} needs {storage.nbytes:,} bytes, and the device "
                f"allocates at most {self.limits.max_allocation_bytes:,}; use smaller inputs"
            )
        return tensor

    def fits(self, tensor: Tensor) -> bool:
        """Whether one binding can hold the view."""
        if isinstance(tensor.storage, Formula):
            return True
        return self._window(tensor, False).size + 64 <= self._binding_bytes(tensor.storage)

    def too_large(self, tensor: Tensor) -> Exception:
        """The error for a view that does not fit and cannot be split."""
        size, limit = self._window(tensor, False).size + 64, self.limits.max_binding_bytes
        if size <= limit and isinstance(tensor.storage, Weight):
            label = tensor.storage.blob.label
            return BudgetError(f"{label} needs a memory_budget of more than this", size)
        return UnsupportedError(f"it needs {size:,} bytes at once, and the device binds {limit:,}")

    def note_backup(self, state: State, places: Tensor, offsets: Tensor, values: Tensor) -> None:
        """`values` have just been planned to hold what `state` has at places + offsets."""
        self.backups.append(Backup(state, places, offsets, values, len(self.dispatches)))

    def check_room(self, dispatches: int) -> None:
        if len(self.dispatches) + dispatches > MAX_DISPATCHES:
            raise UnsupportedError(f"its work is past the limit of {MAX_DISPATCHES:,} dispatches")

    def _binding_bytes(self, storage: Storage) -> int:
        limit = self.limits.max_binding_bytes
        return min(limit, self._piece_bytes) if isinstance(storage, Weight) else limit

    def _window(self, tensor: Tensor, written: bool) -> Window:
        storage, (low, high) = tensor.storage, tensor.span()
        if low < 0 or high > storage.size:
            raise ValueError(f"a view of shape {tensor.shape} reaches outside its tensor")
        bits, granule, alignment = storage.encoding.bits, storage.granule, self.limits.alignment
        start = low // granule * granule * bits // 8 // alignment * alignment
        end = round_up(round_up(high, granule) * bits, 128) // 8
        return Window(storage, start, end - start, written)

    def dispatch(
        self,
        shader: str,
        threads: int,
        axes: Sequence[Axis],
        operands: Mapping[str, Tensor],
        *,
        workgroup: int = WORKGROUP,
        work: int | None = None,
        can_fail: bool = False,
        **named: Any,
    ) -> None:
        """Run a shader. Its operands, arguments and constants are passed by their GLSL names."""
        if threads == 0:
            return
        self.check_room(1)
        if len(axes) > _MAX_AXES or threads > INT_MAX - workgroup:
            raise UnsupportedError(f"{threads:,} threads over {len(axes)} axes are too many")
        spec = manifest()[shader]
        groups = -(-threads // workgroup)
        grid = self._grid(groups)
        header = [groups, grid[0], grid[1], self.call] + [0] * 4 * _MAX_OPERANDS
        windows, constants = [], []
        for slot, name in enumerate(spec.operands):
            tensor, window = operands.get(name), None
            if tensor is not None:
                window, header[4 + 4 * slot] = self._bind(tensor, name in spec.outputs)
                constants.append((slot, int(tensor.storage.encoding)))
            windows.append(window)
        if self.checks_halves and any(
            w and w.written and w.storage.encoding == F16 for w in windows
        ):
            can_fail = named["CHECKS_HALVES"] = True
        arguments = [named.pop(name, 0) for name in spec.arguments]
        for name, value in named.items():
            number = spec.cases[f"{name}_{value.upper()}"] if isinstance(value, str) else value
            assert isinstance(number, int)
            constants.append((spec.constants[name], int(number)))
        layout = f"<{len(header)}i{''.join(spec.arguments.values())}{-len(arguments) % 4 * 4}x"
        parameters = struct.pack(layout, *header, *arguments) + b"".join(map(_packed_axis, axes))
        routes = self._routes(windows, can_fail)
        kernel = _kernel(shader, routes, tuple(sorted(constants)))
        work = threads * 16 if work is None else work
        self.dispatches.append(
            Dispatch(kernel, tuple(windows), can_fail, parameters, grid, work, self.call)
        )

    def _routes(self, windows: Sequence[Window | None], can_fail: bool) -> tuple[int, ...]:
        """The binding of each operand, and then of the status word. Usually each has its own.

        On a device with too few, activations share one, which then covers the arena between them.
        What goes unused shares the first.
        """
        if (count := len(windows) + can_fail) <= self.limits.max_bindings:
            return (*range(1, len(windows) + 1), count if can_fail else 1)
        homes = [*map(_home, windows), "status" if can_fail else None]
        distinct = list(dict.fromkeys(home for home in homes if home))
        if len(distinct) > self.limits.max_bindings:
            raise UnsupportedError(
                f"it needs {len(distinct)} buffers, and the device binds {self.limits.max_bindings}"
            )
        return tuple(distinct.index(home) + 1 if home else 1 for home in homes)

    def _bind(self, tensor: Tensor, written: bool) -> tuple[Window | None, int]:
        """The operand's window, and what the shader gets as its base."""
        storage = tensor.storage
        if not isinstance(storage, Formula):
            window = self._window(tensor, written)
            if window.size > self._binding_bytes(storage):
                raise self.too_large(tensor)
            if written and isinstance(storage, Weight):
                raise ValueError("it would write to a constant")
            return window, tensor.offset - window.start * 8 // storage.encoding.bits
        if isinstance(storage.value, float):
            return None, struct.unpack("<i", struct.pack("<f", storage.value))[0]
        low, high = tensor.span() if storage.value is None else (storage.value, storage.value + 1)
        if low < INT_MIN or high > INT_MAX + 1:
            extreme = low if low < INT_MIN else high - 1
            raise UnsupportedError(f"{extreme} does not fit the device's 32-bit integers")
        return None, tensor.offset if storage.value is None else storage.value

    def _grid(self, groups: int) -> tuple[int, int, int]:
        cap = self.limits.max_groups
        z = -(-groups // cap**2)
        if z > cap:
            raise UnsupportedError(f"{groups:,} workgroups are more than the device's grid holds")
        y = -(-groups // (cap * z))
        return -(-groups // (y * z)), y, z


def as_float32(value: float) -> float:
    """A float argument as the shader will see it. Too large a one becomes infinite."""
    storage = constant(value, F32).storage
    assert isinstance(storage, Formula) and storage.value is not None
    return storage.value


def _home(window: Window | None) -> Hashable:
    """Equal for windows that are sure to lie in one buffer."""
    if window is None or isinstance(window.storage, Weight):
        return window
    return Scratch if isinstance(window.storage, Scratch) else window.storage


_kernel = functools.cache(Kernel)


def _packed_axis(axis: Axis) -> bytes:
    """n // size is (mulhi(n, magic) + n) >> shift for every n below 2**31."""
    size, strides = axis
    shift = (size - 1).bit_length()
    magic = (((1 << shift) - size) << 32) // size + 1
    return struct.pack("<iIi4x4i", size, magic, shift, *strides, *[0] * (4 - len(strides)))
