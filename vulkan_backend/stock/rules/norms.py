"""Softmax and the norms, always in float32."""

from typing import Any

from vulkan_backend.ir.graph import IrTensor, is_constant
from vulkan_backend.stock.rules import rule
from vulkan_backend.stock.writing import arithmetic as ar
from vulkan_backend.stock.writing.arithmetic import F32, add, mul, sub, unary
from vulkan_backend.stock.writing.rows import as_rows, below_peak, fits_rows, mean, softmax, total
from vulkan_backend.stock.writing.shapes import along, cast, rank, reshape, swap, with_an_axis
from vulkan_backend.stock.writing.writer import Dim, Writer


def _along_last(w: Writer, x: IrTensor, axis: int) -> IrTensor:
    return swap(w, with_an_axis(w, cast(w, x, F32)), axis, -1)


@rule("_softmax")
def _softmax(w: Writer, x: IrTensor, axis: int, _: bool) -> IrTensor:
    return reshape(w, swap(w, softmax(w, _along_last(w, x, axis)), axis, -1), w.dims(x))


@rule("_log_softmax")
def _log_softmax(w: Writer, x: IrTensor, axis: int, _: bool) -> IrTensor:
    """Built from parts, because the runtime's kernel gives 0 where PyTorch gives minus infinity."""
    shifted = below_peak(w, _along_last(w, x, axis))
    result = sub(w, shifted, ar.log(w, total(w, unary(w, "exp", shifted))))
    return reshape(w, swap(w, result, axis, -1), w.dims(x))


def _inverse_size(w: Writer, rows: IrTensor, eps: float) -> IrTensor:
    return unary(w, "rsqrt", add(w, mean(w, mul(w, rows, rows)), eps))


def _standardised(w: Writer, rows: IrTensor, eps: float) -> list[IrTensor]:
    """The rows, their means and their inverse deviations."""
    centre = mean(w, rows := cast(w, rows, F32))
    inverse = _inverse_size(w, centred := sub(w, rows, centre), eps)
    return [mul(w, centred, inverse), centre, inverse]


def _affine(w: Writer, x: IrTensor, weight: IrTensor | None, bias: IrTensor | None) -> IrTensor:
    x = x if weight is None else mul(w, x, weight)
    return x if bias is None else add(w, x, bias)


def _by_channel(w: Writer, x: IrTensor, *vectors: IrTensor | None) -> list[Any]:
    return [vector and along(w, cast(w, vector, F32), 1, rank(x)) for vector in vectors]


def _has_kernel(x: IrTensor, *parameters: Any) -> bool:
    return rank(x) <= 4 and fits_rows(x) and all(map(is_constant, parameters))


@rule("native_layer_norm")
def _layer_norm(
    w: Writer, x: IrTensor, shape: list[Dim], weight: Any, bias: Any, eps: float
) -> list[IrTensor]:
    dims, leading = w.dims(x), rank(x) - len(shape)
    reduced = [*dims[:leading], *[1] * len(shape)]
    if len(shape) == 1 and _has_kernel(x, weight, bias or weight):
        x, weight = cast(w, x, F32), cast(w, weight, F32)
        bias = cast(w, bias, F32) if bias else w.constant([0.0] * x.shape[-1], F32)
        args = x, [x.shape[-1]], weight, bias, eps
        results = [(dims, F32), (reduced, F32), (reduced, F32)]
        return w.write_many("aten.native_layer_norm.default", *args, results=results)
    result, *statistics = _standardised(w, as_rows(w, x, range(leading, rank(x))), eps)
    result = _affine(w, reshape(w, result, dims), weight, bias)
    return [result, *(reshape(w, statistic, reduced) for statistic in statistics)]


@rule("et_vk.rms_norm")
def _rms_norm(w: Writer, x: IrTensor, weight: Any, eps: float) -> IrTensor:
    x = cast(w, x, F32)
    if _has_kernel(x, weight):
        args = x, cast(w, weight, F32), eps
        return w.write("et_vk.rms_norm.default", *args, dims=w.dims(x), dtype=F32)
    return _affine(w, mul(w, x, _inverse_size(w, x, eps)), weight, None)


@rule("native_group_norm")
def _group_norm(w: Writer, x: IrTensor, weight: Any, bias: Any, *sizes: Any) -> list[IrTensor]:
    dims, (groups, eps) = w.dims(x), sizes[-2:]
    rows = reshape(w, x, [dims[0], groups, w.size("floordiv", w.product(dims[1:]), groups)])
    result, *statistics = _standardised(w, rows, eps)
    result = _affine(w, reshape(w, result, dims), *_by_channel(w, x, weight, bias))
    return [result, *(reshape(w, statistic, [dims[0], groups]) for statistic in statistics)]


@rule("_native_batch_norm_legit_no_training")
def _batch_norm(w: Writer, x: IrTensor, *args: Any) -> list[IrTensor | None]:
    (weight, bias, centre, variance), eps = _by_channel(w, x, *args[:4]), args[-1]
    scale = _affine(w, unary(w, "rsqrt", add(w, variance, eps)), weight, None)
    return [_affine(w, sub(w, cast(w, x, F32), centre), scale, bias), None, None]


@rule("_native_batch_norm_legit:no_stats")
def _batch_norm_of_batch(
    w: Writer, x: IrTensor, weight: Any, bias: Any, *args: Any
) -> list[IrTensor]:
    by_channel = swap(w, x, 0, 1)
    result, *statistics = _standardised(w, as_rows(w, by_channel, range(1, rank(x))), args[-1])
    result = swap(w, reshape(w, result, w.dims(by_channel)), 0, 1)
    result = _affine(w, result, *_by_channel(w, x, weight, bias))
    return [result, *(reshape(w, statistic, w.dims(x)[1:2]) for statistic in statistics)]
