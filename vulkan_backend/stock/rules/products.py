"""Matrix products and attention."""

import math
from functools import partial, reduce
from typing import Any

import torch

from serialization.vk.operator_names import WITH_KV_CACHE
from vulkan_backend.ir.constant import Constant
from vulkan_backend.ir.graph import IrTensor, Size, is_constant
from vulkan_backend.stock.kv_cache import WITH_CACHE
from vulkan_backend.stock.rules import RULES, rule
from vulkan_backend.stock.storage import oversize
from vulkan_backend.stock.writing import arithmetic as ar
from vulkan_backend.stock.writing.arithmetic import BOOL, F32, add, compare, mul, where, working
from vulkan_backend.stock.writing.rows import any_of, softmax
from vulkan_backend.stock.writing.shapes import (
    arange,
    as_tensor,
    cast,
    column_ranges,
    expand,
    fixed,
    part_of,
    rank,
    reshape,
    span,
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
    dtype = working(w, w.result.dtype)
    if is_constant(right) and rank(right) == 2 and oversize(right.like(dtype), w.options):
        return linear(w, left, swap(w, right, 0, 1), None)
    return matmul(w, cast(w, left, dtype), right)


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
        terms = []
        for part in column_ranges(w, weight):
            args = span(w, rows, -1, part.start, part.stop), part_of(w, weight, part), own_bias
            terms.append(w.write("aten.linear.default", *args, dims=shape, dtype=dtype))
            own_bias = None
        result = reduce(partial(add, w), terms)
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


def _attention_with_cache(
    w: Writer,
    query: IrTensor,
    key: IrTensor,
    value: IrTensor,
    positions: IrTensor,
    slots: int,
    scale: float | None,
) -> IrTensor:
    """In half, the runtime's scores would overflow before it scales them, so that is opt-in."""
    dtype = torch.float16 if w.options.cache_precision == "fp16" else F32
    query, (_, heads, _, depth) = cast(w, query, dtype), key.shape
    if scale is not None and not math.isclose(scale, depth**-0.5, rel_tol=1e-7):
        query = mul(w, query, scale * depth**0.5)
    query, key, value = (swap(w, cast(w, x, dtype), 1, 2) for x in (query, key, value))
    # A padded call may start in the last slot.
    shape = 1, slots + query.shape[1] - 1, heads, depth
    zeros = partial(torch.zeros(1, dtype=dtype).expand, shape)
    caches = [IrTensor(dtype, shape, constant=Constant(zeros)) for _ in (key, value)]
    start, dims = w.first_element(positions), w.dims(query)
    args = query, key, value, *caches, start, dims[1], None, 0.0, True, None
    return swap(w, w.write(WITH_KV_CACHE, *args, dims=dims, dtype=dtype), 1, 2)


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


RULES[WITH_CACHE] = _attention_with_cache
