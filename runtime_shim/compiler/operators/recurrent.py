"""One direction of one recurrent layer, as a loop in the plan; see cell.comp."""

from runtime_shim.compiler.kernels.elementwise import copy_of
from runtime_shim.compiler.kernels.gemm import gemm
from runtime_shim.compiler.kernels.matrix import matrix_of
from runtime_shim.compiler.kernels.splitting import shared_cuts, split
from runtime_shim.compiler.operators.registry import operator
from runtime_shim.compiler.planner import Planner
from runtime_shim.compiler.symbolic import chunks, sym_max
from runtime_shim.compiler.tensor import F32, I32, Tensor, constant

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
    from_state = planner.empty((batch, total), F32)
    result = planner.empty((batch, width), F32) if projected else state
    # A loop binds the gates and the states of all its steps, so a long input may need several.
    room = planner.limits.max_binding_bytes // 2 // (4 * sym_max(batch * max(total, size), 1))
    spans = list(chunks(steps, sym_max(room, 1)))
    for start, length in reversed(spans) if reverse else spans:
        own_gates, own_states = (t.narrow(0, start, length).move(0, 1) for t in (gates, states))
        first, direction = constant(length - 1 if reverse else 0, I32), -1 if reverse else 1
        step = {"clock": copy_of(planner, first.expand(result.shape)), "state": result}
        step |= {"from_input": own_gates, "from_state": from_state}
        step |= {"cell": cell} if kind == "lstm" else {}
        keep = {"states": own_states}
        if projected:
            keep = {"clock": copy_of(planner, first.expand(state.shape)), "state": state, **keep}
        body = planner.repeated(length)
        gemm(body, from_state, state, matrix, bias)
        _cell(body, kind, step if projected else step | keep, direction)
        if projected:
            gemm(body, state, result, projected)
            _cell(body, "keep", keep, direction)
    return states, cell


def _cell(planner: Planner, kind: str, operands: dict[str, Tensor], direction: int) -> None:
    for piece in split(planner, operands, shared_cuts(list(operands), 1)):
        count, width = piece["clock"].count, piece["clock"].shape[1]
        planner.launch(
            "cell",
            count,
            [],
            piece,
            work=count * 64,
            count=count,
            width=width,
            direction=direction,
            input_pitch=piece["from_input"].strides[1] if "from_input" in piece else 0,
            states_pitch=piece["states"].strides[1] if "states" in piece else 0,
            CELL=kind,
        )
