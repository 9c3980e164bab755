"""Operators that only change strides. They dispatch nothing: whoever reads the view follows it."""

import math
from collections.abc import Sequence
from itertools import accumulate

from runtime_shim.compiler.kernels.elementwise import copy_of, reshape
from runtime_shim.compiler.operators.registry import aten, operator
from runtime_shim.compiler.planner import Planner
from runtime_shim.compiler.symbolic import sym_max, sym_min
from runtime_shim.compiler.tensor import Tensor


@aten("alias_copy", "clone", "_to_copy")
@operator("dim_order_ops._clone_dim_order.default", "dim_order_ops._to_dim_order_copy.default")
@operator("et_vk.prepack.default")
def same(planner: Planner, x: Tensor, *_placement: object) -> Tensor:
    """Layouts are the runtime's own affair, and every result is cast to its declared dtype."""
    return x


@aten("copy")
def copy(planner: Planner, x: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor:
    return source.expand(x.shape)


@aten("view_copy")
def view(planner: Planner, x: Tensor, size: Sequence[int]) -> Tensor:
    known = math.prod(n for n in size if n != -1)
    return reshape(planner, x, [x.count // (known or 1) if n == -1 else n for n in size])


@aten("permute_copy", "permute")
def permute(planner: Planner, x: Tensor, dims: Sequence[int]) -> Tensor:
    return x.permute(dims)


@aten("transpose_copy.int")
def transpose(planner: Planner, x: Tensor, dim0: int, dim1: int) -> Tensor:
    swapped = {x.axis(dim0): x.axis(dim1), x.axis(dim1): x.axis(dim0)}
    return x.permute([swapped.get(axis, axis) for axis in range(x.rank)])


@aten("t_copy")
def t(planner: Planner, x: Tensor) -> Tensor:
    return transpose(planner, x, 0, -1)


@aten("expand_copy")
def expand(planner: Planner, x: Tensor, size: Sequence[int], implicit: bool = False) -> Tensor:
    return x.expand([x.shape[axis - len(size)] if n == -1 else n for axis, n in enumerate(size)])


@aten("slice_copy.Tensor", "slice.Tensor")
def slice_(
    planner: Planner, x: Tensor, dim: int, start: int | None, end: int | None, step: int
) -> Tensor:
    size = x.shape[x.axis(dim)]
    if step < 1:
        raise ValueError(f"a slice has the step {step}")

    def within(index: int) -> int:
        return sym_max(index + size, 0) if index < 0 else size if index >= size else index

    first = within(start) if start else 0
    length = sym_max(-(-((size if end is None else within(end)) - first) // step), 0)
    return x.narrow(dim, first, length, step if length > 1 else 1)


@aten("select_copy.int", "select.int")
def select(planner: Planner, x: Tensor, dim: int, index: int) -> Tensor:
    return x.select(dim, index + x.shape[x.axis(dim)] if index < 0 else index)


@aten("squeeze_copy", "squeeze_copy.dim", "squeeze_copy.dims")
def squeeze(planner: Planner, x: Tensor, dim: int | Sequence[int] | None = None) -> Tensor:
    dims = range(x.rank) if dim is None else [dim] if isinstance(dim, int) else dim
    for axis in sorted({x.axis(d) for d in dims if x.rank}, reverse=True):
        x = x.select(axis, 0) if x.shape[axis] == 1 else x
    return x


@aten("unsqueeze_copy")
def unsqueeze(planner: Planner, x: Tensor, dim: int) -> Tensor:
    return x.unsqueeze(dim)


@aten("flip")
def flip(planner: Planner, x: Tensor, dims: Sequence[int]) -> Tensor:
    for dim in dims if x.rank else ():
        x = x.flip(x.axis(dim))
    return x


@aten("diagonal_copy")
def diagonal(planner: Planner, x: Tensor, offset: int, dim1: int, dim2: int) -> Tensor:
    rows, columns = x.axis(dim1), x.axis(dim2)
    x = x.permute([*(a for a in range(x.rank) if a not in (rows, columns)), rows, columns])
    top, left = max(-offset, 0), max(offset, 0)
    length = sym_max(sym_min(x.shape[-2] - top, x.shape[-1] - left), 0)
    x = x.narrow(-2, top, length).narrow(-1, left, length)
    return x.view(x.shape[:-1], (*x.strides[:-2], sum(x.strides[-2:])))


@aten("unfold_copy")
def unfold(planner: Planner, x: Tensor, dimension: int, size: int, step: int) -> Tensor:
    if x.rank == 0:
        return x.unsqueeze(0).narrow(0, 0, size)
    axis = x.axis(dimension)
    count, stride = (x.shape[axis] - size) // step + 1, x.strides[axis]
    return x.with_axis(axis, [count, size], [stride * step, stride]).move(axis + 1, -1)


@aten("as_strided_copy")
def as_strided(
    planner: Planner,
    x: Tensor,
    size: Sequence[int],
    stride: Sequence[int],
    storage_offset: int | None,
) -> Tensor:
    dense = x if x.is_contiguous else copy_of(planner, x)
    return dense.view(size, stride, storage_offset or 0)


@aten("split_with_sizes_copy")
def split_with_sizes(planner: Planner, x: Tensor, sizes: Sequence[int], dim: int) -> list[Tensor]:
    starts = accumulate(sizes, initial=0)
    return [x.narrow(dim, start, size) for size, start in zip(sizes, starts, strict=False)]


@aten("split_copy.Tensor")
def split(planner: Planner, x: Tensor, split_size: int, dim: int) -> list[Tensor]:
    starts = (part * split_size for part in range(len(planner.call.dtypes)))
    return [slice_(planner, x, dim, start, start + split_size, 1) for start in starts]


@aten("unbind_copy.int")
def unbind(planner: Planner, x: Tensor, dim: int) -> list[Tensor]:
    return [x.select(dim, index) for index in range(len(planner.call.dtypes))]
