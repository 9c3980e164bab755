"""Launches a 3x3 convolution as 36 smaller matmuls between transforms; see winograd.glsl.

The weights are transformed in each run, so that they take no more memory than for any other kernel.
"""

import math
from typing import TYPE_CHECKING

from runtime_shim.compiler.kernels.gemm_launches import (
    Form,
    as_read,
    launch_finisher,
    without_epilogue,
)
from runtime_shim.compiler.kernels.splitting import Cut, Operands, split
from runtime_shim.compiler.kernels.variants import Problem, Winograd
from runtime_shim.compiler.planner import Planner
from runtime_shim.compiler.symbolic import sym_min
from runtime_shim.compiler.tensor import F32, Axis, Tensor
from serialization.plan.packing import PANEL
from serialization.rounding import round_up

if TYPE_CHECKING:
    from runtime_shim.compiler.kernels.gemm import Matmul

_POINTS, _SIDE = Winograd.POINTS, 4
_BY_PIXEL = "result", "a", "residual"
_CUTS = [Cut(dict.fromkeys(_BY_PIXEL, axis), 1 if axis == 1 else _SIDE) for axis in (1, 2, 3)]


def launch_winograd(planner: Planner, matmul: "Matmul") -> None:
    result, a = matmul.operands["result"], matmul.operands["a"]
    columns, channels = result.shape[-1], a.shape[-1] // 3
    weights = _transformed_weights(planner, matmul.operands["b"], channels)
    most_tiles = max(Winograd.room(planner.limits) // (channels + columns), 1)
    tiles = sym_min(math.prod(_tiles(result)), most_tiles)
    variant = Problem(_POINTS, tiles, columns, channels, "f32", False, False).choose(planner.limits)
    for piece in split(planner, matmul.operands, _CUTS, most_tiles * _SIDE**2 * columns):
        pixels = _transformed_pixels(planner, piece["a"])
        sums = planner.empty((*pixels.shape[:-1], columns), F32)
        operands = {"result": sums, "a": pixels, "b": weights}
        if "scales" in piece:  # The transforms are linear, so the codes go through them unscaled.
            operands["scales"] = piece["scales"]
        form = Form(batch_rank=1)
        without_epilogue(matmul, operands=operands, form=form, variant=variant).split(planner)
        _finish(planner, piece, sums, matmul)


def _tiles(x: Tensor) -> tuple[int, int, int]:
    _, images, height, width = x.shape[:4]
    return images, -(-height // _SIDE), -(-width // _SIDE)


def _tile_axes(x: Tensor, channels: int) -> list[Axis]:
    """Each thread's offset in `x`, its y and x, and its channel."""
    (images, down, across), (_, image, row, pixel) = _tiles(x), x.strides[:4]
    return [
        (images, (image, 0, 0, 0)),
        (down, (_SIDE * row, _SIDE, 0, 0)),
        (across, (_SIDE * pixel, 0, _SIDE, 0)),
        (channels, (0, 0, 0, 1)),
    ]


def _transformed_weights(planner: Planner, b: Tensor, channels: int) -> Tensor:
    columns, length = b.shape[1:]
    whole = round_up(columns, PANEL)
    result = planner.empty((_POINTS, whole, channels), F32)
    count = whole * channels
    planner.launch(
        "winograd_weights",
        count,
        [(whole // PANEL, (b.strides[1] * PANEL,)), (channels, (0, 1)), (PANEL, (0, 0, 1))],
        {"result": result, "source": b.with_axis(1, [whole], [b.strides[1]])},
        work=count * 8 * _POINTS,
        count=count,
        channels=channels,
        row_values=length // 3 * PANEL,
    )
    return result.narrow(1, 0, columns)


def _transformed_pixels(planner: Planner, a: Tensor) -> Tensor:
    channels = a.shape[-1] // 3
    result = planner.empty((_POINTS, math.prod(_tiles(a)), channels), F32)
    count = result.count // _POINTS
    planner.launch(
        "winograd_pixels",
        count,
        _tile_axes(a, channels),
        {"result": result, "source": a},
        work=count * 8 * _POINTS,
        count=count,
        height=a.shape[2] + 2,
        width=a.shape[3] + 2,
        down=a.strides[2],
        across=channels,
    )
    return result


def _finish(planner: Planner, piece: Operands, sums: Tensor, matmul: "Matmul") -> None:
    result = piece["result"]
    _, _, height, width, columns = result.shape
    axes = _tile_axes(result, columns)
    axes += [(height, (result.strides[2],)), (width, (result.strides[3],))]
    count = sums.count // _POINTS
    pixels = piece["a"]
    launch_finisher(
        planner,
        "winograd_sums",
        count,
        axes + _tile_axes(pixels, columns),
        {**as_read(piece, matmul.form), "a": sums, "b1": pixels},
        matmul,
        work=sums.count * 8,
        run=pixels.shape[-1],
        pitch=pixels.strides[2],
    )
