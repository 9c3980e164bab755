"""Tensors as the planner sees them: strided views of storage that may not exist yet."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from runtime_shim.compiler.symbolic import float32, is_float
from serialization.plan import PackedWeight
from serialization.plan.packing import Encoding, Packing, Plain
from serialization.rounding import round_up

Shape = tuple[int, ...]


F32, F16, I32, I64, BOOL = Encoding.F32, Encoding.F16, Encoding.I32, Encoding.I64, Encoding.BOOL
INTEGER_RANGES = {BOOL: (0, 1), Encoding.U8: (0, 255), Encoding.I8: (-128, 127)}
"""Of the dtypes that are narrower than their word."""


class Storage:
    """`size` elements somewhere on the device. A binding holds whole multiples of `granule`."""

    __slots__ = ("bits", "encoding", "granule", "nbytes", "size")

    def __init__(self, encoding: Encoding, size: int, granule: int = 1) -> None:
        self.encoding = encoding
        self.size = size
        self.granule = granule
        self.bits = encoding.bits
        self.nbytes = (size * self.bits + 7) // 8


class Scratch(Storage):
    """An activation. The plan gives it a place in the arena for as long as it is used."""

    __slots__ = ()


class BlobInfo(NamedTuple):
    """What the compiler knows of a constant's bytes, which it never reads."""

    keys: tuple[str, ...]
    size: int
    label: str
    part_rows: int = 0
    """If the file holds it in parts that can be read alone: how many rows each part has."""
    replaceable_as: tuple[str, Shape] | None = None


class Weight(Storage):
    """A constant in one of its packings."""

    __slots__ = ("blob", "packing")

    def __init__(self, blob: BlobInfo, packing: Packing) -> None:
        super().__init__(packing.encoding, packing.units * packing.granule, packing.granule)
        self.blob = blob
        self.packing = packing

    @property
    def record(self) -> PackedWeight:
        return PackedWeight(self.blob.keys, self.packing, self.blob.replaceable_as)


class State(Storage):
    """A mutable buffer. Unlike weights, two buffers with equal initial bytes never share memory.

    A cache is held only in part: `tensor` then has the first slots of the last axis but one.
    """

    __slots__ = ("initial", "name", "tensor", "whole_shape")

    def __init__(self, name: str, initial: Weight, dtype: Encoding, shape: Shape) -> None:
        super().__init__(dtype, math.prod(shape))
        self.name, self.whole_shape = name, shape
        self.initial = Weight(initial.blob, Plain(initial.packing.source, dtype, self.size))
        self.tensor = Tensor(self, dtype, shape, dense_strides(shape))

    def first_slots(self, slots: int) -> "State":
        *heads, _, depth = self.whole_shape
        part = State(self.name, self.initial, self.encoding, (*heads, slots, depth))
        part.initial, part.whole_shape = self.initial, self.whole_shape
        return part


class SplatOrIota(Storage):
    """Takes no memory. A splat's elements all equal `value`. An iota has None, and each of its
    elements is its own address."""

    __slots__ = ("value",)

    def __init__(self, value: float | None) -> None:
        scalar = Encoding.FLOAT_SCALAR if is_float(value) else Encoding.INT_SCALAR
        super().__init__(Encoding.IOTA if value is None else scalar, 0)
        self.value = value


ADDRESSES = SplatOrIota(None)


def has_negative(shape: Sequence[int]) -> bool:
    """`min` would compare the sizes with each other, and each comparison is a guard."""
    for size in shape:  # noqa: SIM110 - a generator takes three times as long.
        if size < 0:
            return True
    return False


def dense_strides(shape: Sequence[int], order: Sequence[int] | None = None) -> Shape:
    """Strides without gaps. `order` lists the axes from outermost to innermost."""
    strides, step = [0] * len(shape), 1
    for axis in reversed(range(len(shape)) if order is None else order):
        strides[axis] = step
        step *= shape[axis] or 1
    return tuple(strides)


def broadcast_shape(*shapes: Shape) -> Shape:
    if shapes.count(shapes[0]) == len(shapes):
        return shapes[0]
    result = [1] * max(map(len, shapes))
    for shape in shapes:
        for axis, size in enumerate(shape, len(result) - len(shape)):
            if size != 1 and result[axis] not in (1, size):
                raise ValueError(f"shapes {' and '.join(map(str, shapes))} do not broadcast")
            result[axis] = result[axis] if size == 1 else size
    return tuple(result)


