"""The runtimes that are timed. Each imports its library, then loads, then runs."""

import ctypes
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from serialization import DeviceError, ExportError

STOCK_LIBRARY = "VKPTE_STOCK_RUNTIME"
"""The variable that names a library which adds the Vulkan backend to the wheel's runtime."""

_LOW_PRECISION = [
    f"use_{kind}_{use}"
    for kind in ("fp16", "bf16", "int8")
    for use in ("packed", "storage", "arithmetic", "uniform")
]


class Vkpte:
    def load(self, path: str, device: str | None) -> str:
        import runtime_shim

        self._program = runtime_shim.load(path, device=device)
        return ""

    def run(self, method: str, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        return self._program.run(*inputs, method=method)


class Stock:
    """ExecuTorch's C++ runtime. It takes the first Vulkan device."""

    def __init__(self) -> None:
        import torch

        from vulkan_backend.compat.cpp_runtime import load_module

        self._torch, self._load = torch, load_module
        ctypes.CDLL(os.environ[STOCK_LIBRARY])

    def load(self, path: str) -> str:
        self._module = self._load(path)
        return ""

    def run(self, method: str, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        outputs = self._module.run_method(method, [self._torch.from_numpy(x) for x in inputs])
        return [output.numpy() for output in outputs]


class Ncnn:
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


RUNNERS: dict[str, Any] = {"vkpte": Vkpte, "stock": Stock, "ncnn": Ncnn}
