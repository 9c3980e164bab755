"""The stock exporter's fused operators on int8 activations.

Each dequantises, computes in float32 and quantises again, so weights stay int8 on the device and
results agree with the reference to one code.
"""

import math
from typing import Any

from runtime_shim.compiler.kernels.elementwise import compute, reshape
from runtime_shim.compiler.kernels.gather import checked
from runtime_shim.compiler.operators.affine import dequantised, quantised
from runtime_shim.compiler.operators.convolution import Sizes, convolution
from runtime_shim.compiler.operators.copies import pixel_shuffle
from runtime_shim.compiler.operators.embedding import panel_rows, table_rows
from runtime_shim.compiler.operators.quantised import linear, linear_per_channel, packed_codes
from runtime_shim.compiler.operators.registry import operator
from runtime_shim.compiler.planner import Planner
from runtime_shim.compiler.tensor import F32, Tensor


def _et_vk(*names: str) -> list[str]:
    return [f"et_vk.{name}.default" for name in names]


def _rounded(planner: Planner, x: Tensor, scale: Tensor | float, zero: Tensor | int) -> Tensor:
    return dequantised(planner, quantised(planner, x, scale, zero), scale, zero)


def _finished(planner: Planner, y: Tensor, scale: float, zero: int, activation: str) -> Tensor:
    return quantised(planner, y, scale, zero, low={"none": None, "relu": zero}[activation])


@operator(*_et_vk("linear_dq8ca_q4gsw"))
def linear_dynamic(
    planner: Planner,
    x: Tensor,
    input_scales: Tensor,
    input_zeros: Tensor,
    codes: Tensor,
    _sums: Tensor,
    scales: Tensor,
    group_size: int,
    bias: Tensor | None,
) -> Tensor:
    scale, zero = (reshape(planner, t, (*x.shape[:-1], 1)) for t in (input_scales, input_zeros))
    return linear(planner, _rounded(planner, x, scale, zero), codes, scales, group_size, bias)


@operator(*_et_vk("linear_q8ta_q8csw"))
def linear_static(
    planner: Planner,
    x: Tensor,
    input_scale: float,
    input_zero: int,
    codes: Tensor,
    _sums: Tensor,
    scales: Tensor,
    bias: Tensor | None,
) -> Tensor:
    x = _rounded(planner, x, input_scale, input_zero)
    return linear_per_channel(planner, x, codes, scales, bias)


@operator(*_et_vk("q8ta_linear", "q8ta_linear_gemv"))
def linear_int8(
    planner: Planner,
    x: Tensor,
    input_scale: float,
    input_zero: int,
    codes: Tensor,
    _sums: Tensor,
    scales: Tensor,
    output_scale: float,
    output_zero: int,
    bias: Tensor | None,
    activation: str,
) -> Tensor:
    planner = planner.giving(F32)
    x = dequantised(planner, x, input_scale, input_zero)
    y = linear_per_channel(planner, x, codes, scales, bias)
    return _finished(planner, y, output_scale, output_zero, activation)


