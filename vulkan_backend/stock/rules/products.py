"""Matrix products and attention."""

import math
from typing import Any

from vulkan_backend.ir.graph import IrTensor, Size, is_constant
from vulkan_backend.stock.rules.registry import rule
from vulkan_backend.stock.writing import arithmetic as ar
from vulkan_backend.stock.writing.arithmetic import BOOL, F32, add, compare, mul, where, working
from vulkan_backend.stock.writing.rows import any_of, softmax
from vulkan_backend.stock.writing.shapes import (
    arange,
    as_tensor,
    cast,
    expand,
    fixed,
    rank,
    reshape,
    swap,
)
from vulkan_backend.stock.writing.writer import Dim, Writer, bound


def as_matrix(w: Writer, x: IrTensor) -> IrTensor:
    """The kernels take a batch of one as it is, which saves two copies."""
    *batch, depth = w.dims(x)
    return x if rank(x) == 3 and batch[0] == 1 else reshape(w, x, [w.product(batch), depth])


def matmul(w: Writer, left: IrTensor, right: IrTensor) -> IrTensor:
    name = "aten.mm.default" if rank(left) == 2 else "aten.bmm.default"
    dims = [*w.dims(left)[:-1], w.dims(right)[-1]]
    return w.write(name, left, cast(w, right, left.dtype), dims=dims, dtype=left.dtype)


@rule("mm bmm")
def _product(w: Writer, left: IrTensor, right: IrTensor) -> IrTensor:
    return matmul(w, cast(w, left, working(w, w.result.dtype)), right)


@rule("addmm")
def _sum_and_product(
    w: Writer, x: IrTensor, left: IrTensor, right: IrTensor, beta: Any, alpha: Any
) -> IrTensor:
    product = _product(w, left, right)
    product = product if alpha == 1 else mul(w, product, alpha)
    return product if beta == 0 else add(w, product, x, beta)


@rule("linear")
def linear(w: Writer, x: IrTensor, weight: IrTensor, bias: IrTensor | None) -> IrTensor:
    dtype = working(w, w.result.dtype)
    *batch, depth = w.dims(x)
    dims, columns = [*batch, *w.dims(weight)[:-1]], w.product(w.dims(weight)[:-1])
    x, weight = cast(w, x, dtype), reshape(w, cast(w, weight, dtype), [columns, w.dims(weight)[-1]])
    if weight.constant is None:
        result = matmul(w, reshape(w, x, [w.product(batch), depth]), swap(w, weight, 0, 1))
    else:
        rows, own_bias = as_matrix(w, x), None
        if bias is not None and is_constant(bias) and bias.shape == (columns,):
            own_bias, bias = cast(w, bias, dtype), None
        shape = [*w.dims(rows)[:-1], columns]
        result = w.write("aten.linear.default", rows, weight, own_bias, dims=shape, dtype=dtype)
    result = reshape(w, result, dims)
    return result if bias is None else add(w, result, bias)


@rule("scaled_dot_product_attention")
def _attention(
    w: Writer,
    query: IrTensor,
    key: IrTensor,
    value: IrTensor,
    mask: IrTensor | None,
    _dropout: float,
    is_causal: bool,
    scale: float | None,
    enable_gqa: bool,
) -> IrTensor:
    """Two products around a softmax. `et_vk.sdpa` is wrong in buffers for most lengths."""
    query, key, value = (cast(w, x, F32) for x in (query, key, value))
    (length, depth), slots = w.dims(query)[-2:], w.dims(key)[-2]
    sharing = fixed(query, -3) // fixed(key, -3) if enable_gqa else 1
    # Heads that share their keys are multiplied as more rows of one head.
    queries = [*w.dims(query)[:-2], w.size("mul", length, sharing), depth]
    if sharing > 1:
        queries[-3] = fixed(key, -3)
    stacks = [
        reshape(w, mul(w, query, _scale(w, scale, depth)), queries),
        swap(w, key, -1, -2),
        value,
    ]
    batch = ar.broadcast(w, stacks, skip=2)
    heads = [*batch[:-1], w.size("mul", batch[-1], sharing)] if batch else []
    query, key, value = (_stacked(w, x, batch) for x in stacks)

    scores, sees = matmul(w, query, key), None
    if is_causal:
        mask = compare(w, "le", arange(w, slots), reshape(w, arange(w, length), [length, 1]))
    if mask is not None:
        offsets = where(w, mask, 0, -math.inf, F32) if mask.dtype == BOOL else cast(w, mask, F32)
        if not is_causal:
            # A query that sees no key gives zeros.
            sees = any_of(w, compare(w, "ne", offsets, -math.inf))
            offsets = where(w, sees, offsets, 0)
        scores = add(w, reshape(w, scores, [*heads, length, slots]), offsets)
    weights = reshape(w, softmax(w, scores), [*w.dims(query)[:2], slots])
    result = reshape(w, matmul(w, weights, value), [*heads, length, w.dims(value)[-1]])
    return result if sees is None else where(w, sees, result, 0)


def _scale(w: Writer, scale: float | None, depth: Dim) -> Any:
    if scale is not None:
        return scale
    if isinstance(depth, Size):
        return ar.unary(w, "rsqrt", as_tensor(w, depth, F32))
    return depth**-0.5


def _stacked(w: Writer, x: IrTensor, batch: list[Dim]) -> IrTensor:
    matrix = w.dims(x)[-2:]
    if x.shape[:-2] != tuple(map(bound, batch)):
        x = expand(w, x, [*batch, *matrix])
    return reshape(w, x, [w.product(batch), *matrix])
