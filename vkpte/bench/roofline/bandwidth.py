"""How fast a device reads memory: the ceiling for decoding, which reads every weight per token."""

import timeit
from collections.abc import Callable
from pathlib import Path

import torch

import runtime_shim
import vulkan_backend

# This is far larger than any processor's caches.
BYTES = 512 * 2**20
_WIDTH = 2048
_RUNS = 7


class _Product(torch.nn.Module):
    def __init__(self, matrix: torch.Tensor) -> None:
        super().__init__()
        self.register_buffer("matrix", matrix)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return torch.nn.functional.linear(x, self.matrix)


def measure(folder: Path, device: str | None) -> dict[str, float]:
    """Bytes per second, by the way in which they were read. The largest is the bandwidth.

    A software device is the host's own cores and memory, so the host's rate counts for it too:
    a slow shader then cannot lower the ceiling that it is held against.
    """
    matrix, x = torch.rand(BYTES // 4 // _WIDTH, _WIDTH), torch.rand(1, _WIDTH)
    report = vulkan_backend.export(_Product(matrix), (x,), folder / "bandwidth.pte")
    with runtime_shim.load(report.path, device=device, verify=False) as program:
        rates = {"a float32 matrix-vector product": _best_rate(lambda: program.run(x))}
        if program.device and program.device.kind == "software":
            rates["a sum on the host"] = _best_rate(matrix.sum)
    report.path.unlink()
    return rates


def _best_rate(read: Callable[[], object]) -> float:
    return BYTES / min(timeit.repeat(read, repeat=_RUNS, number=1))
