"""Times one model on each runtime, from host arrays in to host arrays out."""

import contextlib
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch

import runtime_shim
import vulkan_backend
from runtime_shim.debugging import profile
from runtime_shim.player.device import DeviceInfo
from serialization import UnsupportedError, VkpteError
from vkpte.bench import c_player, models
from vkpte.bench.answers import TOLERANCE, relative_error
from vkpte.bench.machine import GPU_KERNELS, gpu_kernels, has_own_kernels
from vkpte.bench.runners import RunnerProcess
from vkpte.doctor.speed import Rate, Speeds
from vkpte.output import note

MODELS = ("mlp", "resnet-50", "minilm", "vit", "distilgpt2")
_WARM_UP_RUNS = 2
_STARTS = 3
_HOT = 0.05
# Thread pools spin for a while after their work, which would slow the next runtime in line.
PAUSE_S = 0.05

Result = TypeVar("Result")
Process = RunnerProcess | c_player.Process
Timed = Callable[[], tuple[float, float, list[np.ndarray]]]
"""Returns the seconds that passed, the processor's seconds in all threads, and the outputs."""


@dataclass(frozen=True)
class Setting:
    runs: int
    device: str | None
    ceilings: Speeds
    peers: Mapping[str, Any]
    """The module of each other runtime that takes part, by its name."""
    stock_files: Path | None = None
    """A folder with MODEL.pte from ExecuTorch's own exporter, for its runtime."""
    c_worker: Path | None = None
    """The program that runs the C player, if that takes part."""


@dataclass(frozen=True)
class Trial:
    """What a peer is given to convert a model."""

    name: str
    model: Any
    folder: Path
    device: DeviceInfo | None
    setting: Setting
    stack: contextlib.ExitStack
    """It closes what the peer starts."""


def measure(
    name: str, setting: Setting, progress: Callable[[int, int], None]
) -> list[dict[str, Any]]:
    model, inputs = models.build(name)
    device = setting.device

    def eager() -> list[np.ndarray]:
        with torch.inference_mode():
            return [tensor.numpy() for tensor in models.flat_outputs(model(**inputs))]

    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        report = vulkan_backend.export(model, inputs, Path(folder, "model.pte"))
        program = stack.enter_context(runtime_shim.load(report.path, device=device))
        arrays = [inputs[spec.name].numpy() for spec in program.methods["forward"].inputs]
        runtimes = {"vkpte": _timed(lambda: program.run(*arrays)), "eager": _timed(eager)}
        notes = {
            "vkpte": f"{len(report.cpu_operators)} CPU calls" if report.cpu_operators else "",
            "eager": f"CPU, {torch.get_num_threads()} threads",
        }
        programs = {"vkpte": program}
        if program.device and has_own_kernels(device):
            with gpu_kernels():
                other = stack.enter_context(runtime_shim.load(report.path, device=device))
            programs[GPU_KERNELS], notes[GPU_KERNELS] = other, "VKPTE_FORCE=gpu"
            runtimes[GPU_KERNELS] = _timed(lambda: other.run(*arrays))
        starters: dict[str, Callable[[], Process]] = {
            "vkpte": partial(RunnerProcess, "vkpte", path=report.path, device=device)
        }
        if compiled := compile_for_c(name, Path(report.path), "forward", setting):
            starters[c_player.NAME] = partial(start_c_player, compiled)
            player = stack.enter_context(contextlib.closing(start_c_player(compiled)))
            runtimes[c_player.NAME] = partial(_run_peer, player, arrays)
            notes[c_player.NAME] = f"profile {player.profile}"
        ours = [runtime for runtime in runtimes if runtime != "eager"]
        for runtime, module in setting.peers.items():
            trial = Trial(name, model, Path(folder), program.device, setting, stack)
            if not (prepared := module.one_pass(trial, inputs, arrays)):
                continue
            options, remark = prepared
            starters[runtime] = partial(RunnerProcess, runtime, **options)
            process = RunnerProcess(runtime, **options)
            stack.callback(process.close)
            runtimes[runtime] = partial(_run_peer, process, arrays)
            notes[runtime] = remark or process.note
        times, busy, errors = _interleave(runtimes, eager(), setting.runs, progress)
        for each in ours:
            if not (error := errors[each]) <= TOLERANCE:
                raise VkpteError(f"{name}: {each} is {error:.1e} from eager, so its time is void")
        kernels = {key: hot_kernels(p, arrays, setting.ceilings) for key, p in programs.items()}
        starts = _start_up(starters, arrays, ours)

    medians = {runtime: statistics.median(samples) for runtime, samples in times.items()}
    rows: dict[str, dict[str, Any]] = {
        runtime: {
            "model": name,
            "runtime": runtime,
            "median_s": medians[runtime],
            "min_s": min(samples),
            "max_s": max(samples),
            "processor_s": statistics.median(busy[runtime]),
            "vkpte_ratio": medians["vkpte"] / medians[runtime],
            "first_answer_s": starts.get(runtime, (None, None))[0],
            "first_answer_processor_s": starts.get(runtime, (None, None))[1],
            "error": errors[runtime],
            "right": errors[runtime] <= TOLERANCE,
            "note": notes[runtime],
            "kernels": kernels.get(runtime, []),
        }
        for runtime, samples in times.items()
    }
    rows["vkpte"]["gpu_kernels"] = rows.pop(GPU_KERNELS, None)
    return list(rows.values())


