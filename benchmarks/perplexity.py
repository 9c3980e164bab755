"""A language model's perplexity at each weight type: `python benchmarks/perplexity.py MODEL`.

The logits come from the exported file's `forward` method, on the Vulkan device.
"""

import argparse
import hashlib
import math
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import torch

import runtime_shim
import vulkan_backend
from vkpte.causal import checkpoint
from vkpte.causal.methods import Forward
from vkpte.causal.widening import in_float32

# Chapters of the Python Language Reference that are mostly prose. Every Python ships them.
TOPICS = ("objects", "execmodel", "types")


def perplexity(path: Path, windows: np.ndarray) -> float:
    """Each window starts afresh, and every token but its first is predicted."""
    losses = []
    with runtime_shim.load(path) as program:
        for ids in windows:
            (logits,) = program.run(ids[None], np.ones_like(ids[None]))
            predicted, actual = torch.from_numpy(logits[0, :-1]), torch.from_numpy(ids[1:])
            losses.append(float(torch.nn.functional.cross_entropy(predicted, actual)))
    return math.exp(np.mean(losses))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a Hugging Face name or folder")
    parser.add_argument("--text", type=Path, help="a UTF-8 file; default: Python's reference")
    parser.add_argument("--windows", type=int, default=8)
    parser.add_argument("--length", type=int, default=512)
    args = parser.parse_args()

    reference = " ".join(word for name in TOPICS for word in topics[name].split())
    text = args.text.read_text("utf-8-sig") if args.text else reference
    model, tokenizer = checkpoint.load_model(args.model), checkpoint.load_tokenizer(args.model)
    ids = tokenizer.backend_tokenizer.encode(text, add_special_tokens=False).ids
    if len(ids) < (count := args.windows * args.length):
        parser.error(f"the text has {len(ids)} tokens, and the windows need {count}")
    windows = np.array(ids[:count]).reshape(args.windows, args.length)
    print(f"{count} tokens of a text with SHA256 {hashlib.sha256(text.encode()).hexdigest()[:12]}")

    model = in_float32(model)
    example = torch.from_numpy(windows[:1])
    program = torch.export.export(Forward(model), (example, torch.ones_like(example)))
    with tempfile.TemporaryDirectory() as folder:
        for kind in (None, "int8", "int4"):
            report = vulkan_backend.export(program, None, Path(folder, "m.pte"), quantize=kind)
            size, result = report.weight_bytes / 2**20, perplexity(report.path, windows)
            print(
                f"{kind or 'unquantised':12} {size:6.1f} MiB  perplexity {result:.2f}", flush=True
            )


if __name__ == "__main__":
    main()
