"""Operators that rearrange elements into new memory: joins, repeats and padding."""

from collections.abc import Sequence

from runtime_shim.compiler.kernels.elementwise import compute, copy_into, copy_of, pad_into, reshape
from runtime_shim.compiler.kernels.gather import index_along
from runtime_shim.compiler.operators.registry import aten
from runtime_shim.compiler.operators.views import select, slice_
from runtime_shim.compiler.planner import Planner
from runtime_shim.compiler.symbolic import sym_max, sym_min
from runtime_shim.compiler.tensor import I32, Tensor, iota


@aten("cat")
def cat(planner: Planner, tensors: Sequence[Tensor], dim: int) -> Tensor:
    parts = [t for t in tensors if t.shape != (0,)]  # PyTorch lets these join any shape.
    if not parts:
        return tensors[0]
    axis, shape = parts[0].axis(dim), list(parts[0].shape)
    shape[axis] = sum(part.shape[axis] for part in parts)
    channels_last = all(part.rank > 3 and part.strides[1] == 1 < part.shape[1] for part in parts)
    result = planner.empty(shape, planner.dtype, parts[0].order if channels_last else None)
    start = 0
    for part in parts:
        target = result.narrow(axis, start, part.shape[axis])
        if target.shape != part.shape:
            raise ValueError(f"shapes {parts[0].shape} and {part.shape} cannot be joined")
        copy_into(planner, target, part)
        start += part.shape[axis]
    return result


@aten("repeat")
def repeat(planner: Planner, x: Tensor, repeats: Sequence[int]) -> Tensor:
    x = x.expand((1,) * (len(repeats) - x.rank) + x.shape)
    shape = [size * times for size, times in zip(x.shape, repeats, strict=True)]
    for axis in reversed(range(x.rank)):
        x = x.with_axis(axis, [repeats[axis], x.shape[axis]], [0, x.strides[axis]])
    return reshape(planner, x, shape)


@aten("repeat_interleave.self_int")
def repeat_interleave(
    planner: Planner, x: Tensor, repeats: int, dim: int | None, output_size: int | None = None
) -> Tensor:
    x = reshape(planner, x, [x.count]) if dim is None else x
    axis, shape = x.axis(dim or 0), list(x.shape)
    shape[axis] *= repeats
    return reshape(
        planner, x.with_axis(axis, [x.shape[axis], repeats], [x.strides[axis], 0]), shape
    )


@aten("slice_scatter")
def slice_scatter(
    planner: Planner,
    x: Tensor,
    source: Tensor,
    dim: int,
    start: int | None,
    end: int | None,
    step: int,
) -> Tensor:
    result = writable(planner, x)
    copy_into(planner, slice_(planner, result, dim, start, end, step), source)
    return result


@aten("select_scatter")
def select_scatter(planner: Planner, x: Tensor, source: Tensor, dim: int, index: int) -> Tensor:
    result = writable(planner, x)
    copy_into(planner, select(planner, result, dim, index), source)
    return result


def writable(planner: Planner, x: Tensor) -> Tensor:
    """The call's first argument, as memory that it may change."""
    in_place = planner.call.in_place and x.dtype == planner.dtype
    return x if in_place else copy_of(planner, x, planner.dtype)


@aten("pixel_shuffle")
def pixel_shuffle(planner: Planner, x: Tensor, factor: int) -> Tensor:
    *batch, channels, height, width = x.shape
    channels //= factor**2
    blocks = x.unflatten(-3, channels, factor, factor).move(-3, -1).move(-4, -3)
    return reshape(planner, blocks, (*batch, channels, height * factor, width * factor))


@aten("pixel_unshuffle")
def pixel_unshuffle(planner: Planner, x: Tensor, factor: int) -> Tensor:
    *batch, channels, height, width = x.shape
    height, width = height // factor, width // factor
    blocks = x.unflatten(-1, width, factor).unflatten(-3, height, factor).move(-3, -4).move(-1, -3)
    return reshape(planner, blocks, (*batch, channels * factor**2, height, width))


def _by_axis(x: Tensor, pad: Sequence[int]) -> list[tuple[int, int, int]]:
    """PyTorch lists (before, after) pairs from the last axis backwards."""
    return [(x.axis(-1 - i), pad[2 * i], pad[2 * i + 1]) for i in range(len(pad) // 2)]


@aten("constant_pad_nd")
def constant_pad(planner: Planner, x: Tensor, pad: Sequence[int], value: float) -> Tensor:
    shape, starts, order = list(x.shape), [0] * x.rank, x.order
    for axis, before, after in _by_axis(x, pad):
        shape[axis] += before + after
        starts[axis] = sym_min(sym_max(before, 0), shape[axis])
        kept = x.shape[axis] + sym_min(before, 0) + sym_min(after, 0)
        x = x.narrow(axis, sym_max(-before, 0), sym_max(kept, 0))
    return pad_into(planner, planner.empty(shape, planner.dtype, order), x, starts, value)


def _pad_from_inside(planner: Planner, x: Tensor, padding: Sequence[int], reflect: bool) -> Tensor:
    for axis, before, after in _by_axis(x, padding):
        last = x.shape[axis] - 1
        if reflect and max(before, after) > last:
            raise ValueError(f"an axis of {last + 1} is too short to reflect {max(before, after)}")
        if before or after:
            wanted = iota(last + 1 + before + after, -before)
            op, *bounds = ("reflect", last) if reflect else ("clamp", 0, last)
            x = index_along(planner, x, axis, compute(planner, op, I32, wanted, *bounds))
    return x


@aten("reflection_pad1d", "reflection_pad2d", "reflection_pad3d")
def reflection_pad(planner: Planner, x: Tensor, padding: Sequence[int]) -> Tensor:
    return _pad_from_inside(planner, x, padding, reflect=True)


@aten("replication_pad1d", "replication_pad2d", "replication_pad3d")
def replication_pad(planner: Planner, x: Tensor, padding: Sequence[int]) -> Tensor:
    return _pad_from_inside(planner, x, padding, reflect=False)
