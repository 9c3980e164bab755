"""The measurements that each need a fresh process: `python -m vkpte.bench.workers JOB OUT`."""

import hashlib
import importlib
import itertools
import json
import pickle
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import runtime_shim
from runtime_shim.generation.decoder import Decoder
from runtime_shim.inputs import arrange
from serialization import VkpteError
from serialization.extras.generation import METHOD, SETTINGS
from vkpte.bench import llama_shapes, rss
from vkpte.files.arrays import made_up, read_inputs, write_arrays

SAMPLE_S = 0.004
PROMPT_TOKENS, STEPS = 128, 32


def in_fresh_process(job: str, **arguments: Any) -> dict[str, Any]:
    """The job's result, with "samples" of (time, RSS) taken from outside the process."""
    with tempfile.TemporaryDirectory() as folder, open(Path(folder, "log"), "w+") as log:
        result_path = Path(folder, "result.json")
        request = json.dumps([job, arguments], default=str)
        command = [sys.executable, "-P", "-m", __name__, request, str(result_path)]
        samples = []
        with subprocess.Popen(command, stdout=log, stderr=log) as process:
            while process.poll() is None:
                samples.append((time.monotonic(), rss.current(process.pid)))
                time.sleep(SAMPLE_S)
        if process.returncode:
            log.seek(0)
            lines = log.read().strip().splitlines()
            raise VkpteError(lines[-1] if lines else f"the {job} ended with {process.returncode}")
        return {**json.loads(result_path.read_text()), "samples": samples}


def measure_export(model: str, export: Callable[[Any, Any], object]) -> dict[str, Any]:
    """Peak RSS above the built model, with imports warm and the weights resident."""
    from vkpte.bench import models

    export(*models.build("mlp-2x8"))
    module, inputs = models.build(model)
    tensors = [*module.parameters(), *module.buffers()]
    for tensor in tensors:
        # `from_pretrained` only maps its file, and reading that would count against the export.
        tensor.data = tensor.data.clone()
    before = rss.reset_peak()
    started = time.monotonic()
    export(module, inputs)
    seconds, peak = time.monotonic() - started, rss.peak()
    added = peak - before
    size = sum(tensor.nbytes for tensor in tensors)
    return {
        "peak_rss": peak,
        "added_rss": added,
        "ratio": added / size,
        "model_bytes": size,
        "seconds": seconds,
    }


def _export(model: str, path: str, inputs_path: str) -> dict[str, Any]:
    import vulkan_backend

    def export(module: Any, inputs: Any) -> None:
        vulkan_backend.export(module, inputs, path)
        write_arrays(Path(inputs_path), {name: tensor.numpy() for name, tensor in inputs.items()})

    return measure_export(model, export)


def _export_llama(model: str, path: str) -> dict[str, Any]:
    from vkpte.causal import export_causal

    export_causal(llama_shapes.build(model), None, path, forward=False, quantize="int4")
    return {}


def _export_chat(model: str, path: str, gguf: str | None) -> dict[str, Any]:
    """With four bits, and if `gguf` is given and llama.cpp has the architecture, for that too."""
    from vkpte.bench.models import PRETRAINED
    from vkpte.bench.runners import peer
    from vkpte.causal import export_causal
    from vkpte.sources.pretrained import Checkpoint

    source = PRETRAINED[model][0] if model in PRETRAINED else model
    checkpoint = Checkpoint(source)
    loaded, tokenizer = checkpoint.causal_model(), checkpoint.generation_tokenizer()
    export_causal(loaded, tokenizer, path, quantize="int4")
    if converts := bool(gguf and peer("llama_cpp").can_convert(loaded)):
        peer("llama_cpp").convert(loaded.float(), Path(str(gguf)))
    return {"converted": converts}