@operator(*_et_vk("conv2d_q8csw"))
def convolution_int8_weights(
    planner: Planner,
    x: Tensor,
    codes: Tensor,
    scales: Tensor,
    bias: Tensor | None,
    kernel_size: Sizes,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    groups: int,
    output_padding: Sizes | None = None,
) -> Tensor:
    """Codes are [outputs, height * width * group inputs], or depthwise [height, width, outputs].

    With an `output_padding`, it is transposed.
    """
    outputs, inputs = planner.call.bounds[1], x.shape[1] // groups
    if codes.rank == 3:
        codes = codes.move(-1, 0).unsqueeze(-1)
    else:
        codes = codes.narrow(1, 0, math.prod(kernel_size) * inputs).unflatten(
            1, *kernel_size, inputs
        )
    if output_padding is not None:  # Its scales run over the outputs of one group.
        scales = scales.narrow(0, 0, outputs // groups).expand((groups, outputs // groups))
    else:
        scales = scales.narrow(0, 0, outputs)
    factors = reshape(planner, scales, (outputs, 1, 1, 1))
    weight = dequantised(planner, codes.narrow(0, 0, outputs), factors, 0).move(-1, 1)
    if transposed := output_padding is not None:
        swapped = weight.unflatten(0, groups, outputs // groups).move(2, 1)
        weight = reshape(planner, swapped, (x.shape[1], *swapped.shape[2:]))
    bias, extra = bias and bias.narrow(0, 0, outputs), output_padding or [0]
    return convolution(
        planner, x, weight, bias, stride, padding, dilation, transposed, extra, groups
    )


@operator(*_et_vk("conv2d_q8ta_q8csw"))
def convolution_static(
    planner: Planner,
    x: Tensor,
    input_scale: float,
    input_zero: int,
    codes: Tensor,
    _sums: Tensor,
    scales: Tensor,
    bias: Tensor | None,
    kernel_size: Sizes,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    groups: int,
) -> Tensor:
    x = _rounded(planner, x, input_scale, input_zero)
    geometry = kernel_size, stride, padding, dilation, groups
    return convolution_int8_weights(planner, x, codes, scales, bias, *geometry)


@operator(*_et_vk("q8ta_conv2d", "q8ta_conv2d_dw", "q8ta_conv2d_pw", "q8ta_conv2d_general"))
@operator(*_et_vk("q8ta_conv2d_im2col", "conv2d_q8ta_q8csw_q8to", "conv2d_q8ta_q8csw_q8to_dw"))
def convolution_int8(
    planner: Planner,
    x: Tensor,
    input_scale: float,
    input_zero: int,
    codes: Tensor,
    _sums: Tensor,
    scales: Tensor,
    output_scale: float,
    output_zero: int,
    bias: Tensor | None,
    kernel_size: Sizes,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    groups: int,
    activation: str = "none",
    output_padding: Sizes | None = None,
) -> Tensor:
    planner = planner.giving(F32)
    x = dequantised(planner, x, input_scale, input_zero)
    geometry = kernel_size, stride, padding, dilation, groups, output_padding
    y = convolution_int8_weights(planner, x, codes, scales, bias, *geometry)
    return _finished(planner, y, output_scale, output_zero, activation)


@operator(*_et_vk("q8ta_conv2d_transposed"))
def transposed_convolution_int8(planner: Planner, *args: Any) -> Tensor:
    *first, output_padding, dilation, groups, activation = args
    return convolution_int8(planner, *[*first, dilation, groups, activation, output_padding])


@operator(*_et_vk("q8ta_add"))
def add_int8(
    planner: Planner,
    a: Tensor,
    b: Tensor,
    a_scale: float,
    a_zero: int,
    b_scale: float,
    b_zero: int,
    output_scale: float,
    output_zero: int,
    alpha: float,
) -> Tensor:
    a, b = dequantised(planner, a, a_scale, a_zero), dequantised(planner, b, b_scale, b_zero)
    return quantised(planner, compute(planner, "fma", F32, b, alpha, a), output_scale, output_zero)


@operator(*_et_vk("q8ta_relu"))
def relu_int8(
    planner: Planner, x: Tensor, scale: float, zero: int, output_scale: float, output_zero: int
) -> Tensor:
    return _finished(
        planner, dequantised(planner, x, scale, zero), output_scale, output_zero, "relu"
    )


@operator(*_et_vk("q8ta_pixel_shuffle"))
def pixel_shuffle_int8(
    planner: Planner,
    x: Tensor,
    scale: float,
    zero: int,
    output_inverse_scale: float,
    output_zero: int,
    factor: int,
) -> Tensor:
    y = pixel_shuffle(planner, dequantised(planner, x, scale, zero), factor)
    return quantised(planner, y, 1 / output_inverse_scale, output_zero)


@operator("quantized_decomposed.embedding_4bit.dtype")
def embedding_4bit(
    planner: Planner,
    codes: Tensor,
    scales: Tensor,
    zeros: Tensor | None,
    _low: int,
    _high: int,
    indices: Tensor,
    _dtype: None,
) -> Tensor:
    valid, width = checked(planner, indices, codes.shape[0]), 2 * codes.shape[1]
    rows = panel_rows(planner, packed_codes(codes, True), valid, F32).narrow(-1, 0, width)

    def per_group(table: Tensor) -> Tensor:
        table = table.unsqueeze(1) if table.rank == 1 else table
        return table_rows(planner, table.narrow(0, 0, codes.shape[0]), valid, F32).unsqueeze(-1)

    factors = per_group(scales)
    groups = rows.unflatten(-1, factors.shape[-2], width // factors.shape[-2])
    return reshape(
        planner, dequantised(planner, groups, factors, zeros and per_group(zeros)), rows.shape
    )
