"""What a six-layer BERT pays for lengths that it has not seen, beside another checkout of vkpte.

    python benchmarks/new_lengths.py ../older-checkout

The two take turns, each run in a new process. A length's cost is the calling thread's processor
time, which leaves out the device's work. The first round only fills the driver's shader cache.
"""

import argparse
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

LENGTHS = range(2, 130)


def export(path: Path) -> None:
    import torch
    import transformers

    import vulkan_backend

    shape = {"hidden_size": 384, "num_attention_heads": 12, "intermediate_size": 1536}
    model = transformers.BertModel(transformers.BertConfig(num_hidden_layers=6, **shape)).eval()
    ids, length = torch.ones(1, 16, dtype=torch.int64), {1: torch.export.Dim("n", max=512)}
    vulkan_backend.export(model, (ids, ids.clone()), path, dynamic_shapes=(length, length))


def measure(path: str) -> dict[str, float]:
    started = time.perf_counter()
    import numpy as np

    import runtime_shim

    program = runtime_shim.load(path)

    def run(length: int) -> tuple[float, float]:
        ids = np.ones((1, length), np.int64)
        wall, own = time.perf_counter(), time.thread_time()
        program.run(ids, ids)
        return time.perf_counter() - wall, time.thread_time() - own

    run(32)
    first = time.perf_counter() - started
    warm = statistics.median(run(32)[0] for _ in range(15))
    unseen = random.Random(0).sample([n for n in LENGTHS if n != 32], len(LENGTHS) - 1)
    costs = [run(length)[1] for length in unseen]
    status = dict(line.split(":") for line in Path("/proc/self/status").read_text().splitlines())
    return {
        "first answer, ms": 1e3 * first,
        "warm run, ms": 1e3 * warm,
        "median new length, ms": 1e3 * statistics.median(costs),
        f"all {len(costs)} new lengths, ms": 1e3 * sum(costs),
        "peak RSS, MiB": int(status["VmHWM"].split()[0]) / 1024,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("baseline", type=Path)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    roots = Path(__file__).parents[1], arguments.baseline.resolve()
    code = "import json, runpy, sys; m = runpy.run_path(sys.argv[1]); "
    with tempfile.TemporaryDirectory() as folder:

        def call(root: Path, statement: str) -> bytes:
            command = sys.executable, "-c", code + statement, Path(__file__).resolve(), "bert.pte"
            environment = os.environ | {"PYTHONPATH": str(root)}
            return subprocess.check_output(command, cwd=folder, env=environment)

        call(roots[1], "m['export'](sys.argv[2])")  # Both read the older one's file.
        statement = "print(json.dumps(m['measure'](sys.argv[2])))"
        rounds = [
            [json.loads(call(root, statement)) for root in roots]
            for _ in range(arguments.rounds + 1)
        ][1:]
    print(f"{'':28}{'this':>10}{'baseline':>10}{'ratio':>8}")
    for name in rounds[0][0]:
        new, old = (statistics.median(each[side][name] for each in rounds) for side in (0, 1))
        print(f"{name:28}{new:10.1f}{old:10.1f}{new / old:8.2f}")


if __name__ == "__main__":
    main()
