"""Finds plans that together serve every size that a method allows.

It takes a size that no plan serves yet, compiles for it with symbolic sizes, strikes out all those
that meet the plan's guards, and repeats.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from runtime_shim.ahead_of_time.entries import EntryPoint, first_axes
from runtime_shim.compiler.compilation import compile_symbolic
from runtime_shim.compiler.graph import cache_sizes
from runtime_shim.compiler.planner import DeviceProfile
from runtime_shim.compiler.symbolic import Symbols, pinned
from serialization import InputError, UnsupportedError, VkpteError
from serialization.extras.conditions import is_tie
from serialization.plan import Plan
from serialization.plan.expressions import FUNCTIONS, Expression, Ref

MAX_SIZES = 1 << 24
MAX_PLANS = 2048
_MAX_PINNED = 64  # Values of one axis that each have plans of their own.
_BLOCK = 1 << 15  # Sizes at a time. Each expression holds an array of this length.
_GUARDS = "eq", "ne", "lt", "le"

_ON_ARRAYS: dict[str, Callable[[Any, Any], Any]] = FUNCTIONS | {
    "min": np.minimum,
    "max": np.maximum,
    "bit_length": lambda x, _: np.frexp(x)[1].astype(np.int64),
    "isqrt": lambda x, _: np.sqrt(x).astype(np.int64),
    "trunc": lambda x, _: np.trunc(x).astype(np.int64),
    "ceil": lambda x, _: np.ceil(x).astype(np.int64),
    "float32": lambda x, _: x.astype(np.float32).astype(np.float64),
    "float32_bits": lambda x, _: x.astype(np.float32).view(np.int32).astype(np.int64),
}


class Covered(NamedTuple):
    """A plan, and the bounds of the sizes that it was needed for."""

    plan: Plan
    low: tuple[int, ...]
    high: tuple[int, ...]


class Domain:
    """A method's sizes. A point has a value for each axis that varies; tied axes count as one."""

    def __init__(self, entry: EntryPoint) -> None:
        slots = cache_sizes(entry.graph.caches) if entry.graph.caches else [0]
        ranges = [
            range(low, high + 1)
            for spec in entry.inputs
            for low, high in zip(spec.min_shape or (), spec.shape or (), strict=True)
        ]
        self._values: list[Sequence[int]] = [slots, *ranges]
        leader = list(range(len(self._values)))
        for condition in entry.conditions:
            if is_tie(condition.text):
                tied = {leader[entry.axes[size]] for size in condition.sizes}
                leader = [min(tied) if each in tied else each for each in leader]
        self._free = [at for at in sorted(set(leader)) if len(self._values[at]) > 1]
        self._rows = [self._free.index(at) if at in self._free else None for at in leader]
        self._fixed = [self._values[at][0] for at in leader]
        self.names = ["the cache's length"] + [
            f"{spec.name}.shape[{axis}]"
            for spec in entry.inputs
            for axis in range(len(spec.shape or ()))
        ]
        self.count = math.prod(len(self._values[at]) for at in self._free)
        if self.count > MAX_SIZES:
            axes = (f"{self.names[at]} up to {self._values[at][-1]:,}" for at in self._free)
            raise UnsupportedError(
                f"{entry.graph.label} allows {self.count:,} combinations of sizes, and the limit "
                f"is {MAX_SIZES:,}: {', '.join(axes)}; export it with tighter bounds"
            )

    def sizes(self, points: np.ndarray) -> list[np.ndarray]:
        """A point is a number below `count`. This gives each size's value at each point."""
        lengths = [len(self._values[at]) for at in self._free]
        places = np.unravel_index(points, lengths) if lengths else ()
        free = [
            np.array(values)[place] if isinstance(values, list) else place + values[0]
            for values, place in zip(map(self._values.__getitem__, self._free), places, strict=True)
        ]
        pairs = zip(self._rows, self._fixed, strict=True)
        return [np.full(len(points), fixed) if row is None else free[row] for row, fixed in pairs]

    def at(self, point: int) -> tuple[int, ...]:
        return tuple(int(each[0]) for each in self.sizes(np.array([point])))

    def variables(self, sizes: Sequence[int]) -> list[int]:
        """Sizes of 0 and 1 take paths of their own everywhere, and so stay plain numbers."""
        return [at for at, row in enumerate(self._rows) if row is not None and sizes[at] > 1]

    def line(self, sizes: Sequence[int], axis: int) -> list[np.ndarray]:
        """The sizes that differ from these only along one axis."""
        along = np.array(self._values[axis][:_BLOCK])
        pairs = zip(sizes, self._rows, strict=True)
        return [along if row == self._rows[axis] else np.full(len(along), n) for n, row in pairs]


