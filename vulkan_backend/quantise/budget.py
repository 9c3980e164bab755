"""Spends a number of bits a weight on the matrices where they help most."""

import heapq
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from serialization.vk.blocks import PLANES
from vulkan_backend.quantise.quantiser import Quantiser, likely_sensitivity
from vulkan_backend.quantise.replay import Feed, Replay, WeightMatrix
from vulkan_backend.quantise.schemes import Scheme

_CHUNK_ELEMENTS = 1 << 22


def spend(
    bits: float,
    matrices: Sequence[WeightMatrix],
    quantiser: Quantiser,
    sensitivities: Mapping[str, float],
) -> dict[str, Scheme]:
    """From the fewest bits, it takes the step that gains most for its bytes, while any fits.

    A matrix costs its sensitivity times the square of its scheme's step.
    """
    ladders = [quantiser.schemes(matrix.load(), PLANES) for matrix in matrices]

    def size(at: int, rung: int) -> int:
        experts, rows, depth = matrices[at].shape
        return experts * rows * ladders[at][rung].row_bytes(depth)

    steps: list[tuple[float, int, int]] = []

    def offer(at: int) -> None:
        if (rung := rungs[at]) + 1 < len(ladders[at]):
            now, then = (scheme.top**-2 for scheme in ladders[at][rung : rung + 2])
            extra = size(at, rung + 1) - size(at, rung)
            gain = sensitivities[matrices[at].key] * (now - then)
            heapq.heappush(steps, (-gain / max(extra, 1), extra, at))

    rungs, left = [0] * len(matrices), 0.0
    for at, matrix in enumerate(matrices):
        left += bits * _count(matrix) / 8 - size(at, 0)
        offer(at)
    while steps:
        _, extra, at = heapq.heappop(steps)
        if extra <= max(left, 0):
            left, rungs[at] = left - extra, rungs[at] + 1
            offer(at)
    return {matrix.key: ladders[at][rungs[at]] for at, matrix in enumerate(matrices)}


def guessed_sensitivities(matrices: Sequence[WeightMatrix]) -> dict[str, float]:
    return {m.key: likely_sensitivity(*m.shape[1:]) * _count(m) for m in matrices}


def measured_sensitivities(
    replay: Replay, sample: Sequence[Any], quantiser: Quantiser, logits: bool
) -> Counter[str]:
    """How far rounding each matrix moves the outputs, from one pass forward and one back.

    The gradient of a random projection of the outputs, squared, is on average how much each
    weight's error adds to their squared error, or for logits, to the KL divergence.
    """
    found: Any = Counter()
    anchor = torch.zeros((), requires_grad=True)  # It puts the first layers in autograd's graph.

    def score(matrix: WeightMatrix, feed: Feed, gradient: Tensor) -> None:
        found[matrix.key] += _score(
            matrix, feed, gradient, quantiser.scheme(*matrix.shape[1:]).group
        )

    def visit(matrix: WeightMatrix, _: Sequence[Feed]) -> Callable[[Feed], Tensor]:
        return lambda feed: _Layer.apply(feed.x, anchor, matrix, feed, partial(score, matrix))

    with torch.enable_grad():
        (outputs,) = replay.run([sample], visit)
        outputs = [y for y in outputs if isinstance(y, Tensor) and y.requires_grad and y.numel()]
        if outputs:
            torch.autograd.backward(outputs, [_direction(y.detach(), logits) for y in outputs])
    return Counter(found)


def _direction(output: Tensor, logits: bool) -> Tensor:
    noise = torch.randn(output.shape)
    if logits:  # Its covariance is the Fisher information of the softmax.
        chances = output.float().softmax(-1)
        noise *= chances.sqrt()
        return (noise - chances * noise.sum(-1, keepdim=True)).to(output.dtype)
    size = float(output.float().nan_to_num(0, 0, 0).norm()) or 1.0
    return (noise / size).to(output.dtype)


class _Layer(torch.autograd.Function):
    """Keeps no float copy of its matrix for the way back, and reports its result's gradient."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, _: Tensor, matrix: WeightMatrix, feed: Feed, to: Any
    ) -> Tensor:
        ctx.layer = matrix, feed._replace(x=x.detach()), to
        return feed.times(matrix.load())

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        matrix, feed, report = ctx.layer
        report(feed, gradient)
        back = (
            feed._replace(x=gradient).times(matrix.load().mT) if ctx.needs_input_grad[0] else None
        )
        return back, None, None, None, None


def _score(matrix: WeightMatrix, feed: Feed, gradient: Tensor, group: int) -> float:
    """Each weight's squared gradient, times the squared range of its group."""

    def weighed(rows: Tensor, slopes: Tensor) -> float:
        low, high = rows.float().unflatten(1, (-1, group)).aminmax(dim=2)
        squares = slopes.square_().unflatten(1, (-1, group)).sum(2)
        return float((squares * (high - low).square()).sum())

    weights, depth, total = matrix.load(), matrix.shape[2], 0.0
    if feed.is_table:
        rows, places = feed.x.unique(return_inverse=True)
        slopes = torch.zeros(len(rows), depth).index_add_(0, places, gradient)
        return weighed(weights[0][rows], slopes)
    step = max(_CHUNK_ELEMENTS // depth, 1)
    for expert, weight in enumerate(weights):
        chosen = slice(None) if feed.routes is None else feed.routes == expert
        x, own = feed.x[chosen], gradient[chosen]
        for rows, part in zip(weight.split(step), own.split(step, 1), strict=True):
            total += weighed(rows, part.t() @ x)
    return total


def _count(matrix: WeightMatrix) -> int:
    experts, rows, depth = matrix.shape
    return experts * rows * depth
