"""Linear layers and embeddings whose weights stay narrow integers on the device."""

from runtime_shim.compiler.kernels.elementwise import pad_into, reshape
from runtime_shim.compiler.kernels.gather import checked
from runtime_shim.compiler.kernels.gemm import gemm
from runtime_shim.compiler.kernels.gemm_lookup import look_up
from runtime_shim.compiler.kernels.matrix import Matrix, prepacked, repacked, stored_weight
from runtime_shim.compiler.operators.registry import aten, operator
from runtime_shim.compiler.planner import Planner
from runtime_shim.compiler.tensor import F32, Tensor
from serialization.errors import UnsupportedError
from serialization.plan.packing import Encoding, Panels, ScalePanels
from serialization.rounding import round_up
from serialization.vk.blocks import BlockFormat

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
        weight.packing.source,
        encoding,
        count,
        rows // count,
        channels,
        swap_nibbles=high_nibble_first,
    )
    return prepacked(weight, packing) if stacked else prepacked(weight, packing).select(0, 0)


def packed_scales(
    planner: Planner, scales: Tensor, stacked: int = 0, by_column: bool = False
) -> Tensor:
    """Panels from [groups, columns] or [columns], or if `by_column`, from [columns, groups].

    The result is [groups, columns], or for `stacked` matrices, [groups, matrices, columns].
    """
    weight, count = stored_weight(scales), stacked or 1
    if scales.rank == 1:
        scales, by_column = scales.unsqueeze(1), True
    rows = scales if by_column else scales.move(0, 1)
    rows = rows.unflatten(0, count, rows.shape[0] // count)
    if weight is None or not weight.encoding.is_float:
        panels = repacked(planner, rows, 1).data
    else:
        _, columns, groups = rows.shape
        layout = Panels if by_column or groups == 1 else ScalePanels
        panels = prepacked(weight, layout(weight.packing.source, F32, count, columns, groups))
    return (panels if stacked else panels.select(0, 0)).move(-1, 0)


def scaled_matrix(data: Tensor, scales: Tensor, group: int, features: int) -> Matrix:
    """From packed codes and packed scales. Stock files pad the scales; that is left out."""
    group = data.shape[-1] if scales.shape[0] == 1 else group
    if group <= 0 or scales.shape[0] * group < features:
        raise ValueError(f"{scales.shape[0]} groups of {group} do not cover {features} features")
    used = scales.narrow(0, 0, -(-features // group)).narrow(-1, 0, data.shape[-2])
    return Matrix(data, used, group)


def block_matrix(weight: Tensor, bits: int, group: int, features: int, stacked: int = 0) -> Matrix:
    """From uint8 [columns, the bytes of a row in that block format]."""
    row_bytes = BlockFormat(bits, group).row_bytes(features)
    if weight.dtype != Encoding.U8 or weight.shape[1:] != (row_bytes,):
        raise ValueError(
            f"{features} features of {bits} bits need rows of {row_bytes} bytes, and meet a weight "
            f"of shape {weight.shape}"
        )
    return Matrix(packed_codes(weight, stacked=stacked), group=group, bits=bits)


def padded_for(planner: Planner, x: Tensor, data: Tensor) -> Tensor:
    """`x`, with zeros where the codes' rows are longer by more than a word's padding."""
    depth = data.shape[-1]
    if not depth - 8 < x.shape[-1] <= depth:
        raise ValueError(f"{x.shape[-1]} input features meet a weight with {depth}")
    if round_up(x.shape[-1], data.storage.encoding.per_word) == depth:
        return x
    return pad_into(planner, planner.empty((*x.shape[:-1], depth), F32), x, [0] * x.rank, 0)


def quantised_product(
    planner: Planner,
    x: Tensor,
    data: Tensor,
    scales: Tensor,
    group: int,
    bias: Tensor | None,
) -> Tensor:
    """Stock files pad the codes' rows and the scales' and bias's columns; those are left out."""
    columns = min(data.shape[0], planner.call.bounds[-1])
    data, padded = data.narrow(0, 0, columns), padded_for(planner, x, data)
    matrix = scaled_matrix(data, packed_scales(planner, scales), group, x.shape[-1])
    result = planner.empty((*x.shape[:-1], columns), planner.dtype)
    return gemm(planner, result, padded, matrix, bias and bias.narrow(0, 0, columns))


@operator("linear_blocks.default")
def linear_blocks(
    planner: Planner, x: Tensor, weight: Tensor, bits: int, group_size: int, bias: Tensor | None
) -> Tensor:
    matrix = block_matrix(weight, bits, group_size, x.shape[-1])
    result = planner.empty((*x.shape[:-1], weight.shape[0]), planner.dtype)
    return gemm(planner, result, x, matrix, bias)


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


def _lookup(planner: Planner, table: Matrix, indices: Tensor) -> Tensor:
    width, valid = planner.call.bounds[-1], checked(planner, indices, table.data.shape[0])
    rows = planner.empty((valid.count, width), planner.dtype)
    look_up(planner, rows, table, reshape(planner, valid, (valid.count,)))
    return reshape(planner, rows, (*indices.shape, width))


def _scaled_table(planner: Planner, data: Tensor, scales: Tensor, group: int) -> Matrix:
    width = planner.call.bounds[-1]
    if width > data.shape[1]:
        raise ValueError(f"rows of {width} are asked of a table whose rows have {data.shape[1]}")
    rows = min(data.shape[0], scales.shape[1])
    return scaled_matrix(data.narrow(0, 0, rows), scales, group, width)


@operator("embedding_blocks.default")
def embedding_blocks(
    planner: Planner, weight: Tensor, bits: int, group_size: int, indices: Tensor
) -> Tensor:
    table = block_matrix(weight, bits, group_size, planner.call.bounds[-1])
    return _lookup(planner, table, indices)


@operator("embedding_quantized.default")
def embedding(
    planner: Planner, codes: Tensor, scales: Tensor, group_size: int, indices: Tensor
) -> Tensor:
    """Reads a linear layer's codes and scales, so that a tied pair is resident once."""
    table = _scaled_table(planner, packed_codes(codes), packed_scales(planner, scales), group_size)
    return _lookup(planner, table, indices)


@operator("et_vk.embedding_q4gsw.default")
def embedding_int4(
    planner: Planner,
    codes: Tensor,
    scales: Tensor,
    group_size: int,
    indices: Tensor,
    is_linear_weight: bool = False,
) -> Tensor:
    data = packed_codes(codes, not is_linear_weight)
    table = _scaled_table(planner, data, packed_scales(planner, scales, by_column=True), group_size)
    return _lookup(planner, table, indices)
