"""Layers with int8 and int4 weights."""

import math
from collections.abc import Iterator
from functools import partial, reduce
from typing import Any

import torch
from torch.nn import functional

from serialization.stock.rules import INT4_EMBEDDING_STEP, INT4_OUTPUT_STEP
from vulkan_backend.ir.graph import IrTensor, derived, is_constant
from vulkan_backend.quantise.schemes import expand, nibbles
from vulkan_backend.stock.rules import rule
from vulkan_backend.stock.rules.indexing import look_up
from vulkan_backend.stock.rules.products import as_matrix, linear
from vulkan_backend.stock.writing.arithmetic import F32, add, mul, sub, working
from vulkan_backend.stock.writing.shapes import (
    cast,
    cat,
    column_ranges,
    pad,
    part_of,
    permute,
    rank,
    reshape,
    span,
    take,
    with_rank,
)
from vulkan_backend.stock.writing.writer import Writer, bound

# This many columns fit a texture on every device. In a buffer, int8 weights lose their signs.
_INT8_COLUMNS = 16384


@rule("_weight_int8pack_mm")
def _linear_int8(w: Writer, x: IrTensor, codes: IrTensor, scales: IrTensor) -> IrTensor:
    x = cast(w, x, working(w, w.result.dtype))
    *batch, depth = w.dims(x)
    height, columns = w.product(batch), codes.shape[0]
    # The runtime picks a tile height at load, from the upper bound. Only its tallest tile is right
    # for fewer rows too, so the rows are padded to a bound that selects that tile.
    most = bound(height)
    tall = (rows for rows in range(most, most + 12) if rows % 4 == 0 and rows % 3)
    spare = next(tall) - most if w.resized and most > 1 else 0
    x, parts = pad(w, reshape(w, x, [height, depth]), [0, 0, 0, spare]), []
    for start in range(0, columns, _INT8_COLUMNS):
        count = min(_INT8_COLUMNS, columns - start)
        some_codes, some_scales = (
            w.derive(torch.narrow, t, 0, start, count, dtype=t.dtype, shape=(count, *t.shape[1:]))
            for t in (codes, cast(w, scales, x.dtype))
        )
        name, dims = "aten._weight_int8pack_mm.default", [w.dims(x)[0], count]
        parts.append(w.write(name, x, some_codes, some_scales, dims=dims, dtype=x.dtype))
    return reshape(w, span(w, cat(w, parts, 1), 0, 0, height), [*batch, columns])


@rule("et_vk.linear_q4gsw vkpte.linear_quantized")
def _linear_grouped(
    w: Writer, x: IrTensor, codes: IrTensor, scales: IrTensor, group: int, bias: Any
) -> IrTensor:
    if codes.dtype == torch.int8:
        # It has no kernel for int8 in groups.
        return linear(w, x, derived(expand, codes, scales, dtype=F32, shape=codes.shape), bias)
    x, columns = cast(w, x, working(w, w.result.dtype)), codes.shape[0]
    rows, own_bias = as_matrix(w, x), None
    if spare := -columns % INT4_OUTPUT_STEP:
        shapes = (columns + spare, codes.shape[1]), (scales.shape[0], columns + spare)
        codes = w.derive(
            functional.pad, codes, (0, 0, 0, spare), dtype=codes.dtype, shape=shapes[0]
        )
        scales = w.derive(functional.pad, scales, (0, spare), dtype=F32, shape=shapes[1])
    elif is_constant(bias) and bias.shape == (columns,):
        own_bias, bias = cast(w, bias, x.dtype), None
    dims, terms = [*w.dims(rows)[:-1], codes.shape[0]], []
    for part, groups in _int4_ranges(w, codes, group):
        weight = part_of(w, codes, part), part_of(w, cast(w, scales, x.dtype), groups, 0)
        depths = 2 * part.start, min(2 * part.stop, rows.shape[-1])
        args = span(w, rows, -1, *depths), *weight, group, own_bias
        terms.append(w.write("et_vk.linear_q4gsw.default", *args, dims=dims, dtype=x.dtype))
        own_bias = None
    result = reduce(partial(add, w), terms)
    result = reshape(w, span(w, result, -1, 0, columns), [*w.dims(x)[:-1], columns])
    return result if bias is None else add(w, result, bias)


@rule("et_vk.embedding_q4gsw")
def _embedding_int4(
    w: Writer, codes: IrTensor, scales: IrTensor, group: int, indices: IrTensor, *_: Any
) -> IrTensor:
    """`scales` is [rows, groups]."""
    dims, parts = w.dims(indices), []
    flat = indices if rank(indices) in (1, 2) else reshape(w, indices, [w.product(dims)])
    for part, groups in _int4_ranges(w, codes, group):
        args = part_of(w, codes, part), part_of(w, cast(w, scales, F32), groups), group, flat, True
        shape = [*w.dims(flat), 2 * len(part)]
        parts.append(w.write("et_vk.embedding_q4gsw.default", *args, dims=shape, dtype=F32))
    return reshape(w, cat(w, parts, -1), [*dims, 2 * codes.shape[1]])


def _int4_ranges(w: Writer, codes: IrTensor, group: int) -> Iterator[tuple[range, range]]:
    """The bytes of a row and its groups, for each part that fits a buffer."""
    for part in column_ranges(w, codes, math.lcm(group, INT4_EMBEDDING_STEP) // 2):
        yield part, range(2 * part.start // group, -(-2 * part.stop // group))


@rule("vkpte.embedding_quantized")
def _embedding(
    w: Writer, codes: IrTensor, scales: IrTensor, group: int, indices: IrTensor
) -> IrTensor:
    """`scales` is a linear layer's, so a tied pair stores its codes once."""
    scales, packed = permute(w, with_rank(w, scales, 2), [1, 0]), codes.dtype == torch.uint8
    width, dims = codes.shape[1] * (1 + packed), w.dims(indices)
    if packed and width % INT4_EMBEDDING_STEP == 0:
        return _embedding_int4(w, codes, scales, group, indices)
    table = w.derive(_as_bytes, codes, dtype=torch.uint8, shape=(codes.shape[0], width))
    rows = sub(w, cast(w, look_up(w, table, indices), F32), 8 if packed else 128)
    groups = [*dims, width // group]
    factors = reshape(w, take(w, cast(w, scales, F32), 0, indices), [*groups, 1])
    return reshape(w, mul(w, reshape(w, rows, [*groups, group]), factors), [*dims, width])


def _as_bytes(codes: torch.Tensor) -> torch.Tensor:
    """One unsigned byte for each code, since the runtime can look up and cast those."""
    if codes.dtype == torch.int8:
        return codes.view(torch.uint8) ^ 128
    return nibbles(codes)
