"""Embedding tables."""

import math

from runtime_shim.compiler.kernels.elementwise import compute, copy_of, reshape
from runtime_shim.compiler.kernels.gather import checked, gather_at, offsets_of, scatter_at
from runtime_shim.compiler.kernels.matrix import matrix_of, stored_weight
from runtime_shim.compiler.kernels.reduce import integer_scan
from runtime_shim.compiler.operators.registry import aten
from runtime_shim.compiler.planner import Planner
from runtime_shim.compiler.tensor import BOOL, F32, I32, Tensor, constant
from serialization.plan.packing import INT_MIN, PANEL, Encoding
from serialization.rounding import round_up

_SUM, _MEAN, _MAX = range(3)


def table_rows(planner: Planner, table: Tensor, valid: Tensor, dtype: Encoding) -> Tensor:
    """The rows of a strided table at checked indices."""
    offsets = offsets_of(planner, [valid], table.strides[:1]).unsqueeze(-1)
    places = table.addresses().with_axis(0, valid.shape, [0] * valid.rank)
    return gather_at(planner, planner.empty(places.shape, dtype), table, places, offsets)


def panel_rows(planner: Planner, data: Tensor, valid: Tensor, dtype: Encoding) -> Tensor:
    """The same from a Matrix's data, each row with its padding to whole words."""
    per_word, length = data.storage.encoding.per_word, data.shape[-1]
    offsets = compute(planner, "panel_row", I32, valid, PANEL * length, per_word)
    shape = (*valid.shape, length // per_word, per_word)
    places = data.addresses().view(shape, (*[0] * valid.rank, PANEL * per_word, 1))
    rows = planner.empty(shape, dtype)
    for part, first, count in planner.parts(data, valid):
        block = data.view([round_up(count, PANEL) * length], [1], first * length)
        gather_at(part, rows, block, places, offsets.with_trailing(2))
    return reshape(planner, rows, (*valid.shape, length))


def _lookup(planner: Planner, weight: Tensor, indices: Tensor, dtype: Encoding) -> Tensor:
    valid, stored = checked(planner, indices, weight.shape[0]), stored_weight(weight)
    if stored is None or not stored.encoding.is_float:
        return table_rows(planner, weight, valid, dtype)
    # Packed as for a linear layer, so that a tied output head shares the memory.
    rows = panel_rows(planner, matrix_of(planner, weight).data, valid, dtype)
    return rows.narrow(-1, 0, weight.shape[1])


@aten("embedding")
def embedding(planner: Planner, weight: Tensor, indices: Tensor, *_training: object) -> Tensor:
    return _lookup(planner, weight, indices, planner.dtype)


@aten("_embedding_bag", "_embedding_bag_forward_only")
def embedding_bag(
    planner: Planner,
    weight: Tensor,
    indices: Tensor,
    offsets: Tensor,
    _scale_grad_by_freq: bool,
    mode: int,
    _sparse: bool,
    per_sample_weights: Tensor | None,
    include_last_offset: bool,
    padding_idx: int,
) -> list[Tensor | None]:
    """The other three results serve only the backward pass."""
    count, bags, width = indices.count, offsets.count - include_last_offset, weight.shape[1]
    # An index's bag is the number of offsets up to its position, less one.
    starts = copy_of(planner, constant(0, I32, [count + 1]))
    nowhere = starts.addresses().view(offsets.shape, [0])
    scatter_at(
        planner, starts, constant(1, I32), nowhere, checked(planner, offsets, count + 1), "sum"
    )
    begun = integer_scan(planner, starts.narrow(0, 0, count), "sum", I32)
    bag = compute(planner, "sub", I32, begun, 1)
    if padding_idx >= 0:
        padding = compute(planner, "eq", BOOL, indices, padding_idx)
        bag = compute(planner, "where", I32, padding, INT_MIN, bag)

    def bagged(values: Tensor, bag: Tensor, start: float, how: str) -> Tensor:
        """Rows of no bag fall outside the result, and are skipped."""
        total = copy_of(planner, constant(start, F32, (bags, values.shape[1])))
        places = total.addresses().with_axis(0, [count], [0])
        jumps = offsets_of(planner, [bag], total.strides[:1]).unsqueeze(-1)
        return scatter_at(planner, total, values, places, jumps, how)

    rows = _lookup(planner, weight, indices, F32)
    if per_sample_weights:
        rows = compute(planner, "mul", F32, rows, per_sample_weights.unsqueeze(-1))
    result = bagged(rows, bag, -math.inf, "max") if mode == _MAX else bagged(rows, bag, 0, "sum")
    if mode != _SUM and width:
        if mode == _MEAN:  # PyTorch counts indices past the last offset into the last bag's size.
            bag = compute(planner, "minimum", I32, bag, bags - 1)
        sizes = bagged(constant(1, F32, (count, 1)), bag, 0, "sum")
        result = compute(planner, "div", F32, result, sizes) if mode == _MEAN else result
        result = compute(planner, "where", F32, sizes, result, 0)
    return [result, None, None, None]
