"""Scaled dot-product attention, as two matrix products around a softmax."""

from runtime_shim.kernels.elementwise import compute
from runtime_shim.kernels.gemm import Form, gemm
from runtime_shim.kernels.matrix import Matrix, repacked
from runtime_shim.kernels.rows import rows
from runtime_shim.kernels.splitting import Cut, shared_cuts, split
from runtime_shim.operators.registry import aten, operator
from runtime_shim.planning.planner import Planner
from runtime_shim.tensor import (
    ADDRESSES,
    BOOL,
    F32,
    Tensor,
    broadcast_shape,
    constant,
    dense_strides,
    iota,
)
from serialization.errors import UnsupportedError

_MAX_SCORES = 1 << 20  # Held at once, so that memory does not grow with the square of the length.


@aten("scaled_dot_product_attention")
def scaled_dot_product_attention(
    planner: Planner,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None,
    dropout_p: float,
    is_causal: bool,
    scale: float | None,
    enable_gqa: bool = False,
) -> Tensor:
    if dropout_p:
        raise UnsupportedError("dropout is for training")
    if is_causal:
        earlier = iota(key.shape[-2]), iota(query.shape[-2]).unsqueeze(-1)
        attn_mask = compute(planner, "le", BOOL, *earlier)
    return attention(planner, query, key, value, attn_mask, scale)


@operator("et_vk.sdpa.default")
def attention(
    planner: Planner,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None,
    scale: float | None,
) -> Tensor:
    """Query heads may outnumber the keys' heads, in which case neighbours share one."""
    (length, depth), keys = query.shape[-2:], key.shape[-2]
    shared = broadcast_shape(key.shape[:-2], value.shape[:-2])
    grouped = bool(shared) and query.rank > 2 and query.shape[-3] > shared[-1] > 0
    heads = (*shared[:-1], query.shape[-3]) if grouped else shared
    heads = broadcast_shape(query.shape[:-2], heads, attn_mask.shape[:-2] if attn_mask else ())
    batch = (*heads[:-1], shared[-1]) if grouped else heads

    # Heads inside positions, so that the usual transpose and reshape after attention are free.
    order = [*range(len(heads))]
    order.insert(max(len(heads) - 1, 0), len(heads))
    result = planner.empty((*heads, length, value.shape[-1]), planner.dtype, [*order, len(order)])

    def by_group(x: Tensor, columns: int) -> Tensor:
        x = x.expand((*heads, length, columns))
        return x.unflatten(-3, batch[-1], heads[-1] // batch[-1]) if grouped else x

    def packed(x: Tensor) -> Tensor:
        return repacked(planner, x.expand((*batch, *x.shape[-2:])), len(batch)).data

    q = by_group(query, depth)
    shape = (*q.shape[:-1], keys)
    by_row = {
        "scores": Tensor(ADDRESSES, F32, shape, dense_strides(shape)),
        "query": q,
        "result": by_group(result, value.shape[-1]),
    } | ({"mask": by_group(attn_mask, keys)} if attn_mask else {})
    operands = by_row | {"key": packed(key), "value": packed(value.move(-1, -2))}
    cuts: list[Cut] = shared_cuts(list(operands), len(batch))
    cuts += shared_cuts(list(by_row), q.rank - 1)[len(batch) :]
    form = Form(batch_rank=len(batch))
    # The products split themselves to fit bindings, so only the number of scores matters here.
    for piece in split(planner, operands, cuts, _MAX_SCORES, fitting=False):
        scores = planner.empty(piece["scores"].shape, F32)
        gemm(planner, scores, piece["query"], Matrix(piece["key"], varies=True), form=form)
        factor = depth**-0.5 if scale is None else scale
        rows(planner, "attention", scores, scores, factor, piece.get("mask"))
        gemm(planner, piece["result"], scores, Matrix(piece["value"], varies=True), form=form)
    return result if keys else constant(0, planner.dtype, result.shape)
