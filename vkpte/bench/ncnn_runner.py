"""A model converted by pnnx and run by ncnn, in fp32, on a chosen Vulkan device."""

import importlib.util
import subprocess
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import torch

from serialization import DeviceError, ExportError
from vkpte.bench.models import flat_outputs

_LOW_PRECISION = [
    f"use_{kind}_{use}"
    for kind in ("fp16", "bf16", "int8")
    for use in ("packed", "storage", "arithmetic", "uniform")
]


def is_installed() -> bool:
    return all(importlib.util.find_spec(package) for package in ("ncnn", "pnnx"))


class Ncnn:
    """For models with one input and one output, and a batch of one."""

    def __init__(
        self, model: Any, inputs: dict[str, torch.Tensor], folder: Path, device_name: str
    ) -> None:
        import ncnn

        (example,) = inputs.values()
        self._shape = _convert(model, example, folder)
        self._input = example[0].contiguous().numpy()
        self._ncnn = ncnn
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
        self.note = f"fp32, {on_gpu} of {len(layers)} layers on Vulkan"

    def run(self) -> list[np.ndarray]:
        with self._net.create_extractor() as extractor:
            extractor.input("in0", self._ncnn.Mat(self._input).clone())
            status, output = extractor.extract("out0")
            if status:
                raise DeviceError(f"ncnn failed with status {status}")
            return [np.array(output).reshape(self._shape)]

    def close(self) -> None:
        self._net.clear()
        del self._net
        self._ncnn.destroy_gpu_instance()


class _FirstOutput(torch.nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return flat_outputs(self.model(x))[0]


def _convert(model: Any, example: torch.Tensor, folder: Path) -> tuple[int, ...]:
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
