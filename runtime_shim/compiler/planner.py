"""What operators plan with: their call's context, scratch tensors, and the list of launches."""

import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from runtime_shim.compiler.launch import (
    WORKGROUP,
    Chain,
    Launch,
    LaunchDemand,
    Repeat,
    ShaderLaunch,
    Share,
)
from runtime_shim.compiler.shaders import manifest
from runtime_shim.compiler.symbolic import pinned
from runtime_shim.compiler.tensor import (
    F32,
    Axis,
    Scratch,
    SplatOrIota,
    State,
    Storage,
    Tensor,
    Weight,
    dense_strides,
    has_negative,
    range_of,
)
from runtime_shim.limits import Limits
from serialization.errors import InputError, UnsupportedError
from serialization.limits import MAX_DISPATCHES
from serialization.plan.packing import Encoding

_PADDING_BYTES = 64  # A kernel may widen a view to whole panels after it was found to fit.
_REMEMBERED = 32  # Results for one storage. Keys may be symbolic, so they are searched in a list.


class BudgetError(InputError):
    """A part of a weight that cannot be split is larger than the memory budget allows."""

    def __init__(self, message: str, piece_bytes: int = 0) -> None:
        super().__init__(message)
        self.piece_bytes = piece_bytes


class DeviceProfile(NamedTuple):
    """All that the compiler knows of a device."""

    limits: Limits
    tuned: Mapping[str, str] = {}
    """The fastest variant, by matrix product."""
    piece_bytes: int | None = None
    """While weights stream, the most bytes of one that may be bound at once. It then also pays to
    load only the experts and rows that a run uses."""
    int8_activations: bool = False
    """Whether the file lets products with quantised weights round their input."""


class TensorBackup(NamedTuple):
    """The old `values` of the elements of state at `places + offsets`, which a run overwrites."""

    state: State
    places: Tensor
    offsets: Tensor
    values: Tensor


class CallContext(NamedTuple):
    """What the graph says of the call that is being planned."""

    calls: tuple[int, ...] = (0,)
    """Its position in the graph. A fused launch that is being split has several."""
    checks_halves: bool = False
    """Whether its float16 results stand for float32 ones, and so must not overflow."""
    dtypes: Sequence[Encoding] = (F32,)
    """The dtypes of its results."""
    bounds: Sequence[int] = ()
    """The largest shape that the file allows its first result."""
    wanted: Sequence[bool] = (True,)
    """Which of its results anything reads."""
    in_place: bool = False
    """Whether it may overwrite its first argument."""
    demand: LaunchDemand | None = None
    """Set by `Planner.parts`, for the shader launches that read one part of a weight."""
    loop: Repeat | None = None


@dataclass
class Worklist:
    """What the calls of one graph have recorded."""

    launches: list[Launch] = field(default_factory=list)
    backups: list[TensorBackup] = field(default_factory=list)
    matmuls: list[tuple[Any, Any]] = field(default_factory=list)
    """Each matrix product's problem and launch, for tuning."""
    host_values: dict[Storage, Sequence[int]] = field(default_factory=dict)
    """The elements of the inputs that the plan depends on."""
    known: dict[Storage, list[tuple[object, Tensor]]] = field(default_factory=dict)
    """Results that several calls ask for."""
    appended: Collection[State] = ()
    """The caches that are written only in slots which still have their initial values."""


