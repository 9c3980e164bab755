"""Export MiniLM, then find the sentence that answers a question, on Vulkan and without torch.

python examples/semantic_search.py ["Your own question?"]
"""

import logging
import multiprocessing
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import psutil

import runtime_shim
from serialization import VkpteError

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
QUESTION = "Why did my phone run out of memory?"
SENTENCES = [
    "The bread needs another ten minutes in the oven.",
    "The app kept two copies of the model's weights in RAM.",
    "Trains to the coast leave every half hour.",
    "Her cat sleeps on the windowsill all afternoon.",
]


def export(texts: list[str], path: Path) -> tuple[dict[str, np.ndarray], np.ndarray]:
    """Write the .pte. Returns the tokens, and eager PyTorch's output for them."""
    import torch
    import transformers

    import vulkan_backend

    logging.disable(logging.WARNING)  # The libraries' deprecation notices.
    model = transformers.AutoModel.from_pretrained(MODEL).eval()
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    tokens = dict(tokenizer(texts, padding=True, truncation=True, return_tensors="pt"))
    print(vulkan_backend.export(model, tokens, path))
    with torch.no_grad():
        expected = model(**tokens).last_hidden_state.numpy()
    return {name: tensor.numpy() for name, tensor in tokens.items()}, expected


def run(path: Path, tokens: dict[str, np.ndarray]) -> tuple[np.ndarray, list[str]]:
    """The model's output, and what it cost. Runs in a process of its own, to measure that."""
    process = psutil.Process()
    resident = [process.memory_info().rss]
    with runtime_shim.load(path) as program:
        resident.append(process.memory_info().rss)
        program.prepare()
        resident.append(process.memory_info().rss)
        program.prepack()
        resident.append(process.memory_info().rss)
        hidden = program.run(**tokens)[0]
        device, weights = program.device, program.stats.weight_bytes / 2**20
    opening, compiling, loading = np.diff(resident) / 2**20
    return hidden, [
        f"Device: {device.name} ({device.kind}); torch imported: {'torch' in sys.modules}",
        f"Load memory: {loading:.1f} MiB of RSS for {weights:.1f} MiB of weights, after "
        f"{opening:.1f} MiB to start the driver and {compiling:.1f} MiB to compile shaders",
    ]


def main() -> None:
    question = " ".join(sys.argv[1:]) or QUESTION
    context = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(1, context) as pool:
        path = Path(folder, "minilm.pte")
        tokens, expected = export([question, *SENTENCES], path)
        hidden, costs = pool.submit(run, path, tokens).result()

    vectors = (hidden * tokens["attention_mask"][..., None]).sum(axis=1)
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    print(f"\n{question}")
    for score, sentence in sorted(zip(vectors[1:] @ vectors[0], SENTENCES, strict=True))[::-1]:
        print(f"  {score:5.2f}  {sentence}")
    gap = np.abs(hidden - expected).max() / np.abs(expected).max()
    print(f"\nGap to eager PyTorch: {gap:.1e} of the largest output", *costs, sep="\n")
    if not gap <= 1e-3:
        sys.exit("error: the answer does not agree with eager PyTorch")


if __name__ == "__main__":
    try:
        main()
    except (VkpteError, OSError) as error:
        sys.exit(f"error: {error}")
