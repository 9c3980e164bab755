"""Our own decompositions, for operators that torch leaves whole or takes down to primitives."""

import math
from typing import Any

import torch
from torch import Tensor

from vulkan_backend.frontend.checks import CHECK_RULES
from vulkan_backend.frontend.decomposition import antialiasing

aten = torch.ops.aten

_MAX_COMPARED_EDGES = 256


def _var_mean(x: Tensor, dim: Any = None, *, correction: Any = None, keepdim: bool = False) -> Any:
    variance = aten.var.correction(x, dim, correction=correction, keepdim=keepdim)
    return variance, aten.mean.dim(x, dim, keepdim)


def _sort(x: Tensor, *, stable: bool | None, dim: int = -1, descending: bool = False) -> Any:
    # The GPU's sort is always stable.
    return aten.sort.default(x, dim, descending)


def _median_along(x: Tensor, dim: int, keepdim: bool = False) -> Any:
    if x.dim() == 0:
        return x.clone(), torch.zeros_like(x, dtype=torch.int64)
    values, indices = aten.sort.default(x, dim)
    # NaN sorts last, and any NaN is the median.
    numbers = (x == x).sum(dim, keepdim=True)
    place = torch.where(numbers == x.shape[dim], (numbers - 1) // 2, numbers)
    found = values.gather(dim, place), indices.gather(dim, place)
    return found if keepdim else tuple(part.squeeze(dim) for part in found)


def _median(x: Tensor) -> Any:
    return NotImplemented if 0 in x.shape else _median_along(x.reshape(-1), 0)[0]


def _shift_left(x: Tensor, bits: int) -> Any:
    return x * 2**bits if 0 <= bits < 31 else NotImplemented


def _shift_right(x: Tensor, bits: int) -> Any:
    fits = 0 <= bits < min(31, torch.iinfo(x.dtype).bits - 1)
    return torch.div(x, 2**bits, rounding_mode="floor") if fits else NotImplemented


def _addbmm(x: Tensor, left: Tensor, right: Tensor, *, beta: Any = 1, alpha: Any = 1) -> Any:
    rows, columns = left.transpose(0, 1).flatten(1), right.flatten(0, 1)
    return torch.addmm(x, rows, columns, beta=beta, alpha=alpha)


def _masked_scatter(x: Tensor, mask: Tensor, source: Tensor) -> Any:
    if source.numel() == 0:
        return NotImplemented
    x, mask = torch.broadcast_tensors(x, mask)
    # Not clamped from above, so that too short a source is an index error, as in eager.
    positions = (mask.flatten().cumsum(0) - 1).clamp(min=0)
    return torch.where(mask, source.flatten()[positions].view(x.shape), x)


def _bucketize(x: Tensor, edges: Tensor, *, out_int32: bool = False, right: bool = False) -> Any:
    if not isinstance(edges.shape[0], int) or edges.shape[0] > _MAX_COMPARED_EDGES:
        return NotImplemented
    # Negated so that NaN lands in the last bucket.
    passed = ~(x[..., None] < edges if right else x[..., None] <= edges)
    return passed.sum(-1, dtype=torch.int32 if out_int32 else torch.int64)


def _histogram(x: Tensor, bins: int = 100, min: float = 0, max: float = 0) -> Any:
    if min >= max:  # The range would come from the data.
        return NotImplemented
    x = x.flatten()
    inside = (x >= min) & (x <= max)
    places = ((torch.where(inside, x, min) - min) * bins / (max - min)).long().clamp(max=bins - 1)
    return x.new_zeros(bins).index_add(0, places, inside.to(x.dtype))


def _grouped_product(
    x: Tensor, matrices: Tensor, offs: Any = None, *more: Any, **named: Any
) -> Any:
    """Rows up to offs[0] take the first matrix, and so on. Those past the last are undefined."""
    if offs is None or (x.dim(), matrices.dim()) != (2, 3):
        return NotImplemented
    if any(option is not None for option in (*more, *named.values())):
        return NotImplemented
    routes = (torch.arange(x.shape[0]).unsqueeze(1) >= offs[:-1]).sum(1)
    return torch.bmm(x.unsqueeze(1), matrices[routes]).squeeze(1)


def _empty_permuted(size: list[int], order: list[int], **options: Any) -> Any:
    stored = torch.empty([size[axis] for axis in order], **options)
    return stored.permute([order.index(axis) for axis in range(len(order))])


RULES_BY_NAME = {"transformers.grouped_mm_fallback.default": _grouped_product}
"""For operators that exist only once their library is imported."""

RULES: dict[Any, Any] = {
    aten.empty_permuted.default: _empty_permuted,
    aten._upsample_bilinear2d_aa.default: antialiasing.bilinear,
    aten._upsample_bicubic2d_aa.default: antialiasing.bicubic,
    **CHECK_RULES,
    aten.histc.default: _histogram,
    aten._grouped_mm.default: _grouped_product,
    aten.var_mean.correction: _var_mean,
    aten.addbmm.default: _addbmm,
    aten.masked_scatter.default: _masked_scatter,
    aten.bucketize.Tensor: _bucketize,
    aten.median.dim: _median_along,
    aten.median.default: _median,
    aten.sort.stable: _sort,
    aten.exp2.default: lambda x: torch.pow(2.0, x),
    aten.round.decimals: lambda x, *, decimals: torch.round(x * 10.0**decimals) / 10.0**decimals,
    aten.isposinf.default: lambda x: x == math.inf,
    aten.isneginf.default: lambda x: x == -math.inf,
    aten.fmax.default: lambda x, y: torch.where((x >= y) | y.isnan(), x, y),
    aten.fmin.default: lambda x, y: torch.where((x <= y) | y.isnan(), x, y),
    aten.__lshift__.Scalar: _shift_left,
    aten.__rshift__.Scalar: _shift_right,
    aten.bitwise_left_shift.Tensor_Scalar: _shift_left,
    aten.bitwise_right_shift.Tensor_Scalar: _shift_right,
}
