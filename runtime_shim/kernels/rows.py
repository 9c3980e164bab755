"""Softmax and normalisation along the last axis."""

from dataclasses import dataclass
from typing import Any

from runtime_shim.kernels.elementwise import compute, copy_into
from runtime_shim.kernels.reduce import reduce
from runtime_shim.kernels.splitting import Operands, in_fours, shared_cuts, split, walk
from runtime_shim.kernels.variants import team_shader
from runtime_shim.planning.chain import Chain, in_registers, tensors_of
from runtime_shim.planning.launch import Launch
from runtime_shim.planning.planner import Planner
from runtime_shim.tensor import F32, Tensor, converted

_GPU_TEAM = 32
_OPERANDS = ("result", "source", "extra", "bias", "first", "second")


def rows(
    planner: Planner,
    kind: str,
    result: Tensor,
    x: Tensor,
    amount: float = 0.0,
    extra: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    """`kind` is a case of rows.glsl. For the norms, `amount` is epsilon and `extra` the weight."""
    if x.count == 0:
        return result
    given = {"result": result, "source": x, "extra": extra, "bias": bias}
    operands = {name: t.expand(x.shape) for name, t in given.items() if t is not None}
    if 3 * x.shape[-1] > _team(planner, x) * planner.limits.max_loop or not lines_fit(
        planner, operands
    ):
        composed = _normalised if kind.endswith("norm") else _softmax
        return copy_into(planner, result, composed(planner, kind, x, amount, extra, bias))
    planner.record(
        Rows(operands=operands, kind=kind, amount=converted(amount, F32), **planner.origin)
    )
    return result


@dataclass(kw_only=True, eq=False)
class Rows(Launch):
    kind: str
    amount: float
    chain: Chain = ()
    """What a norm applies to its result. Its tensors are the operands `first` and `second`."""

    def split(self, planner: Planner) -> None:
        x = self.operands["source"]
        size, outer, team = x.shape[-1], x.rank - 1, _team(planner, x)
        chain = in_registers(self.chain, {t: at for at, t in enumerate(tensors_of(self.chain))})
        walked = _OPERANDS if "first" in self.operands else _OPERANDS[:4]
        for piece in split(planner, self.operands, shared_cuts(list(self.operands), outer)):
            axes, count = (
                walk([piece.get(name) for name in walked], outer),
                piece["result"].count // size,
            )
            strides: dict[str, Any] = {
                f"{name}_stride": piece[name].strides[-1] if name in piece else 0
                for name in _OPERANDS
            }
            planner.launch(
                team_shader("rows", planner.limits, team),
                count * team,
                in_fours(axes),
                piece,
                chain=chain,
                work=count * size * 32,
                count=count,
                size=size,
                amount=self.amount,
                RANK=len(axes),
                ROWS=self.kind,
                TEAM=team,
                **strides,
            )


def lines_fit(planner: Planner, operands: Operands) -> bool:
    """Whether one row of each operand fits a binding."""
    return all(planner.fits(t.view(t.shape[-1:], t.strides[-1:])) for t in operands.values())


def _team(planner: Planner, x: Tensor) -> int:
    """How many threads share a row."""
    return _GPU_TEAM if planner.limits.gpu and abs(x.strides[-1]) == 1 else 1


def _softmax(planner: Planner, kind: str, x: Tensor, *_: object) -> Tensor:
    """A softmax made of general kernels, for rows that are too long for one thread."""
    last = [x.rank - 1]
    top = reduce(planner, x, last, "max", F32)
    shifted = compute(planner, "sub", F32, x, top)
    powers = compute(planner, "exp", F32, shifted)
    total = reduce(planner, powers, last, "sum", F32)
    if kind == "log_softmax":
        return compute(planner, "sub", F32, shifted, compute(planner, "log", F32, total))
    return compute(planner, "div", F32, powers, total)


def moments(planner: Planner, x: Tensor, axes: list[int]) -> tuple[Tensor, Tensor]:
    """The mean and the biased variance."""
    mean = reduce(planner, x, axes, "sum", F32, mean=True)
    squares = compute(planner, "squared_difference", F32, x, mean)
    return mean, reduce(planner, squares, axes, "sum", F32, mean=True)


def inverse_deviation(planner: Planner, variance: Tensor, eps: float) -> Tensor:
    return compute(planner, "rsqrt", F32, compute(planner, "add", F32, variance, eps))


def _normalised(
    planner: Planner, kind: str, x: Tensor, eps: float, weight: Tensor | None, bias: Tensor | None
) -> Tensor:
    last = [x.rank - 1]
    if kind == "layer_norm":
        mean, variance = moments(planner, x, last)
        x = compute(planner, "sub", F32, x, mean)
    else:
        variance = reduce(planner, compute(planner, "mul", F32, x, x), last, "sum", F32, mean=True)
    x = compute(planner, "mul", F32, x, inverse_deviation(planner, variance, eps))
    return compute(planner, "fma", F32, x, weight or 1.0, bias or 0.0)