class Planner(NamedTuple):
    """One call's way to record launches, for one device. It touches no device."""

    profile: DeviceProfile
    worklist: Worklist
    call: CallContext = CallContext()

    @property
    def limits(self) -> Limits:
        return self.profile.limits

    @property
    def piece_bytes(self) -> int:
        """The most bytes of a weight that may be bound at once."""
        piece_bytes = self.profile.piece_bytes
        return self.limits.max_allocation_bytes if piece_bytes is None else piece_bytes

    def for_call(self, call: CallContext) -> "Planner":
        return Planner(self.profile, self.worklist, call)

    def repeated(self, count: int) -> "Planner":
        """What the result records runs `count` times, as a loop in the plan."""
        return self.for_call(self.call._replace(loop=Repeat(count)))

    def giving(self, dtype: Encoding) -> "Planner":
        """For an operator that is used as a step of another, whose result has another dtype."""
        return self.for_call(self.call._replace(dtypes=(dtype,)))

    @property
    def dtype(self) -> Encoding:
        """The dtype of the call's first result."""
        return self.call.dtypes[0]

    @property
    def origin(self) -> dict[str, Any]:
        """The fields that a launch takes from its call."""
        call = self.call
        return {"calls": call.calls, "checks_halves": call.checks_halves, "loop": call.loop}

    def empty(
        self, shape: Sequence[int], dtype: Encoding, order: Sequence[int] | None = None
    ) -> Tensor:
        """A new activation. `order` lists its axes from outermost to innermost."""
        if has_negative(shape):
            raise ValueError(f"{list(shape)} is not a shape")
        storage = Scratch(dtype, math.prod(shape))
        tensor = Tensor(storage, dtype, tuple(shape), dense_strides(shape, order))
        if storage.nbytes > self.limits.max_allocation_bytes:
            raise UnsupportedError(
                f"a tensor of shape {tensor.shape} needs {storage.nbytes:,} bytes, and the device "
                f"allocates at most {self.limits.max_allocation_bytes:,}; use smaller inputs"
            )
        return tensor

    def once(self, make: Callable[[], Tensor], source: Tensor, *key: object) -> Tensor:
        """What `make` gives for `source`, shared with the calls that ask with the same key."""
        if isinstance(source.storage, State):
            return make()
        known, whole_key = self.worklist.known.setdefault(source.storage, []), (source, *key)
        for other, result in known[-_REMEMBERED:]:
            if other == whole_key:
                return result
        known.append((whole_key, make()))
        return known[-1][1]

    def parts(
        self, weight: Tensor, indices: Tensor, rows_each: int = 1
    ) -> Iterator[tuple["Planner", int, int]]:
        """Divides the work of picking along a weight's first axis by the parts in the file.

        Gives a planner, a first index and a count for each. An index stands for `rows_each` rows.
        That planner's launches must write only for the indices in its range.
        """
        storage, count = weight.storage, weight.shape[0]
        step = storage.blob.part_rows // rows_each if isinstance(storage, Weight) else 0
        whole_units = step * weight.strides[0] % storage.granule == 0
        streams = self.profile.piece_bytes is not None
        if not (streams and step and whole_units and isinstance(indices.storage, Scratch)):
            yield self, 0, count
            return
        for start in range(0, count, step):
            demand = LaunchDemand(indices, start, min(start + step, count))
            yield self.for_call(self.call._replace(demand=demand)), start, demand.stop - start

    def binding_bytes(self, storage: Storage) -> int:
        limit = self.limits.max_binding_bytes
        return min(limit, self.piece_bytes) if isinstance(storage, Weight) else limit

    def fits(self, tensor: Tensor) -> bool:
        """Whether one binding can hold the view."""
        storage = tensor.storage
        if isinstance(storage, SplatOrIota):
            return True
        room = self.binding_bytes(storage) - _PADDING_BYTES
        return storage.nbytes + 16 <= room or range_of(tensor, self.limits.alignment).size <= room

    def too_large(self, tensor: Tensor) -> Exception:
        """The error for a view that does not fit and cannot be split."""
        size = range_of(tensor, self.limits.alignment).size + _PADDING_BYTES
        limit = self.limits.max_binding_bytes
        if size <= limit and isinstance(tensor.storage, Weight):
            label = tensor.storage.blob.label
            return BudgetError(f"{label} needs a memory_budget of more than this", size)
        return UnsupportedError(f"it needs {size:,} bytes at once, and the device binds {limit:,}")

    def check_room(self, launches: int) -> None:
        if len(self.worklist.launches) + launches > MAX_DISPATCHES:
            raise UnsupportedError(f"its work is past the limit of {MAX_DISPATCHES:,} dispatches")

    def record(self, launch: Launch) -> None:
        self.check_room(1)
        self.worklist.launches.append(launch)

    def launch(
        self,
        shader: str,
        threads: int,
        axes: Sequence[Axis],
        operands: Mapping[str, Tensor],
        *,
        workgroup: int = WORKGROUP,
        work: int | None = None,
        can_fail: bool = False,
        chain: Chain = (),
        shares: tuple[Share, ...] = (),
        **arguments: Any,
    ) -> None:
        """Record one run of a shader. Operands, arguments and constants go by their GLSL names."""
        if threads:
            names = sorted(arguments.keys() & manifest()[shader].constants.keys())
            constants = {name: pinned(arguments.pop(name)) for name in names}
            self.record(
                ShaderLaunch(
                    shader=shader,
                    threads=threads,
                    axes=axes,
                    operands=operands,
                    arguments=arguments,
                    constants=constants,
                    chain=chain,
                    workgroup=workgroup,
                    work=threads * 16 if work is None else work,
                    can_fail=can_fail,
                    shares=shares,
                    demand=self.call.demand,
                    **self.origin,
                )
            )
