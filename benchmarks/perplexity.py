"""What each weight type costs a language model: `python benchmarks/perplexity.py MODEL`.

The logits come from the exported file's `forward` method, on the Vulkan device. KL is their mean
divergence from eager PyTorch's with the original weights. It is given for two unrelated texts:
calibration can suit one text at the cost of the others.

With `--emulate`, PyTorch computes them from the file's weights, with and without the rounding of
activations. That also takes an encoder-decoder, whose decoder is fed the encoder's window.
"""

import argparse
import contextlib
import copy
import hashlib
import math
import sys
import sysconfig
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import numpy as np
import torch
import transformers
from torch.nn.functional import cross_entropy

import runtime_shim
from serialization.model import Model
from vkpte.causal.exporter import Cached
from vkpte.debugging.stored_weights import stored_rows
from vkpte.files.stored_matrices import stored_matrices
from vkpte.seq2seq.exporter import export_seq2seq
from vkpte.sources.pretrained import Checkpoint
from vulkan_backend.options import Options
from vulkan_backend.quantise.cost import divergences
from vulkan_backend.quantise.quantiser import Quantiser

# Chapters of the Python Language Reference that are mostly prose. Every Python ships them.
TOPICS = ("objects", "execmodel", "types")
SETTINGS = "none", "int8", "int4", "int4+calibrate", "6.2+calibrate"

Logits = Callable[[np.ndarray], Any]


def default_texts() -> dict[str, str]:
    """The second is Python's history and its licences."""
    folders = Path(sysconfig.get_path("stdlib")), Path(sys.base_prefix)
    licence = next((f / "LICENSE.txt" for f in folders if (f / "LICENSE.txt").exists()), None)
    if licence is None:
        sys.exit("error: this Python has no LICENSE.txt; give two texts with --text")
    texts = {
        "reference": " ".join(topics[name] for name in TOPICS),
        "licence": licence.read_text("utf-8"),
    }
    return {name: " ".join(text.split()) for name, text in texts.items()}


def options_of(setting: str) -> dict[str, Any]:
    width, *flags = setting.split("+")
    if unknown := set(flags) - {"calibrate", "stock"}:
        raise ValueError(unknown)
    options: dict[str, Any] = {"target": "stock"} if "stock" in flags else {}
    if width != "none":
        options |= {"quantize": width} if width.startswith("int") else {"bits": float(width)}
    return options | {"calibration": "calibrate" in flags, "label": setting}


def logits_of(model: Any, ids: np.ndarray) -> torch.Tensor:
    tokens = torch.from_numpy(ids)
    inputs = {"input_ids": tokens}
    if model.config.is_encoder_decoder:
        start = torch.full_like(tokens[:, :1], model.config.decoder_start_token_id)
        inputs["decoder_input_ids"] = torch.cat([start, tokens], 1)
    with torch.no_grad():
        return model(**inputs, use_cache=False).logits[:, -ids.shape[1] :]


def emulations(model: Any, path: Path, quantiser: Quantiser) -> dict[str, Logits]:
    """The model with the file's weights, as it computes with each kind of activations."""
    twin = copy.deepcopy(model).float()
    with Model(path) as file:
        matrices, held = stored_matrices(file), set()
        recorded = {name for matrix in matrices for name in matrix.names}
        for name, weight in twin.named_parameters():
            names = [each for each in recorded if each.endswith(f".{name}")]
            if names and (stored := stored_rows(matrices, weight, names)):
                weight.data = torch.from_numpy(stored.read(0, stored.rows))
                held.add(weight)
    layers = [m for m in twin.modules() if isinstance(m, torch.nn.Linear) and m.weight in held]
    print(f"  {len(held)} of the file's {len(matrices)} matrices, in {len(layers)} linear layers")

    def rounded(ids: np.ndarray) -> torch.Tensor:
        with contextlib.ExitStack() as hooks:
            for layer in layers:
                hook = layer.register_forward_pre_hook(lambda _, x: quantiser.layer_input(x[0]))
                hooks.enter_context(hook)
            return logits_of(twin, ids)

    return {"float activations": partial(logits_of, twin), "int8 activations": rounded}


