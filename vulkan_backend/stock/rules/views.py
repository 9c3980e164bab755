"""Views, copies, padding, creation, and arithmetic on sizes."""

import math
from functools import partial
from typing import Any

import torch

from vulkan_backend.ir.graph import IrTensor, Size
from vulkan_backend.stock.rules import RULES, rule
from vulkan_backend.stock.writing import shapes
from vulkan_backend.stock.writing.arithmetic import F32, add, mul
from vulkan_backend.stock.writing.shapes import (
    as_tensor,
    cast,
    expand,
    fixed,
    permute,
    rank,
    replaced,
    reshape,
    span,
    swap,
    take,
)
from vulkan_backend.stock.writing.writer import Dim, Refused, Writer, bound


@rule("alias_copy clone _to_copy dim_order_ops._clone_dim_order dim_order_ops._to_dim_order_copy")
def _same(w: Writer, x: IrTensor, *_: Any) -> IrTensor:
    return x


rule("copy")(lambda w, x, source, _: expand(w, source, w.dims(x)))
rule("permute_copy")(permute)
rule("t_copy")(lambda w, x: permute(w, x, range(rank(x))[::-1]))
rule("transpose_copy:int")(lambda w, x, *axes: swap(w, x, *axes) if rank(x) else x)


@rule("unfold_copy")
def _unfold(w: Writer, x: IrTensor, axis: int, size: int, step: int) -> IrTensor:
    return shapes.unfold(w, x, axis % rank(x), size, step) if rank(x) else reshape(w, x, [1])


@rule("view_copy")
def _view(w: Writer, x: IrTensor, sizes: list[Dim]) -> IrTensor:
    if -1 in sizes:
        axis, given = sizes.index(-1), w.product(size for size in sizes if size != -1)
        missing = w.result.shape[axis]
        if axis in w.result.dynamic:
            missing = w.size("floordiv", w.product(w.dims(x)), given)
        sizes = replaced(sizes, axis, missing)
    return reshape(w, x, sizes)


@rule("unsqueeze_copy")
def _unsqueeze(w: Writer, x: IrTensor, axis: int) -> IrTensor:
    return reshape(w, x, _inserted(w.dims(x), axis))


def _inserted(dims: list[Dim], axis: int) -> list[Dim]:
    axis %= len(dims) + 1
    return [*dims[:axis], 1, *dims[axis:]]


@rule("squeeze_copy:default,dim,dims")
def _squeeze(w: Writer, x: IrTensor, axes: Any = None) -> IrTensor:
    axes = range(rank(x)) if axes is None else axes if isinstance(axes, list) else [axes]
    axes = {axis % (rank(x) or 1) for axis in axes}
    return reshape(w, x, [d for axis, d in enumerate(w.dims(x)) if d != 1 or axis not in axes])


@rule("expand_copy")
def _expand(w: Writer, x: IrTensor, sizes: list[Dim], _implicit: bool) -> IrTensor:
    before = [*[1] * (len(sizes) - rank(x)), *w.dims(x)]
    return expand(
        w,
        x,
        [old if old != 1 or new == -1 else new for old, new in zip(before, sizes, strict=True)],
    )


@rule("repeat")
def _repeat(w: Writer, x: IrTensor, times: list[Dim]) -> IrTensor:
    x = shapes.with_rank(w, x, len(times))
    dims = [w.size("mul", *pair) for pair in zip(w.dims(x), times, strict=True)]
    return w.write("aten.repeat.default", x, times, dims=dims, dtype=x.dtype)


def _position(w: Writer, at: Dim | None, size: Dim, default: Dim) -> Dim:
    """A slice's bound as an offset. A dynamic one that clamps never reaches the rules."""
    if at is None:
        return default
    if isinstance(at, int) and abs(at) >= bound(size):
        return size if at > 0 else 0
    return w.size("add", size, at) if bound(at) < 0 else at


@rule("slice_copy:Tensor")
def _slice(w: Writer, x: IrTensor, axis: int, start: Any, end: Any, step: Dim) -> IrTensor:
    if isinstance(step, Size):
        raise Refused("a slice's step cannot be a dynamic size")
    size = w.dims(x)[axis]
    return span(w, x, axis, _position(w, start, size, 0), _position(w, end, size, size), step)


@rule("select_copy:int")
def _select(w: Writer, x: IrTensor, axis: int, index: Dim) -> IrTensor:
    dims = w.dims(x)
    start = w.size("add", dims[axis], index) if bound(index) < 0 else index
    return reshape(w, span(w, x, axis, start, w.size("add", start, 1)), replaced(dims, axis))


@rule("split_with_sizes_copy")
def _split(w: Writer, x: IrTensor, sizes: list[Dim], axis: int) -> list[IrTensor | None]:
    parts: list[IrTensor | None] = []
    start: Dim = 0
    for size in sizes:
        end = w.size("add", start, size)
        parts.append(span(w, x, axis, start, end) if size != 0 else None)
        start = end
    return parts


@rule("split_copy:Tensor")
def _split_evenly(w: Writer, x: IrTensor, size: Dim, axis: int) -> list[IrTensor | None]:
    total, step = fixed(x, axis), bound(size)
    return _split(w, x, [min(step, total - start) for start in range(0, total, step)], axis)


rule("unbind_copy:int")(lambda w, x, axis: [_select(w, x, axis, i) for i in range(fixed(x, axis))])


