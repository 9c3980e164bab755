"""A weight matrix as integer codes and scales, computed a few rows at a time."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from serialization.errors import ExportError
from serialization.vk.blocks import RUN
from vulkan_backend.ir.constant import CHUNK_ELEMENTS, Constant
from vulkan_backend.ir.graph import IrTensor, derived
from vulkan_backend.ir.paging import paged
from vulkan_backend.quantise.schemes import ScaledScheme, Scheme, pack_nibbles

GROUP_STEP = RUN
"""Eight 4-bit codes fill a word, and the kernels read one scale for each word."""


@dataclass(frozen=True)
class Quantised:
    """An [N, K] matrix whose element (n, k) is its code times the scale of group k // `group`."""

    codes: IrTensor
    """int8 [N, K], or uint8 [N, K / 2] holding code + 8, with the even k in the low nibble."""
    scales: IrTensor | None
    """float32 [K / group, N], or [N] for int8 with one group. None in a block format."""
    group: int
    block_bits: int = 0
    """If set, `codes` is uint8 [N, the bytes of a row] in that block format, scales and all."""

    @property
    def is_packed(self) -> bool:
        return self.codes.dtype == torch.uint8

    @property
    def bits(self) -> int:
        return self.block_bits or (4 if self.is_packed else 8)

    @property
    def nbytes(self) -> int:
        return self.codes.nbytes + (self.scales.nbytes if self.scales else 0)


def quantise(weight: IrTensor, kind: str, group_size: int) -> Quantised:
    """As signed codes and float32 scales. `group_size` is for "int4", and must divide a row."""
    depth = weight.shape[1]
    scheme = ScaledScheme(4, group_size) if kind == "int4" else ScaledScheme(8, depth)
    return as_quantised(rounded_rows(weight, scheme), scheme, depth)


def rounded_rows(weight: IrTensor, scheme: Scheme) -> IrTensor:
    """The scheme's stored rows, with each weight at its nearest code."""
    assert weight.constant is not None
    stored = rounding(weight.constant, scheme)
    return by_rows(stored, weight, dtype=torch.uint8, columns=scheme.row_bytes(weight.shape[1]))


def rounding(weight: Constant, scheme: Scheme) -> Callable[[torch.Tensor], torch.Tensor]:
    """The function that gives the stored form of some of the weight's rows."""
    name = ", ".join(weight.names)
    return lambda rows: scheme.store(scheme.round(quantisable(rows, scheme, name)))


def quantisable(rows: torch.Tensor, scheme: Scheme, name: str) -> torch.Tensor:
    """The rows as dense float32, if the scheme can hold them."""
    rows = rows.float().contiguous()
    peak = torch.stack(rows.aminmax()).abs().max()
    if not peak.isfinite():
        raise ExportError(f"weight '{name}' holds an infinity or a NaN, which cannot be quantised")
    if peak > scheme.largest:
        raise ExportError(
            f"weight '{name}' holds {peak:.3g}, and {scheme.bits}-bit blocks reach "
            f"{scheme.largest:.3g}; use quantize='int8'"
        )
    return rows


def as_quantised(stored: IrTensor, scheme: Scheme, depth: int) -> Quantised:
    """Scaled rows become two constants. Reading the codes leaves the scales ready to be read."""
    if not isinstance(scheme, ScaledScheme):
        return Quantised(stored, None, scheme.group, scheme.bits)
    assert stored.constant is not None
    source, count, ready = stored.constant, stored.shape[0], list[torch.Tensor]()
    shape = (count,) if scheme.bits == 8 else (depth // scheme.group, count)

    def codes_of(rows: torch.Tensor) -> torch.Tensor:
        codes, scales = scheme.parts(rows, depth)
        ready[:] = [scales]
        return codes

    def scales_of() -> torch.Tensor:
        return (ready.pop() if ready else scheme.parts(source.load(), depth)[1]).t().reshape(shape)

    dtype = torch.int8 if scheme.bits == 8 else torch.uint8
    codes = derived(codes_of, stored, dtype=dtype, shape=(count, depth * scheme.bits // 8))
    scales = Constant(scales_of, (), source.names, source.tag, source.depth + 1)
    return Quantised(codes, IrTensor(torch.float32, shape, constant=scales), scheme.group)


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
    shape = sources[0].shape[0], columns

    def compute(*tensors: torch.Tensor) -> torch.Tensor:
        return fill_by_rows(torch.empty(shape, dtype=dtype), function, *tensors)

    return derived(compute, *sources, dtype=dtype, shape=shape)


def fill_by_rows(
    result: torch.Tensor, function: Callable[..., torch.Tensor], *sources: torch.Tensor
) -> torch.Tensor:
    count, depth = sources[0].shape
    step = max(1, CHUNK_ELEMENTS // depth)
    # Each operation is so short that threads would spend most of their time waiting.
    with one_thread():
        for start in paged(range(0, count, step), result, *sources):
            result[start : start + step] = function(*(t[start : start + step] for t in sources))
    return result


def _pack(codes: torch.Tensor) -> torch.Tensor:
    return pack_nibbles((codes + 8).to(torch.uint8))


@contextmanager
def one_thread() -> Iterator[None]:
    """Keeps torch's thread pool out of work that is too short for it."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)
