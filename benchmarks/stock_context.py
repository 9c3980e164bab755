"""The time of one token on ExecuTorch's C++ runtime, for a short cache and for a long one.

VKPTE_STOCK_RUNTIME=library.so python benchmarks/stock_context.py
"""

import argparse
import contextlib
import statistics
import tempfile
from pathlib import Path

import numpy as np

from serialization.extras.generation import METHOD
from vkpte.bench.runtimes.runner_process import RunnerProcess
from vkpte.causal import checkpoint, export_causal


def time_token(peer: RunnerProcess, position: int) -> tuple[float, float]:
    """Seconds by the clock and of the processor. Feeding the token before it moves the cache on."""
    for at in position - 1, position:
        before = peer.processor_seconds()
        seconds, _ = peer.run([np.array([[at]]), np.array([at])], METHOD)
    return seconds, peer.processor_seconds() - before


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--contexts", type=int, nargs="+", default=[160, 2048])
    parser.add_argument("--token", type=int, default=32, help="which token is timed, from 1")
    parser.add_argument("--runs", type=int, default=9)
    args = parser.parse_args()
    model, peers = checkpoint.load_model(args.model), {}
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        for context in args.contexts:
            path = Path(folder, f"{context}.pte")
            options = {"max_context": context, "quantize": "int4", "target": "stock"}
            export_causal(model, None, path, forward=False, **options)
            peer = stack.enter_context(contextlib.closing(RunnerProcess("stock", path=str(path))))
            peer.run([np.arange(args.token)[None], np.arange(args.token)], METHOD)
            peers[context] = peer
        # They take turns, and the first round warms up.
        rounds = [
            [time_token(peer, args.token - 1) for peer in peers.values()]
            for _ in range(1 + args.runs)
        ]
    medians = [
        [statistics.median(each) for each in zip(*samples, strict=True)]
        for samples in zip(*rounds[1:], strict=True)
    ]
    for context, (seconds, busy) in zip(peers, medians, strict=True):
        print(
            f"context {context}: {seconds * 1e3:.0f} ms, {seconds / medians[0][0]:.2f}x; "
            f"{busy * 1e3:.0f} ms of the processor, {busy / medians[0][1]:.2f}x"
        )


if __name__ == "__main__":
    main()
