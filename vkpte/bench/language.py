"""Times a language model's prefill and decode at each weight type, beside other runtimes."""

import contextlib
import copy
import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from runtime_shim.generation import Generator
from runtime_shim.generation.decoder import Decoder
from serialization import InputError, VkpteError
from serialization.extras.generation import METHOD
from vkpte.bench import c_player
from vkpte.bench.answers import ROUNDED_TOLERANCE, TOLERANCE, relative_error
from vkpte.bench.machine import GPU_KERNELS, gpu_kernels, has_own_kernels
from vkpte.bench.models import PRETRAINED
from vkpte.bench.speed import Setting, Trial, compile_for_c, hot_kernels, start_c_player, take_turns
from vkpte.causal import export_causal
from vkpte.causal.widening import in_float32
from vkpte.debugging.stored_weights import dequantised
from vkpte.sources.pretrained import Checkpoint

MODELS = {name: PRETRAINED[name][0] for name in ("smollm2", "distilgpt2")}
WEIGHT_TYPES = ("fp32", "bf16", "int8", "int4")
PROMPT_TOKENS, STEPS = 128, 32

Sample = dict[str, float]


def measure(name: str, setting: Setting, progress: Callable[[int, int], None]) -> dict[str, Any]:
    model, tokenizer = _load(name)
    sentence = "A long time ago, people looked at the sky and asked why it is blue. "
    prompt = tokenizer.decode(
        tokenizer.encode(sentence * 32)[:PROMPT_TOKENS], skip_special_tokens=True
    )
    ids = tokenizer.encode(prompt)
    rows: dict[str, dict[str, Any]] = {}
    turns: dict[str, Callable[[], Sample]] = {}
    generators: dict[str, Generator] = {}
    kernel_sets: dict[str, Any] = {"vkpte": contextlib.nullcontext}
    kernel_sets |= {GPU_KERNELS: gpu_kernels} if has_own_kernels(setting.device) else {}
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        for kind in WEIGHT_TYPES:
            path = Path(folder, f"{kind}.pte")
            expected = export_as(model, tokenizer, kind, path, ids)
            for runtime, kernel_set in kernel_sets.items():
                key = kind + runtime.removeprefix("vkpte")
                with kernel_set():
                    # No tight limit holds once a GPU rounds the inputs of quantised layers.
                    with Generator(path, device=setting.device, exact=True) as exact:
                        error = _error(exact, ids, expected)
                    generator = stack.enter_context(
                        Generator(path, device=setting.device, draft=False)
                    )
                if not error <= TOLERANCE:
                    raise VkpteError(
                        f"{name}: {key} is {error:.1e} from eager, so its time is void"
                    )
                error = _error(generator, ids, expected)
                rows[key] = {"runtime": runtime, "weights": kind, "error": error}
                rows[key]["right"] = error <= ROUNDED_TOLERANCE
                rows[key]["weight_bytes"] = generator.program.stats.weight_bytes
                generators[key], turns[key] = generator, partial(_time_generator, generator, prompt)
            if compiled := compile_for_c(f"{name} in {kind}", path, METHOD, setting):
                player = stack.enter_context(contextlib.closing(start_c_player(compiled)))
                calls = c_player.decode_calls(generator.program, ids, 0)
                error = relative_error([player.run_all(calls)[1][0][0]], [expected])
                key = f"{kind}, {c_player.NAME}"
                rows[key] = rows[kind] | {"runtime": c_player.NAME, "error": error}
                rows[key]["right"] = error <= ROUNDED_TOLERANCE
                turns[key] = partial(_time_c_player, player, calls, len(ids))
        trial = Trial(name, model, Path(folder), generator.program.device, setting, stack)
        for module in setting.peers.values():
            if prepared := module.generation(trial, tokenizer, ids):
                row, turn = prepared
                rows[row["runtime"]], turns[row["runtime"]] = row, turn
        size = sum(weight.nbytes for weight in model.parameters())
        rows["eager"] = {"runtime": "eager", "weights": "fp32", "weight_bytes": size}
        turns["eager"] = partial(_time_eager, model, ids)
        medians = _interleave(turns, setting.runs, progress)
        # Last, since it writes to the cache behind the generator's back.
        steps = {"prefill": decode_inputs(ids, 0), "decode": decode_inputs(ids[-1:], len(ids))}
        kernels = {
            f"{key} {step}": hot_kernels(generator.program, inputs, setting.ceilings, METHOD)
            for key, generator in generators.items()
            if rows[key]["weights"] == "int4"
            for step, inputs in steps.items()
        }
    for key, row in rows.items():
        row |= medians[key]
        if key in generators or row["runtime"] == c_player.NAME:
            read = row["weight_bytes"] * row["decode_tokens_per_second"]
            row["bandwidth_share"] = read / setting.ceilings.bytes_per_second
    for kind in WEIGHT_TYPES:
        rows[kind]["gpu_kernels"] = rows.pop(kind + GPU_KERNELS.removeprefix("vkpte"), None)
    sizes = {"prompt_tokens": len(ids), "steps": STEPS}
    return {"model": name, **sizes, "kernels": kernels, "results": list(rows.values())}


