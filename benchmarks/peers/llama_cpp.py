"""llama.cpp's Vulkan backend with Q4_0 weights, behind its own server on the loopback address."""

import contextlib
import copy
import importlib.util
import json
import os
import re
import shutil
import socket
import subprocess
import tempfile
import time
import urllib.request
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch

from runtime_shim.player.device import DeviceInfo
from serialization import VkpteError
from vkpte.bench import rss
from vkpte.bench.answers import ROUNDED_TOLERANCE
from vkpte.bench.language import STEPS, Sample, last_logits
from vkpte.bench.speed import Trial
from vkpte.bench.workers import PROMPT_TOKENS

_START_SECONDS = 300
_TOP_TOKENS = 20
_TICK_S = 0.01
# On a CPU driver it is fastest without cooperative matrices and without flash attention.
_FOR_SOFTWARE = {"GGML_VK_DISABLE_COOPMAT": "1", "GGML_VK_DISABLE_COOPMAT2": "1"}


def missing() -> str:
    if shutil.which("llama-server") and importlib.util.find_spec("gguf"):
        return ""
    return "llama.cpp is left out; it needs `llama-server` on the PATH, and `pip install gguf`"


def one_pass(*_: object) -> None:
    """It runs only language models."""


def generation(trial: Trial, _: Any, ids: list[int]) -> tuple[dict[str, Any], Any] | None:
    if not (can_convert(trial.model) and trial.device):
        return None
    path = trial.folder / "q4_0.gguf"
    expected = last_logits(convert(trial.model, path), ids)
    server = Server(path, trial.device, len(ids) + 2 * STEPS)
    trial.stack.callback(server.close)
    error = _gap_of_likeliest(server.top_log_probabilities(ids), expected)
    row = {"runtime": "llama.cpp", "weights": "Q4_0", "weight_bytes": path.stat().st_size}
    return row | {"error": error, "right": error <= ROUNDED_TOLERANCE}, partial(_time, server, ids)


def peak_memory(path: Path, device: DeviceInfo, context: int) -> dict[str, dict[str, int]]:
    """Of a chat with the file that `convert` wrote, on the device and on the CPU."""
    found = {}
    for name, where in ("llama.cpp, Vulkan", device), ("llama.cpp, CPU", None):
        for _ in range(2):  # The first warms the driver's shader cache.
            with contextlib.closing(Server(path, where, context)) as server:
                server.complete(list(range(PROMPT_TOKENS)), STEPS, cached=False)
                found[name] = {"weight_bytes": path.stat().st_size, "peak_rss": server.peak_rss()}
    return found


def can_convert(model: Any) -> bool:
    config = model.config
    return config.model_type == "llama" and config.rope_parameters["rope_type"] == "default"


