"""Times one model on each runtime, from host arrays in to host arrays out."""

import contextlib
import statistics
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

import runtime_shim
import vulkan_backend
from serialization import VkpteError
from vkpte.bench import models, ncnn_runner

MODELS = ("mlp", "resnet-50", "minilm", "vit", "distilgpt2")
TOLERANCE = 1e-3
_WARM_UP_RUNS = 2
# Thread pools spin for a while after their work, which would slow the next runtime in line.
PAUSE_S = 0.05


def measure(
    name: str, runs: int, with_ncnn: bool, device: str | None, progress: Callable[[int, int], None]
) -> list[dict[str, Any]]:
    model, inputs = models.build(name)
    arrays = {key: tensor.numpy() for key, tensor in inputs.items()}

    def eager() -> list[np.ndarray]:
        with torch.inference_mode():
            return [tensor.numpy() for tensor in models.flat_outputs(model(**inputs))]

    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        report = vulkan_backend.export(model, inputs, Path(folder, "model.pte"))
        program = stack.enter_context(runtime_shim.load(report.path, device=device))
        runtimes = {"vkpte": lambda: program.run(**arrays), "eager": eager}
        notes = {
            "vkpte": f"{len(report.cpu_operators)} CPU calls" if report.cpu_operators else "",
            "eager": f"CPU, {torch.get_num_threads()} threads",
        }
        if with_ncnn and program.device and name.startswith(("mlp", "resnet-50")):
            rival = ncnn_runner.Ncnn(model, inputs, Path(folder), program.device.name)
            stack.callback(rival.close)
            runtimes["ncnn"], notes["ncnn"] = rival.run, rival.note
        times, errors = _interleave(runtimes, eager(), runs, progress)

    for runtime, error in errors.items():
        if not error <= TOLERANCE:
            raise VkpteError(f"{name}: {runtime} is {error:.1e} from eager, so its time is void")
    medians = {runtime: statistics.median(samples) for runtime, samples in times.items()}
    return [
        {
            "model": name,
            "runtime": runtime,
            "median_s": medians[runtime],
            "min_s": min(samples),
            "max_s": max(samples),
            "vkpte_ratio": medians["vkpte"] / medians[runtime],
            "error": errors[runtime],
            "note": notes[runtime],
        }
        for runtime, samples in times.items()
    ]


def _interleave(
    runtimes: dict[str, Callable[[], list[np.ndarray]]],
    expected: list[np.ndarray],
    runs: int,
    progress: Callable[[int, int], None],
) -> tuple[dict[str, list[float]], dict[str, float]]:
    """Taking turns spreads the machine's drift over all. Every answer is checked."""
    times: dict[str, list[float]] = {runtime: [] for runtime in runtimes}
    errors = dict.fromkeys(runtimes, 0.0)
    for turn in range(_WARM_UP_RUNS + runs):
        for runtime, run in runtimes.items():
            time.sleep(PAUSE_S)
            started = time.perf_counter()
            outputs = run()
            if turn >= _WARM_UP_RUNS:
                times[runtime].append(time.perf_counter() - started)
            errors[runtime] = max(errors[runtime], relative_error(outputs, expected))
        progress(turn + 1, _WARM_UP_RUNS + runs)
    return times, errors


def relative_error(outputs: Sequence[np.ndarray], expected: Sequence[np.ndarray]) -> float:
    """The largest gap over the largest expected value, in the worst output. NaN is infinite."""
    if [output.shape for output in outputs] != [output.shape for output in expected]:
        return float("inf")
    gaps = [
        np.abs(got.astype("f8") - want).max(initial=0) / (np.abs(want).max(initial=0) or 1)
        for got, want in zip(outputs, expected, strict=True)
    ]
    return float("inf") if np.isnan(gaps).any() else float(max(gaps, default=0))