def print_scores(ways: dict[str, Logits], model: Any, windows: dict[str, np.ndarray]) -> None:
    """Each window starts afresh, and every token but its first is predicted."""
    for text, own in windows.items():
        rows = defaultdict(list)
        for ids in own[:, None]:
            exact, targets = logits_of(model, ids)[0, :-1], torch.from_numpy(ids[0, 1:])
            for way, logits in ways.items():
                got = torch.as_tensor(logits(ids))[0, :-1]
                agree = (got.argmax(1) == exact.argmax(1)).float().mean()
                rows[way].append(
                    [cross_entropy(got, targets), divergences(got, exact).mean(), agree]
                )
        for way, found in rows.items():
            loss, kl, top1 = np.mean(found, axis=0)
            figures = f"perplexity {math.exp(loss):6.2f}  KL {kl:.4f}  top-1 {top1:.1%}"
            print(f"  {text:12} {figures}  {way}", flush=True)


def score(path: Path, model: Any, windows: dict[str, np.ndarray], emulated: Options | None) -> None:
    if emulated:
        print_scores(emulations(model, path, emulated.quantiser), model, windows)
        return
    with runtime_shim.load(path) as program:
        ways = {"on the device": lambda ids: program.run(ids, np.ones_like(ids))[0]}
        print_scores(ways, model, windows)


def emulate_seq2seq(
    name: str, tokenizer: Any, settings: list[dict[str, Any]], windows: dict[str, np.ndarray]
) -> None:
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(name, dtype=torch.float32).eval()
    with tempfile.TemporaryDirectory() as folder:
        for options in settings:
            print(f"{options.pop('label')}:")
            del options["calibration"]
            report = export_seq2seq(model, tokenizer, Path(folder, "m.pte"), **options)
            score(report.path, model, windows, Options(**options))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a Hugging Face name or folder")
    parser.add_argument(
        "--text", type=Path, action="append", help="a UTF-8 file in place of Python's; repeatable"
    )
    parser.add_argument(
        "--settings",
        nargs="+",
        type=options_of,
        default=list(map(options_of, SETTINGS)),
        help="none, int8, int4 or a number of bits, each with any of +calibrate and +stock",
    )
    parser.add_argument("--windows", type=int, default=8, help="the most from each text")
    parser.add_argument("--length", type=int, default=512)
    parser.add_argument("--emulate", action="store_true", help="compute in PyTorch; see above")
    args = parser.parse_args()

    texts = {path.name: path.read_text("utf-8-sig") for path in args.text or ()} or default_texts()
    checkpoint = Checkpoint(args.model)
    tokenizer = checkpoint.generation_tokenizer()
    windows = {}
    for name, text in texts.items():
        ids = tokenizer.backend_tokenizer.encode(text, add_special_tokens=False).ids
        if not (count := min(args.windows, len(ids) // args.length) * args.length):
            parser.error(f"{name} has {len(ids)} tokens, and a window needs {args.length}")
        windows[name] = np.array(ids[:count]).reshape(-1, args.length)
        print(f"{name}: {count} tokens, SHA256 {hashlib.sha256(text.encode()).hexdigest()[:12]}")

    if transformers.AutoConfig.from_pretrained(args.model).is_encoder_decoder:
        if not args.emulate or any(options["calibration"] for options in args.settings):
            parser.error("an encoder-decoder needs --emulate, and --settings without +calibrate")
        emulate_seq2seq(args.model, tokenizer, args.settings, windows)
        return
    cached, written = Cached.of(checkpoint.causal_model(), None), None
    if args.length not in cached.forward_lengths:
        parser.error(f"the model's forward takes at most {cached.forward_lengths[-1]} tokens")
    with tempfile.TemporaryDirectory() as folder:
        for options in args.settings:
            label, calibrates = options.pop("label"), options.pop("calibration")
            emulated = Options(**options) if args.emulate else None
            if calibrates:
                if written is None:
                    start, written = time.process_time(), cached.windows(True, tokenizer)
                    print(f"writing its own text: {time.process_time() - start:.0f} CPU seconds")
                options["calibration"] = cached.calibration(written)
            start = time.process_time()
            report = cached.export(tokenizer, Path(folder, "m.pte"), **options)
            bits = f"{report.quantised.bits_per_weight:.2f} bits, " if report.quantised else ""
            print(
                f"{label}: {bits}a file of {report.path.stat().st_size / 2**20:.1f} MiB, exported "
                f"in {time.process_time() - start:.0f} CPU seconds",
                flush=True,
            )
            score(report.path, cached.model, windows, emulated)


if __name__ == "__main__":
    main()
