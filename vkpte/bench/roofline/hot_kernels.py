"""Where a run's time goes, held against what the device can compute and read."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from runtime_shim import Program
from runtime_shim.debugging import profile
from vkpte.bench.roofline import arithmetic, bandwidth

_HOT = 0.05


@dataclass(frozen=True)
class Ceilings:
    flops_per_second: float
    bytes_per_second: dict[str, float]
    """The rate of each way of reading memory. The largest is the bandwidth."""

    @classmethod
    def measure(cls, device: str | None) -> "Ceilings":
        with TemporaryDirectory() as folder:
            return cls(arithmetic.measure(device), bandwidth.measure(Path(folder), device))

    @property
    def bandwidth(self) -> float:
        return max(self.bytes_per_second.values())


def hot_kernels(
    program: Program, inputs: Sequence[np.ndarray], ceilings: Ceilings, method: str = "forward"
) -> list[dict[str, Any]]:
    """Each shader that takes 5% of the time, with its share of the limit that it is closest to."""
    result = profile(program, inputs, method=method, runs=3)
    rows = []
    for total in result.shaders:
        if total.seconds > _HOT * result.gpu_seconds:
            shares = {
                "arithmetic": total.gflops * 1e9 / ceilings.flops_per_second,
                "bandwidth": total.gbps * 1e9 / ceilings.bandwidth,
            }
            limit = max(shares, key=shares.__getitem__)
            rows.append(
                {
                    "shader": total.shader,
                    "time_share": total.seconds / result.gpu_seconds,
                    "gflops": total.gflops,
                    "gbps": total.gbps,
                    "limit": limit,
                    "limit_share": shares[limit],
                }
            )
    return rows