def _run(
    path: str, inputs: list[str], method: str, read_whole: bool, record: str | None, **options: Any
) -> dict[str, Any]:
    """`record` gets the inputs of each call and the last outputs, for the C player to repeat."""
    importlib.import_module("runtime_shim.engine")  # So that load() is not charged for it.

    given = read_inputs(inputs)
    stages: list[dict[str, Any]] = []

    def mark(name: str, device_bytes: int, resident: int | None = None) -> float:
        now = time.monotonic()
        resident = resident or rss.current()
        stages.append({"name": name, "time": now, "rss": resident, "device_bytes": device_bytes})
        return now

    started = mark("before load", 0)
    source = Path(path).read_bytes() if read_whole else path
    with runtime_shim.load(source, **options) as program:
        loaded = mark("after graph build", program.stats.device_bytes)
        program.prepare(method)
        mark("after prepare", program.stats.device_bytes)
        specs = program.signature(method).inputs
        arguments = arrange(specs, *given, path) if inputs else [made_up(spec) for spec in specs]
        work = partial(program.run, *arguments, method=method)
        prepack: Callable[[], None] = partial(program.prepack, method)
        fed: list[list[int]] = []
        if method == METHOD and SETTINGS in program.objects and not inputs:
            work, prepack = partial(_generate, program, path, fed), Decoder(program, path).prepack
        mark("at prepack start", program.stats.device_bytes)
        prepack()
        mark("after prepack", program.stats.device_bytes)
        digest = _digest(outputs := work())
        first_done = mark("after first run", program.stats.device_bytes)
        mark("peak", program.stats.peak_device_bytes, rss.peak())
        state_bytes = program.stats.state_bytes
        work()
        next_run = time.monotonic() - first_done
        if record and fed:
            Path(record).write_bytes(pickle.dumps((_calls_of(program, fed), [outputs[-1][None]])))
        elif record:
            with program.internals() as internals:
                bound = internals.bind(method, arguments, {})
            arrays = [each for each in bound if isinstance(each, np.ndarray)]
            Path(record).write_bytes(pickle.dumps(([arrays], outputs)))
    return {
        "stages": stages,
        "peak_rss": stages[-1]["rss"],
        "state_bytes": state_bytes,
        "load_s": loaded - started,
        "first_result_s": first_done - started,
        "next_run_s": next_run,
        "outputs_sha256": digest,
    }


def _generate(program: runtime_shim.Program, path: str, fed: list[list[int]]) -> list[np.ndarray]:
    """The logits of a prompt, and of the last of some greedy steps. `fed` gets the tokens."""
    decoder = Decoder(program, path)
    length = max(1, min(PROMPT_TOKENS, decoder.settings.context - STEPS))
    fed[:] = [[n % decoder.vocabulary for n in range(length)]]
    logits = [decoder.feed(fed[0])]
    for _ in range(min(STEPS, decoder.settings.context - length)):
        fed.append([int(logits[-1].argmax())])
        logits[1:] = [decoder.feed(fed[-1])]
    return logits


def _calls_of(program: runtime_shim.Program, fed: list[list[int]]) -> list[list[np.ndarray]]:
    # Imported only now, since the compiler's modules would add to the measured peak.
    from vkpte.bench.c_player import decode_calls

    starts = itertools.accumulate(map(len, fed), initial=0)
    pairs = zip(fed, starts, strict=False)
    return [call for ids, start in pairs for call in decode_calls(program, ids, start)]


def _digest(outputs: list[np.ndarray]) -> str:
    digest = hashlib.sha256()
    for output in outputs:
        if output.dtype != object:
            digest.update(output.reshape(-1).view(np.uint8).data)
    return digest.hexdigest()


def _main(request: str, result_path: str) -> None:
    job, arguments = json.loads(request)
    jobs: dict[str, Callable[..., dict[str, Any]]] = {
        "export": _export,
        "llama export": _export_llama,
        "chat export": _export_chat,
        "run": _run,
    }
    try:
        Path(result_path).write_text(json.dumps(jobs[job](**arguments)))
    except VkpteError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    _main(*sys.argv[1:])
