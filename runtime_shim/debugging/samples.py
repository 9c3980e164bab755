"""Each dispatch's time, with the arithmetic and the memory traffic that it needs at the least."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from runtime_shim.compiler.launch import ShaderLaunch, Share
from runtime_shim.compiler.tensor import SplatOrIota, Tensor
from runtime_shim.delegate import Invocation

_TABLES = ("window", "keys", "values")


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

    def part(self, fraction: float) -> "Cost":
        return Cost(round(self.flops * fraction), round(self.bytes * fraction))


class Sample(NamedTuple):
    calls: tuple[int, ...]
    """The call that it belongs to, then those fused into it."""
    shader: str
    seconds: float
    cost: Cost
    continues: bool = False
    """Whether it is a further share of the dispatch before it."""


def play_timed(run: Invocation) -> list[Sample]:
    times, samples = run.player.play(run.playback, timed=True), []
    for position, launch in enumerate(run.compilation.launches):
        cost, seconds = cost_of(launch), times.get(position, 0.0)
        if cost.slots:
            cost = cost.filled_to(_positions(run, launch.calls[0]))
        if launch.loop:
            cost = cost.part(launch.loop.count)
        shares = launch.shares or [Share(launch.calls, 1)]
        for number, (calls, size) in enumerate(shares):
            part = size / sum(share.size for share in shares)
            samples.append(
                Sample(calls, launch.shader, seconds * part, cost.part(part), number > 0)
            )
    return samples


def _positions(run: Invocation, call: int) -> list[int]:
    """How far a cached attention reads, where an input says so."""
    step = next(step for step in run.graph.steps if step.call == call)
    inputs = dict(zip(run.graph.source.input_ids, run.inputs, strict=True))
    if step.name != "cached_attention.default" or step.args[3] not in inputs:
        return []
    return [int(position) for position in np.ravel(inputs[step.args[3]])]


def cost_of(launch: ShaderLaunch) -> Cost:
    """A product counts two operations for each term, and other arithmetic one for each element."""
    shader, operands, sizes = launch.shader, launch.operands, {}
    for name, tensor in operands.items():
        # A gather or a scatter touches one element of its table for each thread.
        is_table = name in _TABLES and shader != "sort"
        count = min(_distinct(tensor), launch.threads) if is_table else _distinct(tensor)
        sizes[name] = count * tensor.storage.encoding.bits // 8
    if "residual" in operands and operands["residual"] is operands["result"]:
        del sizes["residual"]  # Only a stand-in, so that products share a pipeline.
    total = sum(sizes.values())
    if shader.startswith("gemm"):
        return Cost(launch.work, total)
    if shader in ("attend", "attend_tile", "attend_lanes"):
        return Cost(launch.work, total, sizes["key"] + sizes["value"], launch.arguments["keys"])
    if shader in ("gather", "scatter", "cache_write"):
        return Cost(0, total)
    functions = sum(link.op != "copy" for link in launch.chain) + (shader not in ("map", "chain"))
    return Cost(functions * max(tensor.count for tensor in operands.values()), total)


def _distinct(tensor: Tensor) -> int:
    if isinstance(tensor.storage, SplatOrIota):
        return 0
    low, high = tensor.span()
    walked = (size for size, stride in zip(tensor.shape, tensor.strides, strict=True) if stride)
    return min(math.prod(walked), high - low)