@rule("cat")
def _cat(w: Writer, parts: list[IrTensor], axis: int) -> IrTensor:
    return shapes.cat(w, [cast(w, part, w.result.dtype) for part in parts if part.numel], axis)


@rule("slice_scatter")
def _overwrite(
    w: Writer, x: IrTensor, new: IrTensor, axis: int, start: Any, end: Any, step: Dim
) -> IrTensor:
    size = fixed(x, axis)
    if step != 1 or isinstance(start, Size) or isinstance(end, Size):
        raise Refused("it overwrites only a fixed, unbroken part of an axis")
    start, end, _ = slice(start, end).indices(size)
    before = [span(w, x, axis, 0, start)] if start else []
    after = [span(w, x, axis, end, size)] if end < size else []
    return _cat(w, [*before, new, *after], axis)


@rule("select_scatter")
def _overwrite_one(w: Writer, x: IrTensor, new: IrTensor, axis: int, index: Dim) -> IrTensor:
    end = None if index == -1 else w.size("add", index, 1)
    return _overwrite(w, x, _unsqueeze(w, new, axis), axis, index, end, 1)


@rule("flip")
def _flip(w: Writer, x: IrTensor, axes: list[int]) -> IrTensor:
    for axis in axes if rank(x) else ():
        x = take(w, x, axis, range(fixed(x, axis))[::-1])
    return x


@rule("pixel_shuffle")
def _shuffle(w: Writer, x: IrTensor, factor: int) -> IrTensor:
    *batch, _, height, width = w.dims(x)
    channels = fixed(x, -3) // factor**2
    blocks = reshape(w, x, [w.product([*batch, channels]), factor, factor, height, width])
    dims = [*batch, channels, w.size("mul", height, factor), w.size("mul", width, factor)]
    return reshape(w, permute(w, blocks, [0, 3, 1, 4, 2]), dims)


@rule("pixel_unshuffle")
def _unshuffle(w: Writer, x: IrTensor, factor: int) -> IrTensor:
    *batch, channels, height, width = w.dims(x)
    height, width = (w.size("floordiv", size, factor) for size in (height, width))
    blocks = reshape(w, x, [w.product([*batch, channels]), height, factor, width, factor])
    dims = [*batch, w.size("mul", channels, factor**2), height, width]
    return reshape(w, permute(w, blocks, [0, 2, 4, 1, 3]), dims)


def _fixed_amounts(amounts: list[Any]) -> list[int]:
    if any(isinstance(amount, Size) for amount in amounts):
        raise Refused("its padding cannot be a dynamic size")
    return amounts


rule("constant_pad_nd")(lambda w, x, pad, value: shapes.pad(w, x, _fixed_amounts(pad), value))


def _pad_from_edges(reflect: bool, w: Writer, x: IrTensor, amounts: list[Any]) -> IrTensor:
    for back in range(1, len(_fixed_amounts(amounts)) // 2 + 1):
        before, after = amounts[2 * back - 2 : 2 * back]
        if before or after:
            last = fixed(x, -back) - 1
            places = torch.arange(-before, last + 1 + after)
            places = last - (last - places.abs()).abs() if reflect else places.clamp(0, last)
            x = take(w, x, -back, places)
    return x


rule("reflection_pad1d reflection_pad2d reflection_pad3d")(partial(_pad_from_edges, True))
rule("replication_pad1d replication_pad2d replication_pad3d")(partial(_pad_from_edges, False))


@rule("full")
def _full(w: Writer, dims: list[Dim], value: Any, *_: Any) -> IrTensor:
    return expand(w, as_tensor(w, value, w.result.dtype), dims)


rule("full_like fill:Scalar")(lambda w, x, value, *_: _full(w, w.dims(x), value))
rule("scalar_tensor")(lambda w, value, *_: _full(w, [], value))
rule("empty:memory_format empty_strided dim_order_ops._empty_dim_order")(
    lambda w, dims, *_: _full(w, dims, 0)
)


@rule("arange:start_step")
def _arange(w: Writer, start: Any, end: Any, step: Any, *_: Any) -> IrTensor:
    count = w.result.shape[0]
    if w.result.dynamic:
        if float in map(type, (start, end, step)) or isinstance(step, Size):
            raise Refused("a dynamic range must have whole bounds and a fixed step")
        reach = w.size("add", w.size("sub", end, start), step - int(math.copysign(1, step)))
        count = w.size("floordiv", reach, step)
    steps = shapes.arange(w, count)
    if w.result.dtype.is_floating_point:
        steps = cast(w, steps, F32)
    steps = steps if step == 1 else mul(w, steps, step)
    return steps if start == 0 else add(w, steps, start)


def _size(w: Writer, x: IrTensor, axis: int) -> Dim:
    return w.dims(x)[axis]


def _arithmetic(name: str, w: Writer, left: Dim, right: Dim) -> Dim:
    return w.size(name, left, right)


def _remainder(w: Writer, left: Dim, right: Dim) -> Dim:
    return w.size("sub", left, w.size("mul", w.size("floordiv", left, right), right))


RULES.update({name: partial(_arithmetic, name) for name in ("add", "sub", "mul", "floordiv")})
RULES.update({"sym_size.int": _size, "mod": _remainder, "neg": lambda w, n: w.size("sub", 0, n)})
