"""Linear layers and embeddings whose weights stay int8 or int4 on the device."""

from runtime_shim.kernels.elementwise import compute, copy_into, pad_into, reshape
from runtime_shim.kernels.gather import checked
from runtime_shim.kernels.gemm import gemm
from runtime_shim.kernels.matrix import (
    Matrix,
    in_memory_as_float32,
    prepacked,
    stored_weight,
    widened,
)
from runtime_shim.operators.embedding import panel_rows, table_rows
from runtime_shim.operators.registry import aten, operator
from runtime_shim.planning.planner import Planner
from runtime_shim.tensor import F32, Encoding, Tensor
from runtime_shim.weights.packing import PANEL, Panels
from serialization.errors import UnsupportedError
from serialization.rounding import round_up

_ENCODINGS = {Encoding.I8: Encoding.PACKED_I8, Encoding.U8: Encoding.PACKED_I4}


def packed_codes(codes: Tensor, high_nibble_first: bool = False, stacked: int = 0) -> Tensor:
    """Panels from int8 [columns, k], or from uint8 [columns, k / 2] holding each code plus 8.

    If it is `stacked` matrices one below the other, the result has an axis for them.
    """
    weight = stored_weight(codes)
    if weight is None or codes.dtype not in _ENCODINGS:
        raise UnsupportedError("quantised weights must be int8 or uint8 constants")
    (rows, channels), count = codes.shape, stacked or 1
    encoding = _ENCODINGS[codes.dtype]
    packing = Panels(
        encoding.numpy, encoding, count, rows // count, channels, swap_nibbles=high_nibble_first
    )
    return prepacked(weight, packing) if stacked else prepacked(weight, packing).select(0, 0)


def padded_for(planner: Planner, x: Tensor, data: Tensor) -> Tensor:
    """`x`, with zeros where the codes' rows are longer by more than a word's padding."""
    depth = data.shape[-1]
    if not depth - 8 < x.shape[-1] <= depth:
        raise ValueError(f"{x.shape[-1]} input features meet a weight with {depth}")
    if round_up(x.shape[-1], data.storage.encoding.per_word) == depth:
        return x
    return pad_into(planner, planner.empty((*x.shape[:-1], depth), F32), x, [0] * x.rank, 0)


def _by_group(scales: Tensor) -> Tensor:
    return scales.unsqueeze(0) if scales.rank == 1 else scales


def quantised_product(
    planner: Planner,
    x: Tensor,
    data: Tensor,
    scales: Tensor,
    group: int,
    bias: Tensor | None,
) -> Tensor:
    """Stock files pad the codes' rows and the scales' and bias's columns; those are left out."""
    (columns, depth), features = data.shape, x.shape[-1]
    x = padded_for(planner, x, data)
    columns = min(columns, planner.call.bounds[-1])
    scales = widened(_by_group(scales))
    group = depth if scales.shape[0] == 1 else group
    scales = scales.narrow(0, 0, -(-features // group)).narrow(1, 0, columns)
    aligned = scales.offset % 4 == scales.strides[0] % 4 == 0 and scales.strides[1] == 1
    if columns % PANEL or not (aligned and in_memory_as_float32(scales)):
        whole = planner.empty((scales.shape[0], round_up(columns, PANEL)), F32)
        scales = copy_into(planner, whole.narrow(1, 0, columns), scales)
    result = planner.empty((*x.shape[:-1], columns), planner.dtype)
    matrix = Matrix(data.narrow(0, 0, columns), scales, group)
    return gemm(planner, result, x, matrix, bias and bias.narrow(0, 0, columns))


@operator("linear_quantized.default", "et_vk.linear_q4gsw.default", "et_vk.q4gsw_linear.default")
def linear(
    planner: Planner,
    x: Tensor,
    codes: Tensor,
    scales: Tensor,
    group_size: int,
    bias: Tensor | None,
) -> Tensor:
    return quantised_product(planner, x, packed_codes(codes), scales, group_size, bias)


@aten("_weight_int8pack_mm")
@operator("et_vk.linear_q8csw.default")
def linear_per_channel(
    planner: Planner,
    x: Tensor,
    codes: Tensor,
    scales: Tensor,
    bias: Tensor | None = None,
) -> Tensor:
    return linear(planner, x, codes, scales, 0, bias)


@operator("et_vk.linear_qcs4w.default")
def linear_int4_per_channel(planner: Planner, x: Tensor, codes: Tensor, scales: Tensor) -> Tensor:
    return quantised_product(planner, x, packed_codes(codes, True), scales, 0, None)


def _lookup(planner: Planner, data: Tensor, scales: Tensor, group: int, indices: Tensor) -> Tensor:
    """`scales` is [rows, groups]."""
    width, groups = planner.call.bounds[-1], scales.shape[1]
    valid = checked(planner, indices, min(data.shape[0], scales.shape[0]))
    codes = panel_rows(planner, data, valid, F32).narrow(-1, 0, width)
    factors = table_rows(planner, scales, valid, F32)
    if groups > 1:
        spread = factors.unsqueeze(-1).expand((*factors.shape, group))
        factors = reshape(planner, spread, (*valid.shape, groups * group)).narrow(-1, 0, width)
    return compute(planner, "mul", planner.dtype, codes, factors)


@operator("embedding_quantized.default")
def embedding(
    planner: Planner, codes: Tensor, scales: Tensor, group_size: int, indices: Tensor
) -> Tensor:
    """Reads a linear layer's codes and scales, so that a tied pair is resident once."""
    by_row = widened(_by_group(scales)).move(0, 1)
    return _lookup(planner, packed_codes(codes), by_row, group_size, indices)


@operator("et_vk.embedding_q4gsw.default")
def embedding_int4(
    planner: Planner,
    codes: Tensor,
    scales: Tensor,
    group_size: int,
    indices: Tensor,
    is_linear_weight: bool = False,
) -> Tensor:
    by_row = scales.unsqueeze(1) if scales.rank == 1 else scales
    return _lookup(planner, packed_codes(codes, not is_linear_weight), by_row, group_size, indices)
