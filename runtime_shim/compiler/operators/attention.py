"""Attention in all its forms, the choice of its kernel, and rotary embeddings."""

import math
from collections.abc import Mapping

from runtime_shim.compiler.kernels.attend import attend
from runtime_shim.compiler.kernels.attend_cpu import (
    attend_by_products,
    attend_in_lanes,
    suits_lanes,
    suits_products,
)
from runtime_shim.compiler.kernels.attention_terms import Scoring
from runtime_shim.compiler.kernels.rotary import Rotary
from runtime_shim.compiler.kernels.splitting import Operands
from runtime_shim.compiler.operators.registry import aten, operator
from runtime_shim.compiler.planner import Planner
from runtime_shim.compiler.symbolic import sym_min
from runtime_shim.compiler.tensor import State, Tensor, broadcast_shape, constant, iota
from serialization.errors import UnsupportedError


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
    last = iota(query.shape[-2]).unsqueeze(-1) if is_causal else None
    return attention(planner, query, key, value, attn_mask, scale, last=last)


@operator("attention.default", "et_vk.sdpa.default")
def attention(
    planner: Planner,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None,
    scale: float | None,
    first: Tensor | None = None,
    last: Tensor | None = None,
    sink: Tensor | None = None,
    cap: float | None = None,
    nan_if_unseen: bool = False,
) -> Tensor:
    """Query heads may outnumber the keys' heads, in which case neighbours share one.

    `bias` is a mask, added or boolean. A row sees the keys from `first` to `last`, and has `sink`
    as one more score. All four broadcast against the scores, the last three with one column. Scores
    become cap * tanh(score / cap) before the mask. A row that sees nothing is zero, or NaN.
    """
    if bias and bias.rank and isinstance(key.storage, State):
        bias = bias.narrow(
            -1, 0, sym_min(bias.shape[-1], key.shape[-2])
        )  # A cache may be held in part.
    modifiers = {"bias": bias, "first": first, "last": last, "sink": sink}
    result, operands = _arranged(planner, query, key, value, modifiers)
    scoring = Scoring(_scale(query, scale), cap or 0.0, math.nan if nan_if_unseen else 0.0)
    if not operands:
        return result
    if suits_lanes(planner, operands, scoring):
        attend_in_lanes(planner, operands, scoring.scale)
    elif suits_products(planner, operands):
        attend_by_products(planner, operands, scoring)
    else:
        attend(planner, operands, scoring)
    return result


@operator("cached_attention.default")
def cached_attention(
    planner: Planner,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    positions: Tensor,
    scale: float | None,
) -> Tensor:
    """Query i sees the keys up to positions[i]. The cost follows the filled part of the cache."""
    result, operands = _arranged(planner, query, key, value, {"last": positions.unsqueeze(-1)})
    scoring = Scoring(_scale(query, scale))
    if operands and suits_lanes(planner, operands, scoring):
        attend_in_lanes(planner, operands, scoring.scale)
    elif operands:
        attend(planner, operands, scoring)
    return result


def _scale(query: Tensor, scale: float | None) -> float:
    return max(query.shape[-1], 1) ** -0.5 if scale is None else scale


def _arranged(
    planner: Planner,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    modifiers: Mapping[str, Tensor | None],
) -> tuple[Tensor, Operands]:
    """The result, and the kernels' operands. There are none if nothing is left to compute."""
    (length, depth), keys, columns = query.shape[-2:], key.shape[-2], value.shape[-1]
    given = {name: tensor for name, tensor in modifiers.items() if tensor is not None}
    if any(given[name].dtype.is_float for name in ("first", "last") if name in given):
        raise ValueError("the ends of a range of keys must be integers")
    shared = broadcast_shape(key.shape[:-2], value.shape[:-2])
    grouped = bool(shared) and query.rank > 2 and query.shape[-3] > shared[-1] > 0
    heads = (*shared[:-1], query.shape[-3]) if grouped else shared
    heads = broadcast_shape(query.shape[:-2], heads, *(t.shape[:-2] for t in given.values()))
    batch = (*heads[:-1], shared[-1]) if grouped else heads
    if not keys * length * columns * math.prod(heads):
        return constant(0, planner.dtype, (*heads, length, columns)), {}

    # Heads inside positions, so that the usual transpose and reshape after attention are free.
    order = [*range(len(heads))]
    order.insert(max(len(heads) - 1, 0), len(heads))
    result = planner.empty((*heads, length, columns), planner.dtype, [*order, len(order)])
    key = key.expand((*batch, keys, depth))
    if not depth:  # Every product is zero.
        query, key = (constant(0, t.dtype, (*t.shape[:-1], 1)) for t in (query, key))

    def by_group(x: Tensor, width: int) -> Tensor:
        x = x.expand((*heads, length, width))
        return x.unflatten(-3, batch[-1], heads[-1] // batch[-1]) if grouped else x.unsqueeze(-3)

    return result, {
        "result": by_group(result, columns),
        "query": by_group(query, key.shape[-1]),
        "key": key,
        "value": value.expand((*batch, keys, columns)),
    } | {
        name: by_group(tensor, keys) if name == "bias" else by_group(tensor, 1).select(-1, 0)
        for name, tensor in given.items()
    }


@operator("rotary.default")
def rotary(planner: Planner, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """x * cos + rotate_half(x) * sin."""
    result = planner.empty(x.shape, planner.dtype, x.order)
    tables = {"cosine": cos.expand(x.shape), "sine": sin.expand(x.shape)}
    planner.record(Rotary(operands={"result": result, "x": x, **tables}, **planner.origin))
    return result
