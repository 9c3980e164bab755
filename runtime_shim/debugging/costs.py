"""The arithmetic and the memory traffic that each dispatch needs at the least."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from runtime_shim.execution.resources import Resources
from runtime_shim.planning.planner import Planner
from runtime_shim.tensor import Axis, Formula, Tensor

_EXACT_WORK = ("gemm", "attend")


@dataclass(frozen=True)
class Cost:
    flops: int
    bytes: int
    cache_bytes: int = 0
    """The part of `bytes` that is a whole cache, of which attention reads the filled slots."""
    slots: int = 0

    def filled_to(self, positions: Sequence[int]) -> "Cost":
        if not self.slots or not positions:
            return self
        seen = [min(max(position + 1, 0), self.slots) / self.slots for position in positions]
        unread = round(self.cache_bytes * (1 - max(seen)))
        return Cost(round(self.flops * sum(seen) / len(seen)), self.bytes - unread)


class CostPlanner(Planner):
    """Keeps a cost beside each dispatch."""

    def __init__(self, resources: Resources) -> None:
        super().__init__(resources.limits, resources.weights.piece_bytes, resources.tuned)
        self.costs: list[Cost] = []

    def dispatch(
        self,
        shader: str,
        threads: int,
        axes: Sequence[Axis],
        operands: Mapping[str, Tensor],
        **named: Any,
    ) -> None:
        super().dispatch(shader, threads, axes, operands, **named)
        if len(self.costs) < len(self.dispatches):
            self.costs.append(_cost(shader, threads, operands, named))


def _cost(
    shader: str, threads: int, operands: Mapping[str, Tensor], named: Mapping[str, Any]
) -> Cost:
    """A product counts two operations for each term, and other arithmetic one for each element."""
    sizes = {}
    for name, tensor in operands.items():
        # A gather touches one element of its table for each thread.
        count = min(_distinct(tensor), threads) if name == "window" else _distinct(tensor)
        sizes[name] = count * tensor.storage.encoding.bits // 8
    if named.get("has_residual") == 0:
        del sizes["residual"]  # Only a stand-in, for a binding that must not be empty.
    if shader.startswith(_EXACT_WORK) and "work" in named:
        cache = sizes.get("key", 0) + sizes.get("value", 0)
        return Cost(named["work"], sum(sizes.values()), cache, named.get("keys", 0))
    moves = shader in ("take", "put") or named.get("OP") == "copy"
    return Cost(0 if moves else max(t.count for t in operands.values()), sum(sizes.values()))


def _distinct(tensor: Tensor) -> int:
    if isinstance(tensor.storage, Formula):
        return 0
    low, high = tensor.span()
    walked = (size for size, stride in zip(tensor.shape, tensor.strides, strict=True) if stride)
    return min(math.prod(walked), high - low)