@dataclass(slots=True)
class Tensor:
    """A view. Never change one: it is not frozen only because planning makes so many."""

    storage: Storage
    dtype: Encoding
    shape: Shape
    strides: Shape
    offset: int = 0

    def __hash__(self) -> int:
        """Leaves the sizes, which may be symbolic, to `==`, which records its guards."""
        return hash(self.storage)

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def count(self) -> int:
        return math.prod(self.shape)

    @property
    def order(self) -> list[int]:
        """The axes from the largest stride to the smallest."""
        lengths = [-abs(stride) for stride in self.strides]
        return sorted(range(len(lengths)), key=lengths.__getitem__)

    @property
    def is_contiguous(self) -> bool:
        return self.strided_as(dense_strides(self.shape))

    def strided_as(self, strides: Shape) -> bool:
        if strides == self.strides:
            return True
        pairs = zip(self.shape, self.strides, strides, strict=True)
        return all(size == 1 or mine == theirs for size, mine, theirs in pairs)

    def span(self) -> tuple[int, int]:
        """The first address that it touches, and one past the last."""
        low = high = self.offset
        for size, stride in zip(self.shape, self.strides, strict=True):
            if stride < 0:
                low += (size - 1) * stride
            else:
                high += (size - 1) * stride
        return low, high + 1

    def axis(self, dim: int) -> int:
        """`dim` counted from the front. As in PyTorch, a scalar has an axis 0."""
        rank = len(self.shape) or 1
        if not -rank <= dim < rank:
            raise ValueError(f"axis {dim} is out of range for shape {self.shape}")
        return dim % rank

    def view(self, shape: Sequence[int], strides: Sequence[int], shift: int = 0) -> "Tensor":
        if has_negative(shape) or len(shape) != len(strides):
            raise ValueError(f"{list(shape)} with strides {list(strides)} is not a shape")
        return Tensor(self.storage, self.dtype, tuple(shape), tuple(strides), self.offset + shift)

    def with_dtype(self, dtype: Encoding) -> "Tensor":
        return Tensor(self.storage, dtype, self.shape, self.strides, self.offset)

    def addresses(self) -> "Tensor":
        """Where each element is in its storage."""
        return Tensor(ADDRESSES, I32, self.shape, self.strides, self.offset)

    def with_axis(
        self, axis: int, sizes: Sequence[int], strides: Sequence[int], shift: int = 0
    ) -> "Tensor":
        """Replace one axis by any number of others."""
        return self.view(
            (*self.shape[:axis], *sizes, *self.shape[axis + 1 :]),
            (*self.strides[:axis], *strides, *self.strides[axis + 1 :]),
            shift,
        )

    def narrow(self, axis: int, start: int, length: int, step: int = 1) -> "Tensor":
        axis = self.axis(axis)
        size, stride = self.shape[axis], self.strides[axis]
        if length and not (0 <= start < size and 0 <= start + (length - 1) * step < size):
            raise ValueError(f"{length} elements from {start} do not fit an axis of {size}")
        return self.with_axis(axis, [length], [stride * step], start * stride if length else 0)

    def select(self, axis: int, index: int) -> "Tensor":
        return self.narrow(axis, index, 1).with_axis(self.axis(axis), [], [])

    def flip(self, axis: int) -> "Tensor":
        return self.narrow(axis, self.shape[axis] - 1, self.shape[axis], -1)

    def unsqueeze(self, axis: int) -> "Tensor":
        if not -self.rank - 1 <= axis <= self.rank:
            raise ValueError(f"axis {axis} cannot be added to shape {self.shape}")
        axis %= self.rank + 1
        shape, strides = list(self.shape), list(self.strides)
        shape.insert(axis, 1)
        strides.insert(axis, 0)
        return self.view(shape, strides)

    def with_trailing(self, count: int) -> "Tensor":
        """With that many more axes of size one at the end, so as to broadcast along them."""
        return self.view(self.shape + (1,) * count, self.strides + (0,) * count)

    def unflatten(self, axis: int, *sizes: int) -> "Tensor":
        axis = self.axis(axis)
        if math.prod(sizes) != self.shape[axis]:
            raise ValueError(f"an axis of {self.shape[axis]} does not divide into {sizes}")
        return self.with_axis(axis, sizes, [self.strides[axis] * s for s in dense_strides(sizes)])

    def permute(self, order: Sequence[int]) -> "Tensor":
        axes = [self.axis(dim) for dim in order]
        if sorted(axes) != list(range(self.rank)):
            raise ValueError(f"{list(order)} is not an order of {self.rank} axes")
        return self.view([self.shape[a] for a in axes], [self.strides[a] for a in axes])

    def move(self, source: int, target: int) -> "Tensor":
        source, target = self.axis(source), self.axis(target)
        shape, strides = list(self.shape), list(self.strides)
        shape.insert(target, shape.pop(source))
        strides.insert(target, strides.pop(source))
        return Tensor(self.storage, self.dtype, tuple(shape), tuple(strides), self.offset)

    def expand(self, shape: Sequence[int]) -> "Tensor":
        if self.shape == shape:
            return self
        extra = len(shape) - self.rank
        sizes, strides = (1,) * extra + self.shape, (0,) * extra + self.strides
        if extra < 0 or any(old not in (1, new) for old, new in zip(sizes, shape, strict=True)):
            raise ValueError(f"shape {self.shape} does not expand to {tuple(shape)}")
        return self.view(shape, [0 if n == 1 else s for n, s in zip(sizes, strides, strict=True)])

    def try_reshape(self, shape: Sequence[int]) -> "Tensor | None":
        """The same elements in row-major order, if strides can express that."""
        if math.prod(shape) != self.count:
            raise ValueError(f"shape {self.shape} cannot be viewed as {tuple(shape)}")
        if self.count == 0:
            return self.view(shape, dense_strides(shape))
        runs = merged_axes(self.shape, [self.strides])
        strides, left, step = [], 1, 1
        for size in reversed(shape):
            if left == 1 and size > 1:
                left, (step,) = runs.pop()
            if left % size:
                return None
            strides.append(step)
            left, step = left // size, step * size
        return self.view(shape, strides[::-1])


