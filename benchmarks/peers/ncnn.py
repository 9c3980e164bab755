"""ncnn's Vulkan backend, for models with one input and one output, converted by pnnx.

torch is imported only to convert, so that the process that is timed does without it.
"""

import importlib.util
import subprocess
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from serialization import DeviceError, ExportError

_LOW_PRECISION = [
    f"use_{kind}_{use}"
    for kind in ("fp16", "bf16", "int8")
    for use in ("packed", "storage", "arithmetic", "uniform")
]


def missing() -> str:
    if all(importlib.util.find_spec(package) for package in ("ncnn", "pnnx")):
        return ""
    return "ncnn is left out; to include it, run `pip install --no-deps ncnn pnnx`"


def one_pass(trial: Any, _: Any, arrays: list[np.ndarray]) -> tuple[dict[str, Any], str] | None:
    if not (trial.device and trial.name.startswith(("mlp", "resnet-50"))):
        return None
    shape = convert(trial.model, arrays[0], trial.folder)
    return {"folder": trial.folder, "output_shape": shape, "device_name": trial.device.name}, ""


def generation(*_: object) -> None:
    """It runs no language model."""


def convert(model: Any, array: np.ndarray, folder: Path) -> tuple[int, ...]:
    """Write model.ncnn.param and model.ncnn.bin, and return the output's shape."""
    import torch

    from vkpte.bench.models import flat_outputs

    class FirstOutput(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = model

        def forward(self, x: torch.Tensor) -> torch.Tensor:
            return flat_outputs(self.model(x))[0]

    wrapped, example = FirstOutput().eval(), torch.from_numpy(array)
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


class Runner:
    """In fp32, for models with one input and one output, and a batch of one."""

    def __init__(self) -> None:
        import ncnn

        self._ncnn = ncnn

    def load(self, folder: Path, output_shape: Sequence[int], device_name: str) -> str:
        ncnn, self._shape = self._ncnn, output_shape
        ncnn.create_gpu_instance()
        names = [ncnn.get_gpu_info(index).device_name() for index in range(ncnn.get_gpu_count())]
        if device_name not in names:
            raise DeviceError(f"ncnn does not offer {device_name}, only {names}; use --no-ncnn")
        self._net = net = ncnn.Net()
        net.opt.use_vulkan_compute = True
        for option in _LOW_PRECISION:
            if hasattr(net.opt, option):
                setattr(net.opt, option, False)
        net.set_vulkan_device(names.index(device_name))
        if net.load_param(str(folder / "model.ncnn.param")) or net.load_model(
            str(folder / "model.ncnn.bin")
        ):
            raise ExportError("ncnn cannot load what pnnx wrote; use --no-ncnn")
        # ncnn falls back to the CPU in silence, for the whole net or for single layers.
        if not net.opt.use_vulkan_compute:
            raise DeviceError(f"ncnn would not use {device_name}; use --no-ncnn")
        layers = net.layers()
        on_gpu = sum(layer.support_vulkan for layer in layers)
        return f"fp32, {on_gpu} of {len(layers)} layers on Vulkan"

    def run(self, method: str, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        with self._net.create_extractor() as extractor:
            extractor.input("in0", self._ncnn.Mat(inputs[0][0]).clone())
            status, output = extractor.extract("out0")
            if status:
                raise DeviceError(f"ncnn failed with status {status}")
            return [np.array(output).reshape(self._shape)]
