"""An int4 language model on the C++ runtime, with a short cache and a long one, and on ours.

VKPTE_STOCK_RUNTIME=library.so python benchmarks/stock_context.py
"""

import argparse
import contextlib
import statistics
import tempfile
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from serialization.extras.generation import METHOD
from vkpte.bench import runners
from vkpte.bench.language import PROMPT_TOKENS
from vkpte.bench.runners import RunnerProcess
from vkpte.causal import export_causal
from vkpte.sources.pretrained import Checkpoint

FOR_STOCK = runners.peer("stock").FOR_STOCK


def feed(peer: RunnerProcess, positions: range) -> tuple[float, float]:
    """Seconds by the clock, and of the processor. Each token's id is its position."""
    before, ids = peer.processor_seconds(), np.array(positions)
    seconds, _ = peer.run([ids[None], ids], METHOD)
    return seconds, peer.processor_seconds() - before


def compare(title: str, peers: Mapping[str, RunnerProcess], positions: range, runs: int) -> None:
    """They take turns. Before each timed call, another position makes C++ record its commands."""
    samples: dict[str, list[tuple[float, float]]] = {name: [] for name in peers}
    for _ in range(runs):
        for name, peer in peers.items():
            feed(peer, range(1))
            samples[name].append(feed(peer, positions))
    medians = {n: list(map(statistics.median, zip(*s, strict=True))) for n, s in samples.items()}
    first = next(iter(medians.values()))
    for name, (seconds, busy) in medians.items():
        print(
            f"{title}, {name}: {seconds * 1e3:.0f} ms, {seconds / first[0]:.3f}x; "
            f"{busy * 1e3:.0f} ms of the processor, {busy / first[1]:.3f}x",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--token", type=int, default=32, help="which token is timed, from 1")
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--prefill-runs", type=int, default=3)
    args = parser.parse_args()
    model, peers = Checkpoint(args.model).causal_model(), {}
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        for runtime, context in ("stock", 160), ("stock", 2048), ("vkpte", 2048):
            path = Path(folder, f"{runtime}-{context}.pte")
            options, loading = (FOR_STOCK, {}) if runtime == "stock" else ({}, {"device": None})
            export_causal(
                model, None, path, max_context=context, forward=False, quantize="int4", **options
            )
            peer = RunnerProcess(runtime, path=str(path), **loading)
            peers[f"{runtime} with {context}"] = stack.enter_context(contextlib.closing(peer))
            feed(peer, range(args.token))
        compare(f"token {args.token}", peers, range(args.token - 1, args.token), args.runs)
        del peers["stock with 160"]
        feed(peers["vkpte with 2048"], range(PROMPT_TOKENS))  # It plans for each length.
        compare(f"{PROMPT_TOKENS} tokens", peers, range(PROMPT_TOKENS), args.prefill_runs)


if __name__ == "__main__":
    main()
