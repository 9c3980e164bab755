"""Softmax and normalisation along the last axis."""

from dataclasses import dataclass
from typing import Any

from runtime_shim.compiler.kernels.elementwise import compute, copy_into
from runtime_shim.compiler.kernels.reduce import reduce
from runtime_shim.compiler.kernels.splitting import Operands, in_fours, shared_cuts, split, walk
from runtime_shim.compiler.kernels.teams import LineTeam, is_in_quads
from runtime_shim.compiler.launch import Chain, Launch, in_registers, tensors_of
from runtime_shim.compiler.planner import Planner
from runtime_shim.compiler.symbolic import isqrt, sym_max, sym_min
from runtime_shim.compiler.tensor import F32, Tensor, converted
from runtime_shim.limits import Limits
from serialization.rounding import round_up

# In loads by one thread: too many to go without a second dispatch, and too few to make a part of.
_LONG_SHARE, _LONG_SHARE_ON_CPU, _SHORT_SHARE = 64, 4096, 16
_CPU_THREADS = 256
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
    if x.shape[-1] > _most_elements(planner.limits) ** 2 or not lines_fit(planner, operands):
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
        outer = self.operands["source"].rank - 1
        team = LineTeam.for_lines(planner.limits, self.operands["source"])
        chain = in_registers(self.chain, {t: at for at, t in enumerate(tensors_of(self.chain))})
        walked = _OPERANDS if "first" in self.operands else _OPERANDS[:4]
        for piece in split(planner, self.operands, shared_cuts(list(self.operands), outer)):
            x = piece["source"]
            size, count = x.shape[-1], x.count // x.shape[-1]
            in_quads = all(is_in_quads(piece[name]) for name in _OPERANDS[:4] if name in piece)
            span = 4 if in_quads else 1
            part_size = _part_size(planner.limits, size, count, team, span)
            parts, axes = -(-size // part_size), walk([piece.get(name) for name in walked], outer)
            arguments: dict[str, Any] = {
                **{f"{n}_stride": piece[n].strides[-1] if n in piece else 0 for n in _OPERANDS},
                **team.constants,
            }
            arguments.update(count=count, size=size, parts=parts, part_size=part_size, SPAN=span)
            arguments.update(work=32 * x.count, amount=self.amount, RANK=len(axes), ROWS=self.kind)
            grid = team.shader("rows", planner.limits), count * parts * team.size, in_fours(axes)
            if parts > 1:
                measures = planner.empty((count, parts, 2), F32)
                planner.launch(*grid, {"result": measures, "source": x}, MEASURES=True, **arguments)
                piece = {**piece, "partial": measures}
            planner.launch(*grid, piece, chain=chain, **arguments)


def lines_fit(planner: Planner, operands: Operands) -> bool:
    """Whether one row of each operand fits a binding."""
    return all(planner.fits(t.view(t.shape[-1:], t.strides[-1:])) for t in operands.values())


def _most_elements(limits: Limits) -> int:
    """For one thread, which passes three times over them or over a row's parts."""
    return max(limits.max_loop // 3 // 4 * 4, 4)


def _part_size(limits: Limits, size: int, count: int, team: LineTeam, span: int) -> int:
    """A row is cut where the loops are too short for it, or where few threads would take long."""
    parts = -(-size // (team.size * _most_elements(limits)))
    loads = size // (team.size * span)
    if loads > (_LONG_SHARE if limits.gpu else _LONG_SHARE_ON_CPU):
        idle = (4 * limits.profile.threads if limits.gpu else _CPU_THREADS) // (count * team.size)
        # Each team reads the measures of all parts, which should be less work than its own part.
        parts = sym_max(parts, sym_min(idle, sym_min(loads // _SHORT_SHARE, isqrt(size // span))))
    return round_up(-(-size // parts), span)


def _softmax(planner: Planner, kind: str, x: Tensor, *_: object) -> Tensor:
    """A softmax made of general kernels, for rows that are too long for one binding."""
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
