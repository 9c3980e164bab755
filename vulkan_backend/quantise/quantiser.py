"""Chooses each matrix's scheme, and makes the constants that hold it."""

import hashlib
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from serialization.vk.blocks import LEAST_SCALE
from vulkan_backend.ir.constant import CHUNK_ELEMENTS, Constant, chunks, identity
from vulkan_backend.ir.graph import IrTensor
from vulkan_backend.ir.paging import Spill, paged
from vulkan_backend.quantise.blocks import (
    GROUP_STEP,
    Quantised,
    as_quantised,
    fill_by_rows,
    rounded_rows,
    rounding,
)
from vulkan_backend.quantise.schemes import BlockScheme, ScaledScheme, Scheme

GROUP_SIZE = 32
_ACTIVATION_GROUP = 32
"""How many activations share a scale, in the kernels that round them."""
_VOCABULARY = 12
"""A matrix with this many rows for each column is a vocabulary's table, or its output layer."""
_LEAST_PEAK = LEAST_SCALE * 2**7
"""The smallest row that the widest codes of a block format still span."""


class Planned(NamedTuple):
    """What a look at the whole model has decided for one matrix."""

    scheme: Scheme
    stored: torch.Tensor | None = None
    """Its calibrated rows. Without them, each weight goes to its nearest code."""


class RoundedOnce:
    """Rounds each matrix once, however many methods read it, and keeps its rows on disk."""

    def __init__(self, spill: Spill) -> None:
        self._spill = spill
        self._known: dict[Hashable, tuple[Constant, torch.Tensor]] = {}

    def rows(self, source: Constant, scheme: Scheme) -> torch.Tensor:
        matrix = source.load()
        key = identity(matrix) if source.holds(matrix) else source, scheme
        if key not in self._known:
            stored = self._spill.empty(
                (len(matrix), scheme.row_bytes(matrix.shape[1])), torch.uint8
            )
            self._known[key] = source, fill_by_rows(stored, rounding(source, scheme), matrix)
        return self._known[key][1]


@dataclass(frozen=True)
class Quantiser:
    kind: str
    group_size: int = GROUP_SIZE
    stock: bool = False
    """Whether to keep to the forms that ExecuTorch's C++ runtime has."""
    plan: Mapping[str, Planned] = field(default_factory=dict)
    """What is planned for each matrix, by its `matrix_key`."""
    rounded: RoundedOnce | None = None
    """Without it, a matrix is rounded whenever it is hashed or written."""
    int8_activations: bool = False

    def scheme(self, rows: int, depth: int, bits: int | None = None) -> Scheme:
        """Rows that no group size divides get int8 even for "int4"."""
        if self.kind == "int8" or depth % GROUP_STEP:
            return ScaledScheme(8, depth)
        sizes = range(min(self.group_size, depth), 0, -GROUP_STEP)
        group = next(size for size in sizes if depth % size == 0)
        if self.stock:
            return ScaledScheme(4, group)
        return BlockScheme(bits or (5 if likely_sensitivity(rows, depth) >= 2 else 4), group)

    def schemes(self, matrix: torch.Tensor, widths: Iterable[int | None] = (None,)) -> list[Scheme]:
        """The scheme at each width for [experts, rows, depth]. Tiny weights get int8."""
        _, rows, depth = matrix.shape
        schemes = [self.scheme(rows, depth, bits) for bits in widths]
        if isinstance(schemes[0], BlockScheme) and _is_too_small_for_blocks(matrix):
            return [ScaledScheme(8, depth)]
        return list(dict.fromkeys(schemes))

    def quantise(self, weight: IrTensor, experts: int = 1) -> Quantised:
        """`weight` is the matrices of its `experts`, one below the other."""
        scheme, rows = self._stored(weight, experts)
        return as_quantised(rows, scheme, weight.shape[1])

    def dequantised(self, weight: torch.Tensor, bits: int | None = None) -> torch.Tensor:
        """The float32 numbers that a file holds for [rows, depth] or [experts, rows, depth]."""
        matrix = weight.flatten(0, -2)
        source = IrTensor(matrix.dtype, tuple(matrix.shape), constant=Constant.of(matrix))
        scheme, rows = self._stored(source, len(matrix) // weight.shape[-2], bits)
        assert rows.constant is not None
        return scheme.values(rows.constant.load(), matrix.shape[1]).reshape(weight.shape)

    def layer_input(self, x: torch.Tensor) -> torch.Tensor:
        """What a GPU that rounds activations multiplies by a quantised matrix, in place of `x`."""
        depth = x.shape[-1]
        if not self.int8_activations or x.numel() <= depth:  # One row is not worth rounding.
            return x
        if depth % _ACTIVATION_GROUP or self.scheme(1, depth).group % _ACTIVATION_GROUP:
            return x
        groups = x.float().unflatten(-1, (-1, _ACTIVATION_GROUP))
        scales = groups.abs().amax(-1, keepdim=True) / 127
        codes = (groups / torch.where(scales == 0, 1, scales)).round()
        return (codes * scales).flatten(-2).to(x.dtype)

    def _stored(
        self, weight: IrTensor, experts: int, bits: int | None = None
    ) -> tuple[Scheme, IrTensor]:
        source, rows = weight.constant, weight.shape[0]
        assert source is not None
        matrix = source.load()
        planned = self.plan.get(matrix_key(matrix)) if self.plan else None
        by_expert = matrix.unflatten(0, (experts, rows // experts))
        scheme, stored = planned or Planned(self.schemes(by_expert, [bits])[0])
        del matrix, by_expert
        if stored is None and self.rounded:
            stored = self.rounded.rows(source, scheme)
        if stored is None:
            return scheme, rounded_rows(weight, scheme)
        constant = Constant.of(stored, source.names, source.tag)
        return scheme, IrTensor(torch.uint8, tuple(stored.shape), constant=constant)


def _is_too_small_for_blocks(matrix: torch.Tensor) -> bool:
    """Whether a row that is not all zeros would lose its digits to a block's least scale.

    In a vocabulary, the rows of unused tokens decay towards zero, so there most rows must.
    """
    _, rows, depth = matrix.shape
    step, tiny, others = max(CHUNK_ELEMENTS // depth, 1), 0, 0
    for part in paged((part for expert in matrix for part in expert.split(step)), matrix):
        low, high = part.aminmax(dim=1)
        peaks = torch.maximum(-low, high).float()
        tiny += int(((peaks > 0) & (peaks < _LEAST_PEAK)).sum())
        others += int((peaks >= _LEAST_PEAK).sum())
    return tiny > (others if rows >= _VOCABULARY * depth else 0)


def likely_sensitivity(rows: int, depth: int) -> float:
    """How much an error in one weight costs, by its matrix's shape alone; 1 for most.

    A vocabulary's weights decide the logits directly. A layer that narrows, as a transformer's
    value and down projections do, adds up more errors in each of fewer results.
    """
    return 3 if rows >= _VOCABULARY * depth else min(max(depth / rows, 1), 4)


def matrix_key(matrix: torch.Tensor) -> str:
    """Equal for equal values, under whatever name, layout or float type a method reads them."""
    digest = hashlib.sha256(str(tuple(matrix.shape)).encode())
    for chunk in chunks(matrix):
        digest.update(chunk.float().contiguous().numpy().data)
    return digest.hexdigest()
