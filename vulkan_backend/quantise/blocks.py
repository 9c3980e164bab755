"""A weight matrix as integer codes and scales, computed a few rows at a time."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch

from serialization.errors import ExportError
from vulkan_backend.ir.constant import CHUNK_ELEMENTS, Constant
from vulkan_backend.ir.graph import IrTensor, derived
from vulkan_backend.quantise.threads import one_thread

GROUP_STEP = 8
"""Eight 4-bit codes fill a word, and the kernels read one scale for each word."""


@dataclass(frozen=True)
class Quantised:
    """An [N, K] matrix whose element (n, k) is its code times the scale of group k // `group`."""

    codes: IrTensor
    """int8 [N, K], or uint8 [N, K / 2] holding code + 8, with the even k in the low nibble."""
    scales: IrTensor
    """float32 [K / group, N], or [N] for int8 with one group."""
    group: int

    @property
    def is_packed(self) -> bool:
        return self.codes.dtype == torch.uint8


def quantise(weight: IrTensor, kind: str, group_size: int) -> Quantised:
    """Round to the nearest code. Rows that no group size divides get int8 even for "int4"."""
    assert weight.constant is not None
    depth = weight.shape[1]
    packed = kind == "int4" and depth % GROUP_STEP == 0
    sizes = range(min(group_size, depth), 0, -GROUP_STEP)
    group = next(size for size in sizes if depth % size == 0) if packed else depth
    scales_of = partial(_scales, group=group, packed=packed, name=", ".join(weight.constant.names))

    def codes_of(rows: torch.Tensor) -> torch.Tensor:
        rows = rows.float().contiguous()
        scales = scales_of(rows).unsqueeze(-1)
        ratios = rows.unflatten(1, (-1, group)) / torch.where(scales == 0, 1, scales)
        limit = 8 if packed else 128
        return ratios.round_().clamp_(-limit, limit - 1).flatten(1).to(torch.int8)

    scales = by_rows(scales_of, weight, dtype=torch.float32, columns=depth // group)
    return assemble(codes_of, [weight], scales, group, packed)


def dequantised_matrix(weight: torch.Tensor, kind: str, group_size: int) -> torch.Tensor:
    """The numbers that a file holds for this weight, in float32."""
    source = IrTensor(weight.dtype, tuple(weight.shape), constant=Constant.of(weight))
    stored = quantise(source, kind, group_size)
    assert stored.codes.constant and stored.scales.constant
    return expand(stored.codes.constant.load(), stored.scales.constant.load())


def assemble(
    codes_of: Callable[..., torch.Tensor],
    sources: list[IrTensor],
    scales: IrTensor,
    group: int,
    packed: bool,
) -> Quantised:
    """`codes_of` gives int8 codes from some rows of `sources`. `scales` is [N, K / group]."""
    count, depth = sources[0].shape
    if packed:
        codes = by_rows(
            lambda *rows: _pack(codes_of(*rows)), *sources, dtype=torch.uint8, columns=depth // 2
        )
    else:
        codes = by_rows(codes_of, *sources, dtype=torch.int8, columns=depth)
    shape = (count,) if group == depth and not packed else (depth // group, count)
    scales = derived(lambda s: s.t().reshape(shape), scales, dtype=torch.float32, shape=shape)
    return Quantised(codes, scales, group)


def by_rows(
    function: Callable[..., torch.Tensor], *sources: IrTensor, dtype: torch.dtype, columns: int
) -> IrTensor:
    """A constant made from bounded slices of its sources, so that none is widened whole."""
    count, depth = sources[0].shape
    step = max(1, CHUNK_ELEMENTS // depth)

    def compute(*tensors: torch.Tensor) -> torch.Tensor:
        result = torch.empty(count, columns, dtype=dtype)
        # Each operation is so short that threads would spend most of their time waiting.
        with one_thread():
            for start in range(0, count, step):
                result[start : start + step] = function(*(t[start : start + step] for t in tensors))
        return result

    return derived(compute, *sources, dtype=dtype, shape=(count, columns))


def _scales(rows: torch.Tensor, group: int, packed: bool, name: str) -> torch.Tensor:
    groups = rows.float().contiguous().unflatten(1, (-1, group))
    low, high = groups.amin(-1), groups.amax(-1)
    extreme = torch.where(-low > high, low, high)
    if not extreme.isfinite().all():
        raise ExportError(f"weight '{name}' holds an infinity or a NaN, which cannot be quantised")
    # Four bits hold -8 to 7. The scale takes a sign, so that the extreme value maps to -8.
    return extreme / -8 if packed else extreme.abs() / 127


def _pack(codes: torch.Tensor) -> torch.Tensor:
    raised = (codes + 8).to(torch.uint8)
    return raised[:, 0::2] | raised[:, 1::2] << 4


def nibbles(packed: torch.Tensor) -> torch.Tensor:
    """Unpack 4-bit codes into a byte each, which still holds the code plus 8."""
    return torch.stack([packed & 15, packed >> 4], -1).flatten(1)


def expand(codes: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    """The matrix that the elements of a `Quantised` stand for."""
    if codes.dtype == torch.uint8:
        codes = nibbles(codes).to(torch.int8) - 8
    by_row = scales.reshape(-1, len(codes)).t().unsqueeze(-1)
    return (codes.unflatten(1, (by_row.shape[1], -1)) * by_row).flatten(1)
