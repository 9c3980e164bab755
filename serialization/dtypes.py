"""Element types, and the layout of a stored tensor."""

import math
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

import numpy as np

from serialization.errors import UnsupportedError
from serialization.io.flatbuffer import Reader
from serialization.limits import MAX_RANK, MAX_TENSOR_BYTES


class ScalarType(IntEnum):
    """The element types of .pte and .ptd files, under PyTorch's names and numbers."""

    uint8 = 0
    int8 = 1
    int16 = 2
    int32 = 3
    int64 = 4
    float16 = 5
    float32 = 6
    float64 = 7
    complex64 = 9
    complex128 = 10
    bool = 11
    qint8 = 12
    quint8 = 13
    qint32 = 14
    bfloat16 = 15
    quint4x2 = 16
    quint2x4 = 17
    bits16 = 22
    float8_e5m2 = 23
    float8_e4m3fn = 24
    float8_e5m2fnuz = 25
    float8_e4m3fnuz = 26
    uint16 = 27
    uint32 = 28
    uint64 = 29

    @property
    def itemsize(self) -> int:
        return _ITEMSIZES[self]

    def numpy(self) -> np.dtype[Any]:
        if self.name.startswith(("q", "bits")):
            raise UnsupportedError(f"tensors of type {self.name} are not supported")
        if self.name.startswith(("bfloat", "float8")):
            import ml_dtypes  # Slow to import, so only models that need it pay.

            return np.dtype(getattr(ml_dtypes, self.name))
        return np.dtype(self.name)


_ITEMSIZES = {
    kind: next((bits // 8 for bits in (128, 64, 32, 16) if kind.name.endswith(str(bits))), 1)
    for kind in ScalarType
}


@dataclass(frozen=True, slots=True)
class TensorLayout:
    """`dim_order` lists the axes from outermost to innermost in memory."""

    scalar_type: ScalarType
    sizes: tuple[int, ...]
    dim_order: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return math.prod(self.sizes) * self.scalar_type.itemsize


def check_shape(reader: Reader, sizes: tuple[int, ...], itemsize: int) -> None:
    if len(sizes) > MAX_RANK:
        raise reader.error(f"a tensor has rank {len(sizes)}; the limit is {MAX_RANK}")
    if sizes and min(sizes) < 0:
        raise reader.error(f"a tensor has the shape {list(sizes)}")
    # An empty tensor's other axes count too: they still size strides and loops.
    if math.prod(filter(None, sizes)) * itemsize > MAX_TENSOR_BYTES:
        raise reader.error(
            f"a tensor of shape {list(sizes)} is past the limit of {MAX_TENSOR_BYTES} bytes"
        )


def checked_layout(
    reader: Reader, code: int, sizes: tuple[int, ...], dim_order: tuple[int, ...]
) -> TensorLayout:
    try:
        scalar_type = ScalarType(code)
    except ValueError:
        raise reader.error(f"a tensor has the unknown element type {code}") from None
    check_shape(reader, sizes, scalar_type.itemsize)
    axes = tuple(range(len(sizes)))
    if dim_order and tuple(sorted(dim_order)) != axes:
        raise reader.error(f"a tensor of rank {len(sizes)} has the axis order {dim_order[:17]}")
    return TensorLayout(scalar_type, sizes, dim_order or axes)


def kind_of(dtype: np.dtype[Any]) -> str:
    """Like `dtype.kind`, with "i" for every integer and boolean, and "f" for bfloat16 too."""
    return "i" if dtype.kind in "biu" else "f" if "float" in dtype.name else dtype.kind