def _error(generator: Generator, ids: list[int], expected: np.ndarray) -> float:
    return relative_error([Decoder(generator.program, generator.origin).feed(ids)], [expected])


def _load(name: str) -> tuple[Any, Any]:
    checkpoint = Checkpoint(MODELS.get(name, name))
    if not checkpoint.causal_class:
        raise InputError(f"{name} is not a causal language model")
    if (tokenizer := checkpoint.generation_tokenizer()) is None:
        raise InputError(f"{name} has no usable tokenizer, and the benchmark includes detokenising")
    model = checkpoint.causal_model().float()
    # Every run must take the same number of steps.
    model.generation_config.eos_token_id = []
    return model, tokenizer


def export_as(
    model: Any, tokenizer: Any, kind: str, path: Path, ids: list[int], **options: Any
) -> Any:
    """Returns eager's logits after `ids`, with the weights that the file holds."""
    stored = copy.deepcopy(model).to(torch.bfloat16 if kind == "bf16" else torch.float32)
    # `to` also rounds buffers, such as the rotary frequencies, which a checkpoint does not.
    for buffer, original in zip(stored.buffers(), model.buffers(), strict=True):
        buffer.data = original
    quantize = kind if kind.startswith("int") else None
    # A float16 cache would move the logits by more than the check of the answer allows.
    options |= {"forward": False, "quantize": quantize, "cache_precision": "fp32"}
    export_causal(stored, tokenizer, path, **options)
    twin, target = in_float32(stored), options.get("target", "shim")
    return last_logits(dequantised(twin, kind, target=target) if quantize else twin, ids)


def last_logits(model: Any, ids: list[int]) -> Any:
    with torch.inference_mode():
        return model(torch.tensor([ids]), use_cache=False).logits[0, -1].numpy()


def _time_generator(generator: Generator, prompt: str) -> Sample:
    complete = partial(generator.generate, raw=True, temperature=0)
    complete("?", max_tokens=1)  # Otherwise the cache would already hold the prompt.
    before = time.process_time()
    first = complete(prompt, max_tokens=1)
    # Now it does, so this call is decode steps alone. The thread sleeps while the device works.
    started, busy, between = time.perf_counter(), time.thread_time(), time.process_time()
    steps = len(complete(prompt, max_tokens=STEPS).tokens)
    seconds, busy = time.perf_counter() - started, time.thread_time() - busy
    fed = first.prompt_tokens - first.cached_tokens
    return {
        "prefill_tokens_per_second": fed / first.prefill_seconds,
        "decode_tokens_per_second": steps / seconds,
        "prefill_tokens_per_processor_second": fed / (between - before),
        "decode_tokens_per_processor_second": steps / (time.process_time() - between),
        "python_share": busy / seconds,
    }


def _time_c_player(player: c_player.Process, prompt: list[list[np.ndarray]], length: int) -> Sample:
    """Its calls alone: choosing a token and detokenising it are an app's work."""
    player.reset()
    before = player.processor_seconds()
    prefill, (logits,) = player.run_all(prompt)
    between, decode = player.processor_seconds(), 0.0
    for position in range(length, length + STEPS):
        seconds, (logits,) = player.run(decode_inputs([int(logits.argmax())], position))
        decode += seconds
    return {
        "prefill_tokens_per_second": length / prefill,
        "decode_tokens_per_second": STEPS / decode,
        "prefill_tokens_per_processor_second": length / (between - before),
        "decode_tokens_per_processor_second": STEPS / (player.processor_seconds() - between),
    }


def decode_inputs(ids: list[int], start: int) -> list[np.ndarray]:
    return [np.array([ids], np.int64), np.arange(start, start + len(ids), dtype=np.int64)]


class _Clock:
    """A transformers streamer. It is handed the prompt, and then each token."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, _: object) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


def _time_eager(model: Any, ids: list[int]) -> Sample:
    clock, given = _Clock(), torch.tensor([ids])
    options: dict[str, Any] = {"max_new_tokens": STEPS + 1, "do_sample": False}
    options |= {"repetition_penalty": 1.0, "eos_token_id": None, "pad_token_id": 0}
    model.generate(given, attention_mask=torch.ones_like(given), streamer=clock, **options)
    started, first, *later = clock.times
    return {
        "prefill_tokens_per_second": len(ids) / (first - started),
        "decode_tokens_per_second": len(later) / (later[-1] - first),
    }


def _interleave(
    turns: dict[str, Callable[[], Sample]], runs: int, progress: Callable[[int, int], None]
) -> dict[str, Sample]:
    """Run each in turn, and return the medians of all but the first round, which warms up."""
    samples: dict[str, list[Sample]] = {kind: [] for kind in turns}
    for kind, sample in take_turns(turns, 1 + runs, progress):
        samples[kind].append(sample)
    return {
        kind: {key: statistics.median(sample[key] for sample in taken[1:]) for key in taken[0]}
        for kind, taken in samples.items()
    }
