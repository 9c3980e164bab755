"""Uniform and normal random numbers; see random.comp."""

import math
from collections.abc import Sequence

from runtime_shim.compiler.kernels.elementwise import reshape
from runtime_shim.compiler.kernels.splitting import shared_cuts, split
from runtime_shim.compiler.operators.registry import operator
from runtime_shim.compiler.planner import Planner
from runtime_shim.compiler.tensor import F16, Tensor, iota

_FLOAT_BITS, _HALF_BITS = 24, 11


@operator("random.default")
def random(
    planner: Planner, state: Tensor, size: Sequence[int], normal: bool, bits: int, stream: int
) -> Tensor:
    """A uniform number is a multiple of 2**-bits. Each call of a graph has its own `stream`.

    Export adds the call that counts the runs in `state`.
    """
    if state.shape != (3,) or not 0 < bits <= _FLOAT_BITS:
        raise ValueError(f"a state of shape {state.shape} cannot give numbers of {bits} bits")
    count = math.prod(size)
    operands = {"result": planner.empty((count,), planner.dtype), "place": iota(count)}
    for piece in split(planner, operands, shared_cuts(list(operands), 1)):
        threads = piece["result"].count
        planner.launch(
            "random",
            threads,
            [],
            {**piece, "state": state},
            work=threads * 128,
            count=threads,
            stream=stream,
            bits=min(bits, _HALF_BITS) if planner.dtype == F16 else bits,
            NORMAL=normal,
        )
    return reshape(planner, operands["result"], size)
