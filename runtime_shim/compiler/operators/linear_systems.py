"""Batches of small linear systems and Cholesky factors, a column at a time; see eliminate.comp."""

from runtime_shim.compiler.kernels.elementwise import copy_into, copy_of
from runtime_shim.compiler.kernels.splitting import shared_cuts, split
from runtime_shim.compiler.operators.registry import operator
from runtime_shim.compiler.planner import Planner
from runtime_shim.compiler.symbolic import pinned
from runtime_shim.compiler.tensor import F32, I32, Tensor, constant


@operator("solve.default")
def solve(planner: Planner, matrices: Tensor, sides: Tensor) -> tuple[Tensor, Tensor]:
    """For [batch, n, n] and [batch, n, k]. Gives the solutions, and LAPACK's `info` for each."""
    batch, rows, count = sides.shape
    if matrices.shape != (batch, rows, rows):
        raise ValueError(f"matrices of shape {matrices.shape} do not suit sides of {sides.shape}")
    both = planner.empty((batch, rows, rows + count), F32)
    copy_into(planner, both.narrow(2, 0, rows), matrices)
    copy_into(planner, both.narrow(2, rows, count), sides)
    both, info = _eliminated(planner, both, cholesky=False)
    return both.narrow(2, rows, count), info


@operator("cholesky.default")
def cholesky(planner: Planner, matrices: Tensor) -> tuple[Tensor, Tensor]:
    """For [batch, n, n]. Gives the lower factors, and LAPACK's `info` for each."""
    if matrices.rank != 3 or matrices.shape[1] != matrices.shape[2]:
        raise ValueError(f"the shape {matrices.shape} is not that of a batch of square matrices")
    return _eliminated(planner, copy_of(planner, matrices, F32), cholesky=True)


def _eliminated(planner: Planner, source: Tensor, cholesky: bool) -> tuple[Tensor, Tensor]:
    batch, rows, width = source.shape
    info = copy_of(planner, constant(0, I32, (batch,)))
    planner.check_room(rows := pinned(rows))
    for column in range(rows):
        operands = {"result": planner.empty(source.shape, F32), "info": info, "source": source}
        for piece in split(planner, operands, shared_cuts(list(operands), 1)):
            count = piece["result"].count
            planner.launch(
                "eliminate",
                count,
                [],
                piece,
                work=count * (64 + 8 * rows),
                count=count,
                rows=rows,
                width=width,
                column=column,
                CHOLESKY=cholesky,
            )
        source = operands["result"]
    return source, info
