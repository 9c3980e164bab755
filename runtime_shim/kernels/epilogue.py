"""What a matrix product does to its result before storing it."""

import math
from dataclasses import dataclass

from runtime_shim.kernels.elementwise import compute
from runtime_shim.planning.planner import Planner
from runtime_shim.tensor import Tensor


@dataclass(frozen=True)
class Activation:
    op: str
    """A case of both map.comp and gemm_operands.glsl."""
    low: float = -math.inf
    high: float = math.inf

    @classmethod
    def clamp(cls, low: float | None, high: float | None) -> "Activation":
        return cls("clamp", -math.inf if low is None else low, math.inf if high is None else high)


@dataclass(frozen=True)
class Epilogue:
    residual: Tensor | None = None
    activation: Activation | None = None

    def suits(self, result: Tensor) -> bool:
        """The kernel reads the residual at the result's own offsets."""
        other = self.residual
        return other is None or (other.shape == result.shape and other.strided_as(result.strides))

    def apply(self, planner: Planner, x: Tensor) -> Tensor:
        """The same, unfused."""
        if self.residual is not None:
            x = compute(planner, "add", x.dtype, x, self.residual)
        if act := self.activation:
            x = compute(planner, act.op, x.dtype, x, act.low, act.high)
        return x


NO_EPILOGUE = Epilogue()
