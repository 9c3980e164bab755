"""Reading and writing at computed addresses. A bad index is reported, and never followed."""

from collections.abc import Iterator, Sequence
from typing import Any

from runtime_shim.kernels.elementwise import Operand, compute
from runtime_shim.kernels.splitting import Cut, Operands, shared_cuts, split, walk
from runtime_shim.planning.planner import Planner
from runtime_shim.tensor import I32, I64, INT_MAX, Tensor, constant
from runtime_shim.weights.state import State
from serialization.errors import UnsupportedError

_NO_OFFSET = constant(0, I32)


def checked(planner: Planner, index: Tensor, size: int, from_end: bool = False) -> Tensor:
    """With `from_end`, a negative index counts from the end instead of being an error."""
    if index.dtype.is_float:
        raise ValueError("indices must be integers")
    return _computed_once(planner, "index", index, size, int(from_end))


def offsets_of(planner: Planner, indices: Sequence[Tensor], strides: Sequence[int]) -> Tensor:
    """The sum of checked indices times strides."""
    total = _NO_OFFSET
    for index, stride in zip(indices, strides, strict=True):
        total = _computed_once(planner, "index_step", index, stride, total)
    return total


def _computed_once(planner: Planner, op: str, index: Tensor, *others: Operand) -> Tensor:
    """Every layer of a decoder writes its cache at the same positions."""
    key = op, index, *others
    if key not in planner.known_indices or isinstance(index.storage, State):
        planner.known_indices[key] = compute(planner, op, I32, index, *others)
    return planner.known_indices[key]


def take(planner: Planner, result: Tensor, x: Tensor, places: Tensor, offsets: Tensor) -> Tensor:
    """result = x's storage at places + offsets, where `places` is made from `x.addresses()`."""
    _addressed(planner, "take", "result", result, x, places, offsets)
    return result


def put(
    planner: Planner, x: Tensor, values: Tensor, places: Tensor, offsets: Tensor, how: str = "last"
) -> Tensor:
    """Fold `values` into x's storage at places + offsets. Only "last" can write float16."""
    values = values.expand(places.shape)
    if isinstance(x.storage, State) and places.count:
        old = take(planner, planner.empty(places.shape, x.dtype), x, places, offsets)
        planner.note_backup(x.storage, places, offsets, old)
    fails = x.dtype == I64
    _addressed(planner, "put", "value", values, x, places, offsets, can_fail=fails, FOLD=how)
    return x


def index_along(planner: Planner, x: Tensor, axis: int, index: Tensor) -> Tensor:
    """Pick along one axis with a vector of indices that are known to be in range."""
    offsets = offsets_of(planner, [index], [x.strides[axis]]).with_trailing(x.rank - 1 - axis)
    places = x.addresses().with_axis(axis, index.shape, [0])
    return take(planner, planner.empty(places.shape, x.dtype, x.order), x, places, offsets)


def _windows(planner: Planner, x: Tensor) -> Iterator[Operands]:
    low, high = x.span()
    if high > INT_MAX:
        raise UnsupportedError(f"it indexes {high:,} elements, and addresses have 31 bits")
    whole = x.view([high - low], [1], low - x.offset)
    return split(planner, {"window": whole}, [Cut({"window": 0}, x.storage.granule)], INT_MAX)


def _addressed(
    planner: Planner,
    shader: str,
    name: str,
    dense: Tensor,
    x: Tensor,
    places: Tensor,
    offsets: Tensor,
    can_fail: bool = False,
    **constants: Any,
) -> None:
    for part in _windows(planner, x) if x.count else ():
        window = part["window"]
        relative = places.view(places.shape, places.strides, -window.offset)
        operands = {name: dense, "place": relative, "offset": offsets.expand(dense.shape)}
        for piece in split(planner, operands, shared_cuts(list(operands), dense.rank)):
            axes, count = walk(list(piece.values()), dense.rank), piece[name].count
            planner.dispatch(
                shader,
                count,
                axes,
                {**piece, "window": window},
                can_fail=can_fail,
                count=count,
                window_size=window.count,
                RANK=len(axes),
                **constants,
            )
