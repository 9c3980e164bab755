"""What each weight type costs a language model: `python benchmarks/perplexity.py MODEL`.

The logits come from the exported file's `forward` method, on the Vulkan device. KL is their mean
divergence from eager PyTorch's with the original weights. It is given for two unrelated texts:
calibration can suit one text at the cost of the others.
"""

import argparse
import hashlib
import math
import sys
import sysconfig
import tempfile
import time
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import numpy as np
import torch
from torch.nn.functional import cross_entropy

import runtime_shim
from vkpte.causal.exporter import Cached
from vkpte.sources.pretrained import Checkpoint
from vulkan_backend.quantise.cost import divergences

# Chapters of the Python Language Reference that are mostly prose. Every Python ships them.
TOPICS = ("objects", "execmodel", "types")
SETTINGS = "none", "int8", "int4", "int4+calibrate", "6.2+calibrate"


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


def scores(program: runtime_shim.Program, model: Any, windows: np.ndarray) -> str:
    """Each window starts afresh, and every token but its first is predicted."""
    rows = []
    for ids in windows[:, None]:
        (logits,) = program.run(ids, np.ones_like(ids))
        got, tokens = torch.from_numpy(logits[0, :-1]), torch.from_numpy(ids)
        with torch.no_grad():
            exact = model(input_ids=tokens, use_cache=False).logits[0, :-1]
        agree = (got.argmax(1) == exact.argmax(1)).float().mean()
        rows.append([cross_entropy(got, tokens[0, 1:]), divergences(got, exact).mean(), agree])
    loss, kl, top1 = np.mean(rows, axis=0)
    return f"perplexity {math.exp(loss):6.2f}  KL {kl:.4f}  top-1 {top1:.1%}"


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
    args = parser.parse_args()

    texts = {path.name: path.read_text("utf-8-sig") for path in args.text or ()} or default_texts()
    checkpoint = Checkpoint(args.model)
    model, tokenizer = checkpoint.causal_model(), checkpoint.generation_tokenizer()
    windows = {}
    for name, text in texts.items():
        ids = tokenizer.backend_tokenizer.encode(text, add_special_tokens=False).ids
        if not (count := min(args.windows, len(ids) // args.length) * args.length):
            parser.error(f"{name} has {len(ids)} tokens, and a window needs {args.length}")
        windows[name] = np.array(ids[:count]).reshape(-1, args.length)
        print(f"{name}: {count} tokens, SHA256 {hashlib.sha256(text.encode()).hexdigest()[:12]}")

    cached, written = Cached.of(model, None), None
    if args.length not in cached.forward_lengths:
        parser.error(f"the model's forward takes at most {cached.forward_lengths[-1]} tokens")
    with tempfile.TemporaryDirectory() as folder:
        for options in args.settings:
            label = options.pop("label")
            if options.pop("calibration"):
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
            with runtime_shim.load(report.path) as program:
                for name, own in windows.items():
                    print(f"  {name:12} {scores(program, cached.model, own)}", flush=True)


if __name__ == "__main__":
    main()
