"""What a language model's decoder adds: the rotary embedding."""

from runtime_shim.compiler.kernels.rotary import Rotary
from runtime_shim.compiler.operators.registry import operator
from runtime_shim.compiler.planner import Planner
from runtime_shim.compiler.tensor import Tensor


@operator("rotary.default")
def rotary(planner: Planner, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """x * cos + rotate_half(x) * sin."""
    result = planner.empty(x.shape, planner.dtype, x.order)
    tables = {"cosine": cos.expand(x.shape), "sine": sin.expand(x.shape)}
    planner.record(Rotary(operands={"result": result, "x": x, **tables}, **planner.origin))
    return result
