"""ExecuTorch's C++ runtime with its Vulkan backend. It takes the first Vulkan device."""

import ctypes
import os
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

import vulkan_backend
from serialization.extras.generation import METHOD
from vkpte.bench.answers import TOLERANCE, relative_error
from vkpte.bench.language import STEPS, Sample, decode_inputs, export_as
from vkpte.bench.runners import STOCK_LIBRARY, RunnerProcess
from vkpte.bench.speed import Trial
from vulkan_backend.compat.cpp_runtime import load_module

# The C++ runtime gets the kernels that its own exporter picks, with no call added for exactness.
FOR_STOCK: dict[str, Any] = {"target": "stock", "fast_math": True}


def missing() -> str:
    path = os.environ.get(STOCK_LIBRARY, "")
    return "" if path else f"the stock runtime is left out; {STOCK_LIBRARY} names no library"


def one_pass(trial: Trial, inputs: Any, _: Any) -> tuple[dict[str, Any], str]:
    folder = trial.setting.stock_files
    if folder and (path := folder / f"{trial.name}.pte").is_file():
        return {"path": str(path)}, "its own export"
    vulkan_backend.export(trial.model, inputs, path := trial.folder / "stock.pte", **FOR_STOCK)
    return {"path": str(path)}, 'target="stock"'


def generation(trial: Trial, tokenizer: Any, ids: list[int]) -> tuple[dict[str, Any], Any]:
    path = trial.folder / "stock.pte"
    expected = export_as(trial.model, tokenizer, "int4", path, ids, **FOR_STOCK)
    peer = RunnerProcess("stock", path=str(path))
    trial.stack.callback(peer.close)
    error = relative_error([_feed(peer, ids, 0)[1]], [expected])
    row = {"runtime": "stock", "weights": "int4", "weight_bytes": path.stat().st_size}
    return row | {"error": error, "right": error <= TOLERANCE}, partial(_time, peer, ids)


def _feed(peer: RunnerProcess, ids: list[int], start: int) -> tuple[float, np.ndarray]:
    seconds, (logits,) = peer.run(decode_inputs(ids, start), METHOD)
    return seconds, logits[0]


def _time(peer: RunnerProcess, ids: list[int]) -> Sample:
    """Time the C++ runtime's model calls alone, without sampling or decoding text."""
    prefill, decode = _feed(peer, ids, 0)[0], 0.0
    for step in range(STEPS):
        decode += _feed(peer, [ids[step]], len(ids) + step)[0]
    return {
        "prefill_tokens_per_second": len(ids) / prefill,
        "decode_tokens_per_second": STEPS / decode,
    }


class Runner:
    def __init__(self) -> None:
        ctypes.CDLL(os.environ[STOCK_LIBRARY])

    def load(self, path: str) -> str:
        self._module = load_module(path)
        return ""

    def run(self, method: str, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        outputs = self._module.run_method(method, [torch.from_numpy(x) for x in inputs])
        return [output.numpy() for output in outputs]
