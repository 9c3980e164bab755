"""Plans the memory measurements for a model or a file, and relates them to its weights."""

import contextlib
import pickle
import shutil
import tempfile
import threading
import time
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from runtime_shim.player.device.physical import choose
from serialization import UnsupportedError, VkpteError
from serialization.extras.generation import METHOD, SETTINGS, Settings
from serialization.inline_layout import write_inline
from serialization.io.atomic import atomic_write
from serialization.model import Model
from vkpte.bench import c_player, llama_shapes, rss
from vkpte.bench.answers import ROUNDED_TOLERANCE, TOLERANCE, relative_error
from vkpte.bench.runners import has_peers, peer
from vkpte.bench.workers import SAMPLE_S, in_fresh_process
from vkpte.files.weight_files import weights_of
from vkpte.output import note, size_text

MODELS = ("mlp", "resnet-50", "minilm", "smollm2", "smollm2-chat", "mlp-160x2048")
_CHAT = "-chat"
_TRIVIAL = "mlp-1x8"
_MLP_BUDGET = 64 * 2**20
_LLAMA_BUDGET = 512 * 2**20
# The baselines hold two copies of the weights, and as much again is left free for the machine.
_BASELINE_COPIES = 3


class Bench:
    def __init__(self, device: str | None, budget: int | None, c_worker: Path | None) -> None:
        rss.current()  # Fails now, where there is no /proc.
        self._device = device
        self._budget = budget
        self._c_worker = c_worker
        self._folder = Path(tempfile.mkdtemp(prefix="vkpte-bench-"))

    def __enter__(self) -> "Bench":
        return self

    def __exit__(self, *_: object) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)

    @cached_property
    def trivial(self) -> dict[str, Any]:
        """What Python, numpy and the driver cost with next to no model."""
        path, inputs, _ = self._export(_TRIVIAL, "trivial")
        record = self._folder / "trivial.calls"
        self._run(path, inputs, record=record)
        result = self._run(path, inputs)
        return result | {"c_player": self._run_in_c(path, [], "forward", record)}

    def measure_model(self, name: str) -> dict[str, Any]:
        if name.endswith(_CHAT):
            return self._measure_chat(name.removesuffix(_CHAT)) | {"model": name, "export": None}
        if llama_shapes.is_llama(name):
            path = self._folder / "model.pte"
            in_fresh_process("llama export", model=name, path=path)
            result = self._measure(path, [], [], METHOD, self._budget or _LLAMA_BUDGET)
            # Its weights are views of a small pool, so its export's memory would mean nothing.
            return result | {"model": name, "export": None}
        path, inputs, export = self._export(name, "model")
        is_large_mlp = name.startswith("mlp") and export["model_bytes"] > 2 * _MLP_BUDGET
        budget = self._budget or (_MLP_BUDGET if is_large_mlp else None)
        return self._measure(path, [], inputs, "forward", budget) | {
            "model": name,
            "export": export,
        }

    def measure_file(
        self, path: Path, data: Sequence[Path], inputs: list[str], method: str
    ) -> dict[str, Any]:
        result = self._measure(path, data, inputs, method, self._budget)
        return result | {"model": path.name, "export": None}

    def _measure_chat(self, name: str) -> dict[str, Any]:
        """A language model in four bits, beside llama.cpp if that is installed."""
        llama_cpp = peer("llama_cpp") if has_peers() else None
        path, gguf = self._folder / "model.pte", self._folder / "model.gguf"
        wanted = gguf if llama_cpp and not llama_cpp.missing() else None
        converted = in_fresh_process("chat export", model=name, path=path, gguf=wanted)["converted"]
        result = self._measure(path, [], [], METHOD, self._budget)
        if not (llama_cpp and converted):
            return result | {"peers": {}}
        with Model(path) as model:
            stored = model.data[model.metadata.objects[SETTINGS].key].read()
        context = Settings.from_bytes(stored, name).context
        return result | {"peers": llama_cpp.peak_memory(gguf, choose(self._device).info, context)}

    def _measure(
        self, path: Path, data: Sequence[Path], inputs: list[str], method: str, budget: int | None
    ) -> dict[str, Any]:
        variants: dict[str, dict[str, Any]] = {"named data": {"path": path, "data": list(data)}}
        if budget:
            variants[f"budget {size_text(budget)}"] = variants["named data"] | {
                "memory_budget": budget
            }
        with Model(path, data) as model:
            model.require_data()
            size = model.inline_bytes + sum(weight.size for weight in weights_of(model))
            if _BASELINE_COPIES * size <= psutil.virtual_memory().available:
                inline = self._folder / "inline.pte"
                with atomic_write(inline) as file:
                    write_inline(file, model)
                # Our loader reads even inline constants lazily. A runtime that is handed the
                # delegate's blob as one buffer cannot, which is the cost of that layout.
                variants["inline, lazy"] = {"path": inline}
                variants["inline, read whole"] = {"path": inline, "read_whole": True}

        runs, failures, record = [], [], self._folder / "model.calls"
        record.unlink(missing_ok=True)
        for variant, options in variants.items():
            try:
                if not variant.startswith("inline"):  # Warms the shader cache.
                    self._run(inputs=inputs, method=method, record=record, **options)
                run = self._run(inputs=inputs, method=method, **options)
            except VkpteError as error:
                failures.append(f"{variant}: {error}")
                continue
            added = run["peak_rss"] - self.trivial["peak_rss"]
            needed = size + run["state_bytes"]
            ratio = added / needed if needed else None
            runs.append({"variant": variant, "added_rss": added, "ratio": ratio, **run})
            if run["outputs_sha256"] != runs[0]["outputs_sha256"]:
                failures.append(f"{variant}: its outputs differ from those of {runs[0]['variant']}")
        state = runs[0]["state_bytes"] if runs else 0
        try:
            if record.exists() and runs and (in_c := self._run_in_c(path, data, method, record)):
                added = in_c["peak_rss"] - self.trivial["c_player"]["peak_rss"]
                ratio = added / (size + state) if size + state else None
                runs.append({"variant": c_player.NAME, "added_rss": added, "ratio": ratio, **in_c})
        except UnsupportedError as error:
            note(f"the {c_player.NAME} is left out; {error}")
        except VkpteError as error:
            failures.append(str(error))
        return {"weight_bytes": size, "state_bytes": state, "runs": runs, "failures": failures}

    def _export(self, name: str, stem: str) -> tuple[Path, list[str], dict[str, Any]]:
        path, inputs = self._folder / f"{stem}.pte", self._folder / f"{stem}.npz"
        result = in_fresh_process("export", model=name, path=path, inputs_path=inputs)
        del result["samples"]
        return path, [str(inputs)], result

    def _run_in_c(
        self, path: Path, data: Sequence[Path], method: str, record: Path
    ) -> dict[str, Any] | None:
        """Repeats the calls that Python recorded, and checks the answer against Python's."""
        if not self._c_worker:
            return None
        plan = record.with_suffix(".plan")
        compiled = c_player.compile_for(self._c_worker, path, plan, method, self._device, data)
        calls, expected = pickle.loads(record.read_bytes())
        _measure_c_player(compiled, calls)  # Warms the shader cache.
        result, outputs = _measure_c_player(compiled, calls)
        # Made-up inputs may give NaN, which is right if Python gives it too.
        is_same = [each.tobytes() for each in outputs] == [each.tobytes() for each in expected]
        error = 0.0 if is_same else relative_error(outputs, expected)
        with Model(path, data) as model:
            tolerance = ROUNDED_TOLERANCE if model.metadata.int8_activations else TOLERANCE
        if not error <= tolerance:
            raise VkpteError(f"the {c_player.NAME}'s outputs are {error:.1e} from Python's")
        return _with_timeline(result) | {"error": error}

    def _run(
        self,
        path: Path,
        inputs: list[str],
        method: str = "forward",
        read_whole: bool = False,
        record: Path | None = None,
        **options: Any,
    ) -> dict[str, Any]:
        result = in_fresh_process(
            "run",
            path=path,
            inputs=inputs,
            method=method,
            read_whole=read_whole,
            record=record,
            device=self._device,
            **options,
        )
        return _with_timeline(result)


