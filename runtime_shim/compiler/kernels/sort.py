"""A merge sort that drops, in every pass, what can no longer be among the first; see sort.comp."""

from runtime_shim.compiler.kernels.reduce import bindable_lines
from runtime_shim.compiler.kernels.splitting import shared_cuts, split, walk
from runtime_shim.compiler.planner import Planner
from runtime_shim.compiler.symbolic import sym_min
from runtime_shim.compiler.tensor import F32, I32, Tensor, positions

_SHORT_ROW = 32  # One pass sorts it, by comparing each pair.
_FIRST_WAYS, _WAYS = 8, 4


def first_in_order(
    planner: Planner, lines: Tensor, wanted: int, descending: bool
) -> tuple[Tensor, Tensor]:
    """The first `wanted` elements of each sorted line, and where they were."""
    *outer, size = lines.shape
    indices = positions(lines.shape, len(outer))
    if not 0 <= wanted <= size:
        raise ValueError(f"a line of {size:,} elements has no first {wanted:,}")
    if size == 1 or not wanted * lines.count:
        return lines.narrow(-1, 0, wanted), indices.narrow(-1, 0, wanted)
    keys, run = bindable_lines(planner, lines, size), 1
    while run < size:
        most = _SHORT_ROW if size <= _SHORT_ROW else _FIRST_WAYS if run == 1 else _WAYS
        ways = sym_min(most, -(-size // run))
        merged = sym_min(run * ways, size)
        kept, (groups, rest) = sym_min(merged, wanted), divmod(size, merged)
        shape = (*outer, groups * kept + sym_min(rest, kept))
        operands = {
            "keys": keys,
            "indices": indices,
            "sorted_keys": planner.empty(shape, F32 if lines.dtype.is_float else lines.dtype),
            "sorted_indices": planner.empty(shape, I32),
        }
        for piece in split(planner, operands, shared_cuts(list(operands), len(outer))):
            axes = walk([piece[name] for name in ("sorted_keys", "keys", "indices")], len(outer))
            count = piece["keys"].count
            planner.launch(
                "sort",
                count,
                axes,
                piece,
                work=8 * count * ways * run.bit_length(),
                count=count,
                size=size,
                run=run,
                ways=ways,
                kept=kept,
                key_stride=keys.strides[-1],
                descending=int(descending),
                RANK=len(axes),
            )
        keys, indices = operands["sorted_keys"], operands["sorted_indices"]
        size, run = shape[-1], kept
    return keys, indices
