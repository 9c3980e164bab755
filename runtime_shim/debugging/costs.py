"""The arithmetic and the memory traffic that each dispatch needs at the least."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from runtime_shim.compiler.launch import ShaderLaunch
from runtime_shim.compiler.tensor import SplatOrIota, Tensor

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
