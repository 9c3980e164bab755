"""Convolutions: the runtime's texture kernels where they are right, else a matrix product."""

import math
from dataclasses import dataclass, replace
from typing import Any

import torch

from vulkan_backend.ir.graph import IrTensor, Size, is_constant
from vulkan_backend.stock.rules import rule
from vulkan_backend.stock.rules.products import linear, matmul
from vulkan_backend.stock.writing.arithmetic import add, working
from vulkan_backend.stock.writing.shapes import (
    along,
    cast,
    fixed,
    pad,
    permute,
    rank,
    replaced,
    reshape,
    span,
    swap,
    take,
    unfold,
)
from vulkan_backend.stock.writing.writer import Dim, Refused, Writer

# The runtime keeps a weight in a 2D texture, and phones limit a texture's sides to this.
_WEIGHT_EXTENT = 16384


@dataclass(frozen=True)
class _Layer:
    weight: IrTensor
    bias: IrTensor | None
    stride: list[int]
    padding: list[int]
    dilation: list[int]
    transposed: bool
    output_padding: list[int]
    groups: int

    @property
    def reach(self) -> list[int]:
        """How far the last tap lies from the first, along each axis."""
        return [gap * (k - 1) for gap, k in zip(self.dilation, self.weight.shape[2:], strict=True)]


@rule("convolution")
def _convolution(w: Writer, x: IrTensor, weight: IrTensor, bias: Any, *args: Any) -> IrTensor:
    stride, padding, dilation, transposed, extra, groups = args
    if weight.dynamic or any(isinstance(n, Size) for n in (*stride, *padding, *dilation, *extra)):
        raise Refused("a convolution's kernel and steps cannot be dynamic")
    axes, dtype = rank(x) - 2, working(w, w.result.dtype)
    stride, padding, dilation, extra = (
        (n * axes)[:axes] for n in (stride, padding, dilation, extra)
    )
    parameters = cast(w, weight, dtype), bias and cast(w, bias, dtype)
    layer = _Layer(*parameters, stride, padding, dilation, transposed, extra or [0] * axes, groups)
    return _convolve(w, cast(w, x, dtype), layer)


def _convolve(w: Writer, x: IrTensor, layer: _Layer) -> IrTensor:
    if result := _in_textures(w, x, layer):
        return result
    if layer.transposed:
        return _convolve(w, *_untransposed(w, x, layer))
    if any(layer.padding):
        padded = pad(w, x, [side for amount in layer.padding[::-1] for side in (amount, amount)])
        return _convolve(w, padded, replace(layer, padding=[0] * len(layer.padding)))
    return _as_product(w, x, layer)


def _in_textures(w: Writer, x: IrTensor, layer: _Layer) -> IrTensor | None:
    if rank(x) == 3:
        line, weight = (
            reshape(w, t, replaced(d := w.dims(t), 2, 1, d[2])) for t in (x, layer.weight)
        )
        steps = [1, *layer.stride], [0, *layer.padding], [1, *layer.dilation]
        flat = _Layer(
            weight, layer.bias, *steps, layer.transposed, [0, *layer.output_padding], layer.groups
        )
        result = _in_textures(w, line, flat)
        return result and reshape(w, result, replaced(w.dims(result), 2))
    shape = layer.weight.shape
    if rank(x) != 4 or max(shape[:2]) * max(shape[2:]) > _WEIGHT_EXTENT:
        return None
    channels = shape[1] * layer.groups if layer.transposed else shape[0]
    dims = [
        w.dims(x)[0],
        channels,
        *(_output_size(w, w.dims(x)[2 + at], layer, at) for at in (0, 1)),
    ]
    steps = layer.stride, layer.padding, layer.dilation
    args = x, layer.weight, layer.bias, *steps, layer.transposed, layer.output_padding, layer.groups
    return w.attempt("aten.convolution.default", *args, dims=dims, dtype=x.dtype)


def _output_size(w: Writer, size: Dim, layer: _Layer, at: int) -> Dim:
    lost, stride = layer.reach[at] - 2 * layer.padding[at], layer.stride[at]
    if layer.transposed:
        spread = w.size("mul", w.size("sub", size, 1), stride)
        return w.size("add", spread, lost + layer.output_padding[at] + 1)
    return w.size("add", w.size("floordiv", w.size("sub", size, lost + 1), stride), 1)


def _untransposed(w: Writer, x: IrTensor, layer: _Layer) -> tuple[IrTensor, _Layer]:
    """The same convolution as a plain one, with zeros between the inputs and a flipped kernel."""
    axes, weight = len(layer.stride), layer.weight
    amounts: list[int] = []
    for at, stride in enumerate(layer.stride):
        dims, axis = w.dims(x), 2 + at
        spaced = reshape(w, x, replaced(dims, axis, dims[axis], 1))
        spaced = pad(w, spaced, [*[0, 0] * (axes - 1 - at), 0, stride - 1])
        x = reshape(w, spaced, replaced(dims, axis, w.size("mul", dims[axis], stride)))
        margin = layer.reach[at] - layer.padding[at]
        amounts[:0] = [margin, margin + layer.output_padding[at] - (stride - 1)]
        if is_constant(weight):
            weight = w.derive(torch.flip, weight, [axis], dtype=weight.dtype, shape=weight.shape)
        else:
            weight = take(w, weight, axis, range(fixed(weight, axis))[::-1])
    inputs, outputs, *kernel = weight.shape
    grouped = reshape(w, weight, [layer.groups, inputs // layer.groups, outputs, *kernel])
    weight = reshape(
        w, swap(w, grouped, 1, 2), [layer.groups * outputs, inputs // layer.groups, *kernel]
    )
    plain = _Layer(
        weight, layer.bias, [1] * axes, [0] * axes, layer.dilation, False, [0] * axes, layer.groups
    )
    return pad(w, x, amounts), plain


def _as_product(w: Writer, x: IrTensor, layer: _Layer) -> IrTensor:
    """Convolve by a matrix product, in which each output position's window is a row."""
    axes, groups = len(layer.stride), layer.groups
    channels, inputs, *kernel = layer.weight.shape
    for at in range(axes):
        x = unfold(w, x, 2 + at, layer.reach[at] + 1, layer.stride[at])
        x = span(w, x, -1, 0, layer.reach[at] + 1, layer.dilation[at])
    batch, _, *places = w.dims(x)[: 2 + axes]
    area, taps = w.product(places), math.prod(kernel)
    windows = permute(w, reshape(w, x, [batch, groups, inputs, area, taps]), [1, 0, 3, 2, 4])
    rows = reshape(w, windows, [groups, w.size("mul", batch, area), inputs * taps])
    bias = layer.bias
    if groups == 1:
        result, bias = (
            linear(w, rows, reshape(w, layer.weight, [channels, inputs * taps]), bias),
            None,
        )
    else:
        weight = reshape(w, layer.weight, [groups, channels // groups, inputs * taps])
        result = matmul(w, rows, swap(w, weight, 1, 2))
    result = permute(w, reshape(w, result, [groups, batch, area, channels // groups]), [1, 0, 3, 2])
    result = reshape(w, result, [batch, channels, *places])
    return result if bias is None else add(w, result, along(w, bias, 1, 2 + axes))
