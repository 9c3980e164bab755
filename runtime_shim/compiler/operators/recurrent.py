"""One direction of one recurrent layer, over however many steps the input has."""

from runtime_shim.compiler.kernels.elementwise import compute, compute_into, copy_of
from runtime_shim.compiler.kernels.gemm import gemm
from runtime_shim.compiler.kernels.matrix import matrix_of
from runtime_shim.compiler.kernels.splitting import shared_cuts, split
from runtime_shim.compiler.operators.registry import operator
from runtime_shim.compiler.planner import Planner
from runtime_shim.compiler.tensor import F32, Tensor

_GATES = {"lstm": 4, "gru": 3, "tanh": 1, "relu": 1}


@operator("recurrent.default")
def recurrent(
    planner: Planner,
    gates: Tensor,
    state: Tensor,
    cell: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    projection: Tensor | None,
    kind: str,
    reverse: bool,
) -> tuple[Tensor, Tensor]:
    """`gates` is the input's part of them: [steps, batch, gates]. Only an LSTM changes `cell`.

    Returns the state after each step, and the last cell.
    """
    (steps, batch, total), count = gates.shape, _GATES[kind]
    width = total // count
    size = projection.shape[0] if projection else width
    if total % count or state.shape != (batch, size) or cell.shape != (batch, width):
        raise ValueError(f"gates of shape {gates.shape} meet a state of shape {state.shape}")
    planner.check_room(2 * steps)
    gates = gates if gates.is_contiguous else copy_of(planner, gates)
    state, cell = copy_of(planner, state, F32), copy_of(planner, cell, F32)
    states, matrix = planner.empty((steps, batch, size), F32), matrix_of(planner, weight)
    projected = projection and matrix_of(planner, projection)
    for step in reversed(range(steps)) if reverse else range(steps):
        own = gemm(planner, planner.empty((batch, total), F32), state, matrix, bias)
        result = planner.empty((batch, width), F32) if projected else states.select(0, step)
        operands = {"result": result, "from_input": gates.select(0, step), "from_state": own}
        if kind == "lstm":
            operands |= {"previous": cell, "cell": (cell := planner.empty(cell.shape, F32))}
            _step(planner, operands, count)
        elif kind == "gru":
            _step(planner, operands | {"previous": state}, count)
        else:
            both = compute(planner, "add", F32, gates.select(0, step), own)
            name, others = ("maximum", [0]) if kind == "relu" else ("tanh", [])
            compute_into(planner, name, result, both, *others)
        state = states.select(0, step)
        if projected:
            gemm(planner, state, result, projected)
    return states, cell


def _step(planner: Planner, operands: dict[str, Tensor], gates: int) -> None:
    for piece in split(planner, operands, shared_cuts(list(operands), 1)):
        count, width = piece["result"].count, piece["result"].shape[1]
        planner.launch(
            "cell", count, [], piece, work=count * 64, count=count, width=width, GATES=gates
        )
