"""Converts a model with one input and one output for ncnn, with pnnx."""

import importlib.util
import subprocess
import warnings
from pathlib import Path
from typing import Any

import torch

from serialization import ExportError
from vkpte.bench.models import flat_outputs


def is_installed() -> bool:
    return all(importlib.util.find_spec(package) for package in ("ncnn", "pnnx"))


class _FirstOutput(torch.nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return flat_outputs(self.model(x))[0]


def convert(model: Any, example: torch.Tensor, folder: Path) -> tuple[int, ...]:
    """Write model.ncnn.param and model.ncnn.bin, and return the output's shape."""
    wrapped = _FirstOutput(model).eval()
    with warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("ignore")
        torch.jit.trace(wrapped, example, check_trace=False).save(str(folder / "model.pt"))
        shape = tuple(wrapped(example).shape)
    spec = importlib.util.find_spec("pnnx")
    assert spec and spec.origin
    size = ",".join(map(str, example.shape))
    # The converter's own Python wrapper would print its whole log.
    command = [
        str(Path(spec.origin).with_name("pnnx")),
        "model.pt",
        f"inputshape=[{size}]",
        "fp16=0",
    ]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace")
    if done.returncode:
        raise ExportError(f"pnnx failed: {done.stderr.strip()[-200:]}; use --no-ncnn")
    return shape
