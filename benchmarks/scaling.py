"""Whether export and load grow linearly with the graph: `python benchmarks/scaling.py`."""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np
import torch

import runtime_shim
import vulkan_backend

STAGES = ("torch.export", "export", "load", "first run")


class Chain(torch.nn.Module):
    """Four calls to a block, with weights of its own."""

    def __init__(self, calls: int) -> None:
        super().__init__()
        self.layers = torch.nn.ModuleList(torch.nn.Linear(8, 8) for _ in range(calls // 4))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        for layer in self.layers:
            x = torch.sin(x + layer(x).tanh())
        return x


def measure(calls: int, folder: Path) -> tuple[int, list[float]]:
    """The number of delegated calls, and the processor seconds of each stage."""
    model, x = Chain(calls).eval(), torch.randn(1, 8)
    marks = [time.process_time()]
    traced = torch.export.export(model, (x,))
    marks.append(time.process_time())
    report = vulkan_backend.export(traced, None, folder / "chain.pte")
    marks.append(time.process_time())
    with runtime_shim.load(report.path) as program:
        marks.append(time.process_time())
        (y,) = program.run(x)
        marks.append(time.process_time())
    np.testing.assert_allclose(y, model(x).detach(), atol=1e-3)
    return sum(report.delegated.values()), np.diff(marks).tolist()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("calls", type=int, nargs="*", default=[2_000, 20_000])
    sizes = parser.parse_args().calls
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder:
        measure(8, Path(folder))  # Imports, and the shaders.
        print("Processor seconds, and microseconds per call")
        print(f"{'calls':>7}", *(f"{stage:>20}" for stage in STAGES))
        for size in sizes:
            calls, seconds = measure(size, Path(folder))
            cells = (f"{taken:11.2f} {taken / calls * 1e6:8.0f}" for taken in seconds)
            print(f"{calls:7}", *cells, flush=True)


if __name__ == "__main__":
    main()