def compile_for_c(
    name: str, path: Path, method: str, setting: Setting
) -> c_player.WorkerCommand | None:
    """None if the C player takes no part, or cannot run this model, which a note then explains."""
    if not setting.c_worker:
        return None
    try:
        plan = path.with_suffix(".plan")
        return c_player.compile_for(setting.c_worker, path, plan, method, setting.device)
    except UnsupportedError as error:
        note(f"the {c_player.NAME} is left out of {name}; {error}")
        return None


def start_c_player(compiled: c_player.WorkerCommand) -> c_player.Process:
    (process := c_player.Process(compiled)).open()
    return process


def hot_kernels(
    program: runtime_shim.Program,
    inputs: Sequence[np.ndarray],
    ceilings: Speeds,
    method: str = "forward",
) -> list[dict[str, Any]]:
    """Each shader that takes 5% of the time, with its share of the limit that it is closest to."""
    result, rows = profile(program, inputs, method=method, runs=3), []
    for total in result.shaders:
        if total.seconds > _HOT * result.gpu_seconds:
            rate = Rate("", "", [total.shader], total.seconds, total.gflops * 1e9, total.gbps * 1e9)
            limit, share = ceilings.nearest_limit(rate)
            rows.append(
                {
                    "shader": total.shader,
                    "time_share": total.seconds / result.gpu_seconds,
                    "gflops": total.gflops,
                    "gbps": total.gbps,
                    "limit": limit,
                    "limit_share": share,
                }
            )
    return rows


def _timed(run: Callable[[], list[np.ndarray]]) -> Timed:
    def timed() -> tuple[float, float, list[np.ndarray]]:
        started, busy = time.perf_counter(), time.process_time()
        outputs = run()
        return time.perf_counter() - started, time.process_time() - busy, outputs

    return timed


def _run_peer(peer: Process, inputs: list[np.ndarray]) -> tuple[float, float, list[np.ndarray]]:
    busy = peer.processor_seconds()
    seconds, outputs = peer.run(inputs)
    return seconds, peer.processor_seconds() - busy, outputs


def _interleave(
    runtimes: dict[str, Timed],
    expected: list[np.ndarray],
    runs: int,
    progress: Callable[[int, int], None],
) -> tuple[dict[str, list[float]], dict[str, list[float]], dict[str, float]]:
    """Each runtime's two times and its largest error. The warm-up's answers are checked too."""
    times: dict[str, list[float]] = {runtime: [] for runtime in runtimes}
    busy: dict[str, list[float]] = {runtime: [] for runtime in runtimes}
    errors = dict.fromkeys(runtimes, 0.0)
    for runtime, (seconds, used, outputs) in take_turns(runtimes, _WARM_UP_RUNS + runs, progress):
        times[runtime].append(seconds)
        busy[runtime].append(used)
        errors[runtime] = max(errors[runtime], relative_error(outputs, expected))
    for taken in (*times.values(), *busy.values()):
        del taken[:_WARM_UP_RUNS]
    return times, busy, errors


def take_turns(
    runs: Mapping[str, Callable[[], Result]], rounds: int, progress: Callable[[int, int], None]
) -> Iterator[tuple[str, Result]]:
    """Run each in turn, so that a change in the machine's speed affects all of them alike."""
    for done in range(1, rounds + 1):
        for name, run in runs.items():
            time.sleep(PAUSE_S)
            yield name, run()
        progress(done, rounds)


def _start_up(
    starters: Mapping[str, Callable[[], Process]], inputs: list[np.ndarray], ours: Sequence[str]
) -> dict[str, tuple[float, ...]]:
    """Seconds, and the processor's, to the first answer in a fresh process with warm caches.

    Ours count from the start of the process. A peer is charged for its load and first run only,
    since a C++ program would not import Python's libraries.
    """
    times: dict[str, list[tuple[float, float]]] = {runtime: [] for runtime in starters}
    for _ in range(_STARTS):
        for runtime, start in starters.items():
            with contextlib.closing(start()) as process:
                seconds = process.run(inputs)[0]
                whole = time.perf_counter() - process.started, process.whole_processor_seconds
            calls = process.load_seconds + seconds, process.processor_seconds()
            times[runtime].append(whole if runtime in ours else calls)
    return {
        runtime: tuple(map(statistics.median, zip(*samples, strict=True)))
        for runtime, samples in times.items()
    }