def _measure_c_player(
    compiled: c_player.WorkerCommand, calls: Sequence[Sequence[np.ndarray]]
) -> tuple[dict[str, Any], list[np.ndarray]]:
    """The stages that it has in common with Python's player, and its last outputs."""
    stages: list[dict[str, Any]] = []
    samples: list[tuple[float, int]] = []
    done = threading.Event()

    def mark(name: str, resident: int | None = None) -> None:
        resident = resident or rss.current(process.pid)
        stages.append({"name": name, "time": time.monotonic(), "rss": resident})

    def sample() -> None:
        while not done.wait(SAMPLE_S):
            samples.append((time.monotonic(), rss.current(process.pid)))

    with contextlib.closing(c_player.Process(compiled)) as process:
        (sampler := threading.Thread(target=sample)).start()
        try:
            mark("before load")
            process.open()
            mark("after prepare")
            warm_up = process.warm_up(calls[0])
            mark("after prepack")
            first, outputs = process.run_all(calls)
            mark("after first run")
            mark("peak", rss.peak(process.pid))
        finally:
            done.set()
            sampler.join()
        process.reset()
        return {
            "stages": stages,
            "samples": samples,
            "profile": process.profile,
            "peak_rss": stages[-1]["rss"],
            "load_s": process.load_seconds,
            "first_result_s": process.load_seconds + warm_up + first,
            "next_run_s": process.run_all(calls)[0],
        }, outputs


def _with_timeline(result: dict[str, Any]) -> dict[str, Any]:
    stages = result["stages"]
    start, end = stages[0]["time"], stages[-1]["time"]
    points = [*result.pop("samples"), *((s["time"], s["rss"]) for s in stages[:-1])]
    points = sorted(point for point in points if start <= point[0] <= end)
    for stage in stages:
        stage["time"] -= start
    kept = points[:: max(1, len(points) // 400)] + points[-1:]
    return result | {"timeline": [(round(at - start, 4), size) for at, size in kept]}
