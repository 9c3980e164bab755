"""Reading and writing at computed addresses. A bad index is reported, and never followed."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from runtime_shim.compiler.kernels.elementwise import Operand, compute
from runtime_shim.compiler.kernels.splitting import Cut, Operands, shared_cuts, split, walk
from runtime_shim.compiler.launch import Launch
from runtime_shim.compiler.planner import Planner, TensorBackup
from runtime_shim.compiler.tensor import I32, I64, State, Tensor, constant
from serialization.errors import UnsupportedError
from serialization.plan.packing import INT_MAX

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
    return planner.once(lambda: compute(planner, op, I32, index, *others), index, op, *others)


def gather_at(
    planner: Planner, result: Tensor, x: Tensor, places: Tensor, offsets: Tensor
) -> Tensor:
    """result = x's storage at places + offsets, where `places` is made from `x.addresses()`."""
    _addressed(planner, "gather", "result", result, x, places, offsets)
    return result


def scatter_at(
    planner: Planner, x: Tensor, values: Tensor, places: Tensor, offsets: Tensor, how: str = "last"
) -> Tensor:
    """Reduce `values` into x's storage at places + offsets. Only "last" can write float16.

    What it overwrites in a mutable buffer is backed up, so that a failed run can be undone.
    """
    values = values.expand(places.shape)
    if not isinstance(x.storage, State) or not places.count:
        _scatter(planner, x, values, places, offsets, how)
        return x
    operands = {"value": values, "window": x, "offset": offsets.expand(places.shape)}
    if x.storage not in planner.worklist.appended:
        old = planner.empty(places.shape, x.dtype)
        planner.worklist.backups.append(TensorBackup(x.storage, places, offsets, old))
        if how == "last" and offsets.count == 1:
            operands["old"] = old
        else:
            gather_at(planner, old, x, places, offsets)
    if how == "last":
        planner.record(Scatter(operands=operands, places=places, **planner.origin))
    else:
        _scatter(planner, x, values, places, offsets, how)
    return x


@dataclass(kw_only=True, eq=False)
class Scatter(Launch):
    """Overwrites part of a mutable buffer.

    With one index, no two threads meet, so each can save what it overwrites in the operand `old`.
    """

    places: Tensor

    @property
    def outputs(self) -> Sequence[str]:
        return "window", "old"

    def split(self, planner: Planner) -> None:
        x, offsets = self.operands["window"], self.operands["offset"]
        if "old" in self.operands:
            gather_at(planner, self.operands["old"], x, self.places, offsets)
        _scatter(planner, x, self.operands["value"], self.places, offsets, "last")


def _scatter(
    planner: Planner, x: Tensor, values: Tensor, places: Tensor, offsets: Tensor, how: str
) -> None:
    constants: dict[str, Any] = {"REDUCE": how, "POOLS": planner.limits.gpu and how != "last"}
    _addressed(planner, "scatter", "value", values, x, places, offsets, x.dtype == I64, **constants)


def index_along(planner: Planner, x: Tensor, axis: int, index: Tensor) -> Tensor:
    """Pick along one axis with a vector of indices that are known to be in range."""
    offsets = offsets_of(planner, [index], [x.strides[axis]]).with_trailing(x.rank - 1 - axis)
    places = x.addresses().with_axis(axis, index.shape, [0])
    return gather_at(planner, planner.empty(places.shape, x.dtype, x.order), x, places, offsets)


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
            planner.launch(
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
