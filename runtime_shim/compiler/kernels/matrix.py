"""The right-hand side of a matrix product, in the panels that the kernels read."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from runtime_shim.compiler.kernels.elementwise import copy_into
from runtime_shim.compiler.planner import Planner
from runtime_shim.compiler.tensor import F32, SplatOrIota, Tensor, Weight, dense_strides
from serialization.plan.packing import PANEL, Encoding, Panels, Plain
from serialization.rounding import round_up
from serialization.vk.blocks import BlockFormat


@dataclass(frozen=True)
class Matrix:
    """`data` is [batch..., columns, elements of a column].

    Its strides tell where whole panels are, so it may be cut only at multiples of 16 columns.
    """

    data: Tensor
    scales: Tensor | None = None
    """For integer data: float32 [groups, columns], in panels as `data` is."""
    group: int = 0
    """How many values of a column share one scale."""
    varies: bool = False
    """Whether the length of a column may be a dynamic size."""
    bits: int = 0
    """Of a code, if `data` is in a block format. It then holds its own scales."""

    @property
    def kind(self) -> str:
        return f"packed_{self.bits}_bits" if self.bits else self.data.storage.encoding.name.lower()

    def takes(self, summed: Sequence[int]) -> bool:
        """Whether a column has the length that a sum over axes of these sizes needs."""
        *taps, run = summed
        if self.bits:
            row_bytes = BlockFormat(self.bits, self.group).row_bytes(run)
            return not taps and self.data.shape[-1] == 2 * row_bytes
        per_word = self.data.storage.encoding.per_word
        return self.data.shape[-1] == math.prod(taps) * round_up(run, per_word)


def panel_words(data: Tensor) -> int:
    return PANEL * data.shape[-1] // data.storage.encoding.per_word


def stored_weight(x: Tensor) -> Weight | None:
    """The weight, if `x` is all of one, in the file's order."""
    weight = x.storage
    whole = x.offset == 0 and x.is_contiguous and 0 < x.count == weight.size
    return weight if whole and isinstance(weight, Weight) else None


def prepacked(weight: Weight, packing: Panels) -> Tensor:
    """[groups, columns, elements], packed by the host while it loads."""
    length = packing.granule // PANEL
    shape = packing.groups, packing.columns, length
    strides = dense_strides((packing.groups, round_up(packing.columns, PANEL), length))
    return Tensor(Weight(weight.blob, packing), F32, shape, strides)


def widened(x: Tensor) -> Tensor:
    """A narrow float weight, read as float32."""
    weight = x.storage
    if isinstance(weight, Weight) and weight.encoding in (Encoding.F16, Encoding.BF16):
        storage = Weight(weight.blob, Plain(weight.packing.source, F32, weight.size))
        return Tensor(storage, F32, x.shape, x.strides, x.offset)
    return x


def in_memory_as_float32(x: Tensor) -> bool:
    return x.storage.encoding == F32 and not isinstance(x.storage, SplatOrIota)


def in_memory_as_floats(x: Tensor) -> bool:
    return x.storage.encoding in (F32, Encoding.F16, Encoding.BF16) and not isinstance(
        x.storage, SplatOrIota
    )


def matrix_of(planner: Planner, w: Tensor) -> Matrix:
    """Packs `w`, which is [batch..., columns, k], while it loads or else on the device."""
    weight, (*batch, columns, depth) = stored_weight(w), w.shape
    if weight is None or not weight.encoding.is_float:
        return repacked(planner, w, len(batch))
    packing = Panels(weight.packing.source, weight.encoding, math.prod(batch), columns, depth)
    return Matrix(prepacked(weight, packing).unflatten(0, *batch))


def repacked(planner: Planner, w: Tensor, batch_rank: int) -> Matrix:
    """Pack on the device, from [batch..., columns, the axes of the sum...]."""
    batch = w.shape[:batch_rank]
    for axis in range(batch_rank):
        if w.strides[axis] == 0 and w.shape[axis] > 1:
            w = w.narrow(axis, 0, 1)  # A broadcast batch is packed once.
    columns, summed = w.shape[batch_rank], w.shape[batch_rank + 1 :]
    full, rest = divmod(columns, PANEL)
    shape = (*w.shape[:batch_rank], -(-columns // PANEL), *summed, PANEL)
    scratch = planner.empty(shape, F32)
    panels = scratch.move(-1, batch_rank + 1)
    head = w.narrow(batch_rank, 0, full * PANEL).unflatten(batch_rank, full, PANEL)
    copy_into(planner, panels.narrow(batch_rank, 0, full), head)
    if rest:  # The last panel's other columns stay unset: their sums are never stored.
        last = panels.select(batch_rank, full).narrow(batch_rank, 0, rest)
        copy_into(planner, last, w.narrow(batch_rank, full * PANEL, rest))
    length = math.prod(summed)
    data = scratch.view(
        (*shape[:batch_rank], columns, length), (*scratch.strides[:batch_rank], length, 1)
    )
    return Matrix(data.expand((*batch, columns, length)), varies=True)