def cover(entry: EntryPoint, profile: DeviceProfile) -> Iterator[Covered]:
    """Sizes that Python would refuse too, such as those that fail a condition, get no plan."""
    domain, refusal, served = Domain(entry), None, False
    left, pinned_at = np.arange(domain.count, dtype=np.int32), defaultdict[int, set[int]](set)
    for _ in range(MAX_PLANS):
        sizes = domain.at(left[-1])
        symbols, result = _trace(entry, profile, sizes, domain.variables(sizes))
        blocks = np.split(left, range(_BLOCK, len(left), _BLOCK))
        meets = np.concatenate([_meets(symbols, domain.sizes(each))[0] for each in blocks])
        meets[-1] = True
        points, left = left[meets], left[~meets]
        bounds = [(int(each.min()), int(each.max())) for each in domain.sizes(points)]
        for axis in domain.variables(sizes):
            pinned_at[axis].update(bounds[axis] if len(set(bounds[axis])) == 1 else ())
            if len(pinned_at[axis]) > _MAX_PINNED:
                raise _pinned_error(entry, symbols, domain, sizes, axis)
        if isinstance(result, Plan):
            _check_sample(entry, profile, result, domain.at(points[0]), sizes)
            served = True
            yield Covered(result, *zip(*bounds, strict=True))
        else:
            refusal = refusal or result
        if not len(left):
            if not served:
                raise refusal or InputError(f"{entry.graph.label}: no size meets its conditions")
            return
    raise UnsupportedError(
        f"{entry.graph.label} needs more than {MAX_PLANS:,} plans; export it with tighter bounds"
    )


def _compile(
    entry: EntryPoint, profile: DeviceProfile, symbols: Symbols
) -> Plan | VkpteError | None:
    """None if the sizes fail a condition. Whatever the result, `symbols` has its guards."""
    sizes, starts = symbols.sizes, first_axes(entry.inputs)
    named = {size: sizes[at] for size, at in entry.axes.items()}
    if not all(condition.holds(named) for condition in entry.conditions):
        return None
    inputs = [SimpleNamespace(shape=sizes[starts[at] : starts[at + 1]]) for at in entry.sources]
    try:
        # The C player rolls nothing back, so the caches need no backup.
        graph_sizes = entry.graph.sizes_of(inputs, sizes[0], appends=True)
        return compile_symbolic(entry.graph, profile, symbols, graph_sizes).plan
    except VkpteError as error:
        return error


def _trace(
    entry: EntryPoint, profile: DeviceProfile, sizes: Sequence[int], variables: Sequence[int]
) -> tuple[Symbols, Plan | InputError | None]:
    symbols = Symbols(sizes, variables)
    result = _compile(entry, profile, symbols)
    if variables and not (isinstance(result, Plan) and result.at(sizes)):
        # Only plain numbers give a verdict that counts.
        concrete = _compile(entry, profile, Symbols(sizes))
        if isinstance(concrete, Plan) or str(concrete) != str(result):
            for at in variables:
                pinned(symbols.sizes[at])
        result = concrete
    if isinstance(result, VkpteError) and not isinstance(result, InputError):
        raise result
    return symbols, result


def _meets(symbols: Symbols, sizes: Sequence[np.ndarray]) -> tuple[np.ndarray, int]:
    """Which points meet every guard, and the last expression that struck any out."""
    fixed = [each == own for each, own in zip(sizes, symbols.fixed, strict=True) if own is not None]
    places = np.flatnonzero(np.all([np.ones(len(sizes[0]), bool), *fixed], axis=0))
    values, alive, last = [each[places] for each in sizes], np.ones(len(places), bool), 0
    for number, expression in enumerate(symbols.expressions):
        values.append(result := _evaluated(expression, values))
        if expression[0] in _GUARDS and not result[alive].all():
            alive, last = alive & result, number
            if 2 * alive.sum() < len(alive):
                values, places, alive = (
                    [each[alive] for each in values],
                    places[alive],
                    alive[alive],
                )
            if not len(alive):
                break
    meets = np.zeros(len(sizes[0]), bool)
    meets[places[alive]] = True
    return meets, last


def _evaluated(expression: Expression, values: Sequence[np.ndarray]) -> Any:
    name, *arguments = expression
    with np.errstate(all="ignore"):  # Points that a guard has struck out may divide by zero.
        return _ON_ARRAYS[str(name)](*(values[a.index] if type(a) is Ref else a for a in arguments))


def _check_sample(
    entry: EntryPoint,
    profile: DeviceProfile,
    plan: Plan,
    sample: Sequence[int],
    traced: Sequence[int],
) -> None:
    """A size that reached the plan without a guard would make it wrong for other sizes."""
    if sample != traced and plan.at(sample) != _compile(entry, profile, Symbols(sample)):
        raise UnsupportedError(
            f"{entry.graph.label}: the plan made for the sizes {list(traced[1:])} is not right for "
            f"{list(sample[1:])}; export it with fixed sizes, and please report this"
        )


def _pinned_error(
    entry: EntryPoint, symbols: Symbols, domain: Domain, sizes: Sequence[int], axis: int
) -> UnsupportedError:
    call = symbols.calls.get(_meets(symbols, domain.line(sizes, axis))[1])
    cause = "a condition on its sizes" if call is None else entry.place(call)
    return UnsupportedError(
        f"{entry.graph.label}: {cause} needs a plan for each value of {domain.names[axis]}; "
        f"export it with that size fixed, or with at most {_MAX_PINNED} values"
    )
