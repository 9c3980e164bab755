"""Pooling of any dimension, one axis at a time."""

from collections.abc import Sequence
from typing import NamedTuple

from runtime_shim.compiler.kernels.elementwise import compute
from runtime_shim.compiler.kernels.gather import gather_at, offsets_of
from runtime_shim.compiler.kernels.reduce import bindable_lines, reduce
from runtime_shim.compiler.kernels.splitting import shared_cuts, split, walk
from runtime_shim.compiler.operators.convolution import Sizes, per_axis
from runtime_shim.compiler.operators.registry import aten
from runtime_shim.compiler.planner import Planner
from runtime_shim.compiler.symbolic import sym_min
from runtime_shim.compiler.tensor import F32, I32, Tensor, positions
from serialization.errors import UnsupportedError
from serialization.plan.packing import Encoding


class _Pass(NamedTuple):
    """Windows along one axis. With no kernel they are adaptive."""

    axis: int
    outputs: int
    kernel: int = 0
    stride: int = 1
    padding: int = 0
    dilation: int = 1


def _passes(
    x: Tensor,
    spatial: int,
    kernel: Sizes,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    ceil_mode: bool,
) -> list[_Pass]:
    """From the last axis, so that ties between maxima go to the first in row-major order."""
    passes = []
    settings = (per_axis(v, spatial) for v in (kernel, stride or kernel, padding, dilation))
    for axis, (k, s, p, d) in enumerate(zip(*settings, strict=True), x.rank - spatial):
        if min(k, s, d) < 1 or p < 0:
            raise ValueError("a pooling window needs a positive size, stride and dilation")
        outputs = (x.shape[axis] + 2 * p - d * (k - 1) - 1 + (s - 1) * ceil_mode) // s + 1
        if ceil_mode and (outputs - 1) * s >= x.shape[axis] + p:
            outputs -= 1  # The last window would start in the padding.
        passes.append(_Pass(axis, outputs, k, s, p, d))
    return passes[::-1]


def _adaptive_passes(x: Tensor, spatial: int, output_size: Sizes) -> list[_Pass]:
    sizes = enumerate(per_axis(output_size, spatial), x.rank - spatial)
    return [_Pass(axis, outputs) for axis, outputs in sizes][::-1]


def _pool(planner: Planner, x: Tensor, window: _Pass, how: str, dtype: Encoding) -> Tensor:
    size, outputs, axis = x.shape[window.axis], window.outputs, window.axis
    result = planner.empty(x.with_axis(axis, [outputs], [0]).shape, dtype, x.order)
    if result.count == 0:
        return result
    steps = sym_min(window.kernel or size // outputs + 2, size)
    if not 0 < steps <= planner.limits.max_loop or (
        not window.kernel and outputs * (size % outputs) >> 30
    ):
        raise UnsupportedError(f"pooling {size:,} elements to {outputs:,} is not supported")
    lines = bindable_lines(planner, x.move(axis, -1), size).move(-1, axis)
    operands = {"result": result, "source": lines, "position": positions(result.shape, axis)}
    cuts = shared_cuts(list(operands), x.rank)
    for piece in split(planner, operands, cuts[:axis] + cuts[axis + 1 :]):
        starts = piece["source"].with_axis(axis, [outputs], [0])
        axes, count = walk([piece["result"], starts, piece["position"]], x.rank), starts.count
        planner.launch(
            "pool",
            count,
            axes,
            piece,
            work=count * steps * 8,
            count=count,
            size=size,
            outputs=outputs,
            source_stride=lines.strides[axis],
            kernel=window.kernel,
            stride=window.stride,
            padding=window.padding,
            dilation=window.dilation,
            RANK=len(axes),
            POOL=how,
            ADAPTIVE=not window.kernel,
        )
    return result


def _maxima(planner: Planner, x: Tensor, passes: Sequence[_Pass]) -> list[Tensor | None]:
    index, inner = None, 1
    for window in passes:
        if len(planner.call.wanted) > 1 and planner.call.wanted[1]:
            chosen = _pool(planner, x, window, "argmax", I32)
            if index is not None:  # Carry the winner's position along the axes already pooled.
                places = index.addresses().with_axis(window.axis, [window.outputs], [0])
                offsets = offsets_of(planner, [chosen], [index.strides[window.axis]])
                index = gather_at(planner, planner.empty(chosen.shape, I32), index, places, offsets)
            index = compute(planner, "fma", I32, chosen, inner, index or 0)
            inner *= x.shape[window.axis]
        x = _pool(planner, x, window, "max", x.dtype)
    return [x, index][: len(planner.call.dtypes)]


def _register(spatial: int) -> None:
    @aten(f"max_pool{spatial}d_with_indices", *["max_pool2d"] * (spatial == 2))
    def max_pool(
        planner: Planner,
        x: Tensor,
        kernel_size: Sizes,
        stride: Sizes,
        padding: Sizes,
        dilation: Sizes,
        ceil_mode: bool,
    ) -> list[Tensor | None]:
        passes = _passes(x, spatial, kernel_size, stride, padding, dilation, ceil_mode)
        return _maxima(planner, x, passes)

    @aten(f"adaptive_max_pool{spatial}d")
    def adaptive_max_pool(planner: Planner, x: Tensor, output_size: Sizes) -> list[Tensor | None]:
        return _maxima(planner, x, _adaptive_passes(x, spatial, output_size))

    @aten(f"avg_pool{spatial}d")
    def avg_pool(
        planner: Planner,
        x: Tensor,
        kernel_size: Sizes,
        stride: Sizes,
        padding: Sizes,
        ceil_mode: bool,
        count_include_pad: bool,
        divisor_override: int | None,
    ) -> Tensor:
        if not planner.dtype.is_float:
            raise UnsupportedError("average pooling of integers is not supported")
        how = "sum" if divisor_override else "mean_with_padding" if count_include_pad else "mean"
        for window in _passes(x, spatial, kernel_size, stride, padding, [1], ceil_mode):
            x = _pool(planner, x, window, how, F32)
        return compute(planner, "div", F32, x, divisor_override) if divisor_override else x

    @aten(f"_adaptive_avg_pool{spatial}d")
    def adaptive_avg_pool(planner: Planner, x: Tensor, output_size: Sizes) -> Tensor:
        for window in _adaptive_passes(x, spatial, output_size):
            axis, outputs = window.axis, window.outputs
            if outputs > 0 and x.shape[axis] % outputs == 0:
                blocks = x.unflatten(axis, outputs, x.shape[axis] // outputs)
                x = reduce(planner, blocks, [axis + 1], "sum", F32, mean=True).select(axis + 1, 0)
            else:
                x = _pool(planner, x, window, "mean", F32)
        return x


_register(2)
_register(3)
