"""The stock exporter's other fused operators: KV caches, rotary embeddings, convolutions."""

from typing import Any

from runtime_shim.compiler.kernels.elementwise import compute, compute_into, copy_into, reshape
from runtime_shim.compiler.kernels.rotary import rotation
from runtime_shim.compiler.operators.attention import attention, cached_attention, rotary
from runtime_shim.compiler.operators.convolution import Sizes, convolution
from runtime_shim.compiler.operators.copies import cat
from runtime_shim.compiler.operators.pointwise import clamp
from runtime_shim.compiler.operators.registry import operator
from runtime_shim.compiler.planner import Planner
from runtime_shim.compiler.tensor import Tensor, iota
from serialization.errors import UnsupportedError


@operator("update_cache.default", "llama.update_cache.default", mutates=(1,))
def update_cache(planner: Planner, value: Tensor, cache: Tensor, start: int) -> None:
    """[batch, positions, heads, depth]."""
    if not 0 <= start <= cache.shape[1] - value.shape[1]:
        raise ValueError(
            f"{value.shape[1]} positions from {start} pass a cache of {cache.shape[1]}"
        )
    copy_into(planner, cache.narrow(1, start, value.shape[1]), value)


@operator("llama.custom_sdpa.default", "custom_sdpa.default")
def attend_to_cache(
    planner: Planner,
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    start: int,
    attn_mask: Tensor | None,
    dropout_p: float,
    is_causal: bool,
    scale: float | None,
) -> Tensor:
    if dropout_p:
        raise UnsupportedError("dropout is for training")
    length = query.shape[1]
    query, keys, values = (t.move(1, 2) for t in (query, keys, values))
    if attn_mask is not None:
        keys, values = (t.narrow(2, 0, attn_mask.shape[-1]) for t in (keys, values))
        return attention(planner, query, keys, values, attn_mask, scale).move(2, 1)
    last = iota(length, start) if is_causal else iota(length, start + length - 1, 0)
    return cached_attention(planner, query, keys, values, last, scale).move(2, 1)


@operator("sdpa_with_kv_cache.default", "llama.sdpa_with_kv_cache.default", mutates=(3, 4))
def update_and_attend(
    planner: Planner,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    keys: Tensor,
    values: Tensor,
    start: int,
    _length: int,
    *options: Any,
) -> Tensor:
    update_cache(planner, key, keys, start)
    update_cache(planner, value, values, start)
    return attend_to_cache(planner, query, keys, values, start, *options)


def _rotate_pairs(planner: Planner, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    pairs = x.unflatten(-1, x.shape[-1] // 2, 2)
    result = planner.empty(pairs.shape, planner.dtype, pairs.order)
    planner.record(rotation(planner, result, pairs, cos.unsqueeze(-1), sin.unsqueeze(-1), -1))
    return reshape(planner, result, x.shape)


@operator("et_vk.apply_rotary_emb.default")
def rotary_of_pairs(
    planner: Planner, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor
) -> list[Tensor]:
    cos, sin = (t.unsqueeze(1) if t.rank == 2 else t for t in (cos, sin))
    return [_rotate_pairs(planner, x, cos, sin) for x in (q, k)]


@operator("et_vk.apply_rotary_emb_interleaved.default")
def rotary_from_one_table(planner: Planner, x: Tensor, table: Tensor) -> Tensor:
    table = reshape(planner, table, (x.shape[1], x.shape[2] // 2, 2))
    return _rotate_pairs(planner, x, table.select(-1, 0), table.select(-1, 1))


@operator("et_vk.apply_rotary_emb_hf.default")
def rotary_of_halves(
    planner: Planner, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, start: int
) -> list[Tensor]:
    """The tables may cover only the first part of each head."""
    width, length = cos.shape[-1], q.shape[1]
    cos, sin = (t.narrow(-2, start, length).unsqueeze(-2) for t in (cos, sin))
    results = []
    for x in (q, k):
        turned, rest = rotary(planner, x.narrow(-1, 0, width), cos, sin), x.shape[-1] - width
        results.append(cat(planner, [turned, x.narrow(-1, width, rest)], -1) if rest else turned)
    return results


@operator("et_vk.swiglu.default")
def swiglu(planner: Planner, gate: Tensor, up: Tensor) -> Tensor:
    return compute(planner, "mul", planner.dtype, compute(planner, "silu", planner.dtype, gate), up)


@operator("et_vk.grid_priors.default")
def grid_priors(planner: Planner, x: Tensor, stride: int, offset: float) -> Tensor:
    """The (x, y) of each cell of a feature map, in the image's pixels."""
    height, width = x.shape[-2:]
    result = planner.empty((height, width, 2), planner.dtype)
    for slot, cells in enumerate((iota(width), iota(height).unsqueeze(1))):
        compute_into(planner, "fma", result.select(-1, slot), cells, stride, offset * stride)
    return reshape(planner, result, (height * width, 2))


def _clamped(planner: Planner, x: Tensor, low: float | None, high: float | None) -> Tensor:
    return x if low is None and high is None else clamp(planner, x, low, high)


@operator("et_vk.conv_with_clamp.default", "conv_with_clamp.default")
def convolution_with_clamp(planner: Planner, *args: Any) -> Tensor:
    return _clamped(planner, convolution(planner, *args[:-2]), *args[-2:])


operator("et_vk.conv2d_gemm.default")(convolution)


@operator("et_vk.conv1d_dw.default", "et_vk.conv1d_pw.default")
def convolution_1d(
    planner: Planner,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    groups: int,
    low: float | None,
    high: float | None,
) -> Tensor:
    geometry = stride, padding, dilation, False, [0], groups
    return _clamped(planner, convolution(planner, x, weight, bias, *geometry), low, high)