def convert(model: Any, path: Path) -> Any:
    """Write a GGUF file, and return a copy of the model with the weights that it holds."""
    import gguf

    model, config = copy.deepcopy(model), model.config
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(config.head_dim)
    writer.add_value_length(config.head_dim)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    # Prompts are given as ids, so the vocabulary only has to be valid.
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("default")
    writer.add_token_list([f"t{number}" for number in range(config.vocab_size)])
    writer.add_token_merges(["t 0"])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    kind = gguf.GGMLQuantizationType.Q4_0
    for name, parameter in model.named_parameters():
        values, target = parameter.detach().numpy(), names.get_name(name, (".weight", ".bias"))
        stored = gguf.quantize(values, kind) if values.ndim == 2 else values
        if values.ndim == 2:
            parameter.data = torch.from_numpy(gguf.dequantize(stored, kind))
        if re.search(r"\.[qk]_proj\.", name):  # Its rotary embedding turns neighbouring pairs.
            halves = stored.reshape(-1, 2, config.head_dim // 2, *stored.shape[1:])
            stored = halves.swapaxes(1, 2).reshape(stored.shape)
        writer.add_tensor(target, stored, raw_dtype=kind if values.ndim == 2 else None)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return model


class Server:
    def __init__(self, path: Path, device: DeviceInfo | None, context: int) -> None:
        """Without a device, it runs on the CPU."""
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        self._url = f"http://127.0.0.1:{port}"
        self._open = urllib.request.build_opener(urllib.request.ProxyHandler({})).open
        self._log = tempfile.TemporaryFile("w+", errors="replace")  # noqa: SIM115
        software = device is not None and device.kind == "software"
        command = ["llama-server", "--model", str(path), "--host", "127.0.0.1", "--port", str(port)]
        command += ["--ctx-size", str(context), "--parallel", "1", "--cache-ram", "0"]
        # Naming the device makes it fail where it would otherwise fall back to the CPU.
        command += ["--device", "Vulkan0", "--n-gpu-layers", "all"] if device else ["-dev", "none"]
        command += ["--flash-attn", "off" if software else "auto"]
        settings = {"GGML_VK_VISIBLE_DEVICES": str(device.index) if device else ""}
        settings |= _FOR_SOFTWARE if software else {}
        settings |= {} if device else {"VK_ICD_FILENAMES": os.devnull}  # Or it loads the driver.
        self._process = subprocess.Popen(
            command, env=os.environ | settings, stdout=self._log, stderr=self._log
        )
        deadline = time.monotonic() + _START_SECONDS
        while self._process.poll() is None and time.monotonic() < deadline:
            with contextlib.suppress(OSError), self._open(f"{self._url}/health"):
                return
            time.sleep(0.1)
        raise self._failure()

    def processor_seconds(self) -> float:
        times = psutil.Process(self._process.pid).cpu_times()
        return float(times.user + times.system)

    def peak_rss(self) -> int:
        return rss.peak(self._process.pid)

    def complete(self, ids: Sequence[int], tokens: int, cached: bool, **options: Any) -> Any:
        """Generate exactly `tokens` tokens greedily. With `cached`, a known prompt is not fed."""
        request = {"prompt": ids, "n_predict": tokens, "cache_prompt": cached, **options}
        body = json.dumps(request | {"temperature": 0, "ignore_eos": True}).encode()
        try:
            with self._open(f"{self._url}/completion", body) as reply:
                return json.load(reply)
        except OSError:
            raise self._failure() from None

    def top_log_probabilities(self, ids: Sequence[int]) -> dict[int, float]:
        (step,) = self.complete(ids, 1, False, n_probs=_TOP_TOKENS)["completion_probabilities"]
        return {item["id"]: item["logprob"] for item in step["top_logprobs"]}

    def _failure(self) -> VkpteError:
        self._log.seek(0)
        lines = self._log.read().strip().splitlines() or ["it gave no reason"]
        self.close()
        return VkpteError(f"llama.cpp cannot run the model: {lines[-1]}; use --no-llama-cpp")

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        self._log.close()


def _gap_of_likeliest(log_probabilities: dict[int, float], logits: np.ndarray) -> float:
    """Like `relative_error`, for a runtime that shows only its likeliest tokens."""
    expected = torch.from_numpy(logits).log_softmax(0)[list(log_probabilities)].numpy()
    return float(np.abs(expected - list(log_probabilities.values())).max() / np.abs(logits).max())


def _time(server: Server, ids: list[int]) -> Sample:
    """In two calls like ours. With the prompt in its cache, it too feeds the last token again."""
    before = server.processor_seconds()
    prefill = server.complete(ids, 1, cached=False)["timings"]
    between = server.processor_seconds()
    decode = server.complete(ids, STEPS, cached=True)["timings"]
    if decode["prompt_n"] != 1:
        raise VkpteError("llama.cpp did not keep the prompt in its cache; use --no-llama-cpp")
    # A process's time is counted in ticks, so a tiny model can seem to take none.
    busy = max(between - before, _TICK_S), max(server.processor_seconds() - between, _TICK_S)
    return {
        "prefill_tokens_per_second": 1e3 * len(ids) / prefill["prompt_ms"],
        "decode_tokens_per_second": 1e3 * STEPS / (decode["prompt_ms"] + decode["predicted_ms"]),
        "prefill_tokens_per_processor_second": len(ids) / busy[0],
        "decode_tokens_per_processor_second": STEPS / busy[1],
    }