Axis = tuple[int, Shape]
"""A size, with each operand's stride along it."""


def merged_axes(shape: Sequence[int], strides: Sequence[Sequence[int]]) -> list[Axis]:
    """The fewest axes that visit the same addresses of every operand in the same order."""
    axes: list[Axis] = []
    for size, steps in zip(shape, zip(*strides, strict=True), strict=True):
        if size == 1:
            continue
        if axes and axes[-1][1] == tuple([step * size for step in steps]):
            size *= axes.pop()[0]
        axes.append((size, steps))
    return axes


def iota(count: int, start: int = 0, step: int = 1, dtype: Encoding = I32) -> Tensor:
    return Tensor(ADDRESSES, dtype, (count,), (step,), start)


def positions(shape: Shape, axis: int) -> Tensor:
    """Each element's index along one axis."""
    return Tensor(ADDRESSES, I32, shape, tuple(int(a == axis) for a in range(len(shape))))


def converted(value: float, dtype: Encoding) -> float:
    """The number as PyTorch would convert it. Too large a float becomes infinite."""
    if dtype == F32 and abs(value) < 1e38:
        return float32(value)
    if dtype.is_float:
        with np.errstate(over="ignore"):
            return float(dtype.numpy.type(float(value)))
    if dtype == BOOL:
        return int(bool(value))
    if dtype == I64:
        return math.trunc(value)
    span = 2**32 if dtype == I32 else 2**8
    low = 0 if dtype == Encoding.U8 else -span // 2
    return (math.trunc(value) - low) % span + low


def constant(value: float, dtype: Encoding, shape: Sequence[int] = ()) -> Tensor:
    """A tensor filled with `value`."""
    return Tensor(SplatOrIota(converted(value, dtype)), dtype, (), ()).expand(shape)


def same_elements(first: Tensor, second: Tensor) -> bool:
    """Whether two views of one storage cover the same elements, each of them once."""
    if first.offset != second.offset or first.count != second.count:
        return False
    return first is second or _merged_runs(first) == _merged_runs(second)


def carried(tensor: Tensor, source: Tensor, target: Tensor) -> Tensor | None:
    """`tensor` goes element by element with `source`. This is the view of it that goes with
    `target`, which has the same elements as `source`; None if strides cannot express it."""
    if source.shape == target.shape and source.strided_as(target.strides):
        return tensor
    # Each axis of `target` must lie within one stretch over which `tensor` steps evenly too.
    runs = _merged_runs(source, tensor)
    strides = []
    for size, stride in zip(target.shape, target.strides, strict=True):
        for step, length, own in runs if size > 1 else ():
            if 0 < step <= stride < step * length and stride % step == 0:
                if step * length % (stride * size):
                    return None
                strides.append(own * (stride // step))
                break
        else:
            if size > 1:
                return None
            strides.append(0)
    return Tensor(tensor.storage, tensor.dtype, target.shape, tuple(strides), tensor.offset)


def _merged_runs(view: Tensor, other: Tensor | None = None) -> list[tuple[int, int, int]]:
    """The view's axes from the innermost, joined where one continues the last in both tensors.

    Each is its stride in the view, its size, and its stride in the other tensor.
    """
    runs: list[tuple[int, int, int]] = []
    for step, size, own in sorted(
        zip(view.strides, view.shape, (other or view).strides, strict=True)
    ):
        if size == 1:
            continue
        if runs and (last := runs[-1]) and (step, own) == (last[0] * last[1], last[2] * last[1]):
            runs[-1] = last[0], last[1] * size, last[2]
        else:
            runs.append((step, size, own))
    return runs


class OperandRange(NamedTuple):
    """The bytes of a storage that one binding covers."""

    storage: Storage
    start: int
    size: int
    written: bool


def range_of(tensor: Tensor, alignment: int, written: bool = False) -> OperandRange:
    storage, (low, high) = tensor.storage, tensor.span()
    if low < 0 or high > storage.size:
        raise ValueError(f"a view of shape {tensor.shape} reaches outside its tensor")
    if low == 0 and high == storage.size:
        return OperandRange(storage, 0, round_up(storage.nbytes, 16), written)
    bits, granule = storage.bits, storage.granule
    start = low // granule * granule * bits // 8 // alignment * alignment
    end = round_up(round_up(high, granule) * bits, 128) // 8
    return OperandRange(storage, start, end - start, written)
