"""GPTQ (Frantar et al., 2022): rounding with error feedback.

Columns are rounded in turn, and each makes up for the errors of those before it, as far as the
layer's inputs are correlated.
"""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from vulkan_backend.ir.constant import CHUNK_ELEMENTS
from vulkan_backend.quantise.blocks import one_thread, quantisable
from vulkan_backend.quantise.schemes import Rounded, Scheme

_BLOCK = 64
_ROW_ELEMENTS = 1 << 22
_DAMPING = 0.01
_TABLE_DAMPING = 0.3
"""A tied table is also read as it is, so its errors must stay small in every direction."""


class HessianFactor(NamedTuple):
    """What a layer's inputs say about rounding its matrix."""

    order: Tensor
    """The columns, from the one with the largest inputs."""
    carries: Tensor
    """[k, j]: the share of the j-th error in that order that is added to the k-th weight."""
    importance: Tensor
    """By column, the cost of a squared error that later columns cannot make up for."""


def second_moments(inputs: Iterable[Tensor], depth: int) -> tuple[Tensor, int]:
    """The sum of each token's outer product, and the number of tokens."""
    total, count = torch.zeros(depth, depth), 0
    for x in inputs:
        total.addmm_(x.t(), x)
        count += len(x)
    return total, count


def hessian_factor(moments: Tensor, tokens: int, is_table: bool) -> HessianFactor:
    depth, squares = len(moments), moments.diagonal()
    mean = float(squares.mean()) or 1.0
    # With few tokens for each column, most correlations are chance, and are trusted less.
    trust = tokens / (tokens + depth / 2)
    backwards = squares.argsort(stable=True)
    shrunk = moments[backwards][:, backwards].double().mul_(trust / mean)
    shrunk.diagonal().copy_(squares[backwards] / mean + (_TABLE_DAMPING if is_table else _DAMPING))
    # Reversed, the Cholesky factor is the upper triangle R for which the moments are R @ R.T.
    upper = torch.linalg.cholesky(shrunk).float().flip(0, 1)
    order, pivots = backwards.flip(0), upper.diagonal()
    importance = torch.empty(depth).index_copy_(0, order, pivots.square())
    return HessianFactor(order, (upper / pivots).t().contiguous(), importance)


def round_by_gptq(matrix: Tensor, scheme: Scheme, factor: HessianFactor, name: str) -> Tensor:
    """The scheme's stored rows. Rows do not affect each other, so only some are widened at once."""
    parts = matrix.split(max(_ROW_ELEMENTS // matrix.shape[1], 1))
    return torch.cat(
        [scheme.store(_round(quantisable(p, scheme, name), scheme, factor)) for p in parts]
    )


def _round(rows: Tensor, scheme: Scheme, factor: HessianFactor) -> Rounded:
    (order, carries, importance), depth = factor, rows.shape[1]
    with one_thread():
        parts = rows.split(max(CHUNK_ELEMENTS // depth, 1))
        fits = [scheme.fit_rows(part, importance) for part in parts]
    scales, zeros = map(torch.cat, zip(*fits, strict=True))
    by_group = list(zip(scales.t().contiguous(), zeros.t().contiguous(), strict=True))
    groups = (order // scheme.group).tolist()
    # A column's weights become its errors once it is rounded.
    errors, codes = rows.t()[order].contiguous(), torch.empty(depth, len(rows), dtype=torch.uint8)
    for start in range(0, depth, _BLOCK):
        block = slice(start, start + _BLOCK)
        targets = torch.addmm(errors[block], carries[block, :start], errors[:start])
        with one_thread():
            for k, target in enumerate(targets, start):
                scale, zero = by_group[groups[k]]
                target.addmv_(errors[start:k].t(), carries[k, start:k])
                codes[k] = code = scheme.codes(target, scale, zero)
                errors[k].addcmul_(code.sub_(zero), scale, value=-1)
    return Rounded(codes[order.argsort()].t().contiguous(), scales, zeros)
