"""Runs `vkpte doctor`, a language model and a ResNet, and says whether each is right and how fast.

Where cmake and a C compiler are at hand, it also builds the C player and runs both models on that.

This is the entry point of the bundle that make_field_check.py writes. It needs only Python and a
Vulkan driver, and leaves nothing behind. The exit status is 0 only if every part is right.
"""

import argparse
import contextlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

TOTAL_SECONDS = 570
TOLERANCE = 1e-3
_TIMING_SECONDS = 5

Outcome = dict[str, Any]


def _error(got: Any, expected: Any) -> float:
    return float(abs(got - expected).max() / abs(expected).max())


def _median_seconds(action: Callable[[], object]) -> float:
    """Of up to nine calls; fewer if they are slow."""
    times: list[float] = []
    while len(times) < 9 and sum(times) < _TIMING_SECONDS:
        started = time.perf_counter()
        action()
        times.append(time.perf_counter() - started)
    return statistics.median(times)


def _verdict(errors: list[float]) -> Outcome:
    wrong = [error for error in errors if not error <= TOLERANCE]
    return {"right": not wrong, "error": f"{max(wrong or errors):.1e}"}


def language_model(folder: Path) -> Outcome:
    """The prompt at once, and then each further token by itself, against eager's logits."""
    import numpy as np

    import runtime_shim
    from runtime_shim.generation.decoder import Decoder

    known = np.load(folder / "language.npz")
    ids, logits = known["ids"].tolist(), known["logits"]
    prompt, rest = ids[: len(ids) - len(logits) + 1], ids[len(ids) - len(logits) + 1 :]
    with runtime_shim.load(folder / "language.pte") as program:
        decoder = Decoder(program, "language.pte")
        answers = [decoder.feed(tokens) for tokens in (prompt, *([token] for token in rest))]

        def prefill() -> None:
            Decoder(program, "language.pte").feed(prompt)

        def decode() -> None:
            decoder.rewind([*prompt, rest[0]])
            for token in rest:
                decoder.feed([token])

        return _verdict(list(map(_error, answers, logits))) | {
            "prefill_tokens_per_second": round(len(prompt) / _median_seconds(prefill), 1),
            "decode_tokens_per_second": round(len(rest) / _median_seconds(decode), 1),
        }


def resnet(folder: Path) -> Outcome:
    import numpy as np

    import runtime_shim

    known = np.load(folder / "resnet.npz")
    pixels = known["pixels"]
    with runtime_shim.load(folder / "resnet.pte") as program:
        verdict = _verdict([_error(program.run(pixels)[0], known["logits"])])
        return verdict | {"ms": round(1e3 * _median_seconds(lambda: program.run(pixels)), 2)}


def c_player(folder: Path) -> Outcome:
    """Both models again. A machine that cannot build the player is not wrong."""
    from serialization import UnsupportedError
    from vkpte.bench.c_player import build

    try:
        worker = build()
    except UnsupportedError as error:
        return {"right": True, "left_out": str(error)}
    errors, speeds = _language_model_in_c(folder, worker)
    error, speed = _resnet_in_c(folder, worker)
    return _verdict([*errors, error]) | speeds | speed


def _start_in_c(model: Path, worker: Path, method: str) -> Any:
    from vkpte.bench.c_player import Process, compile_for

    (player := Process(compile_for(worker, model, model.with_suffix(".plan"), method, None))).open()
    return contextlib.closing(player)


def _language_model_in_c(folder: Path, worker: Path) -> tuple[list[float], Outcome]:
    import numpy as np

    import runtime_shim
    from serialization.extras.generation import METHOD
    from vkpte.bench.c_player import decode_calls

    known = np.load(folder / "language.npz")
    ids, logits = known["ids"].tolist(), known["logits"]
    length = len(ids) - len(logits) + 1
    with runtime_shim.load(folder / "language.pte") as program:
        prompt = decode_calls(program, ids[:length], 0)
        steps = [decode_calls(program, [ids[at]], at)[0] for at in range(length, len(ids))]
    with _start_in_c(folder / "language.pte", worker, METHOD) as player:
        answers = [
            outputs[0][0] for _, outputs in (player.run_all(prompt), *map(player.run, steps))
        ]
        prefill = _median_seconds(lambda: player.run_all(prompt))
        decode = _median_seconds(lambda: player.run_all(steps))
    return list(map(_error, answers, logits)), {
        "prefill_tokens_per_second": round(length / prefill, 1),
        "decode_tokens_per_second": round(len(steps) / decode, 1),
    }


def _resnet_in_c(folder: Path, worker: Path) -> tuple[float, Outcome]:
    import numpy as np

    known = np.load(folder / "resnet.npz")
    inputs = [known["pixels"]]
    with _start_in_c(folder / "resnet.pte", worker, "forward") as player:
        error = _error(player.run(inputs)[1][0], known["logits"])
        seconds = _median_seconds(lambda: player.run(inputs))
    return error, {"resnet_ms": round(1e3 * seconds, 2), "profile": player.profile}


MODELS = {"language_model": language_model, "resnet": resnet, "c_player": c_player}


def _run_part(arguments: list[str], environment: dict[str, str], seconds: float) -> Outcome:
    """Each part has a process of its own, so that a driver's crash or hang spoils no other."""
    started = time.perf_counter()
    # -S hides whatever is installed on the machine, and -P the current folder.
    command = [sys.executable, "-S", "-P", *arguments]
    try:
        done = subprocess.run(
            command, env=environment, stdout=subprocess.PIPE, encoding="utf-8", timeout=seconds
        )
        outcome = {"right": done.returncode == 0, "status": done.returncode, "text": done.stdout}
    except subprocess.TimeoutExpired:
        outcome = {"right": False, "status": "out of time", "text": ""}
    return outcome | {"seconds": round(time.perf_counter() - started, 1)}


def _run_all(folder: Path, options: argparse.Namespace, deadline: float) -> dict[str, Outcome]:
    environment = os.environ | {
        "PYTHONPATH": str(folder / "packages"),
        "PYTHONIOENCODING": "utf-8",
        "VKPTE_CACHE": str(folder / "cache"),
    }
    if options.device:
        environment["VKPTE_DEVICE"] = options.device
    only = [f"--only={family}" for family in options.only]
    parts = {"doctor": ["-m", "vkpte", "doctor", *only, *["--json"] * options.json]}
    parts |= {name: [str(folder / "__main__.py"), "--model", name] for name in MODELS}
    outcomes = {}
    for name, arguments in parts.items():
        # Each of the later parts is left at least a sixth of the time.
        reserved = (len(parts) - len(outcomes) - 1) * TOTAL_SECONDS / 6
        outcome = _run_part(arguments, environment, deadline - reserved - time.monotonic())
        text = outcome.pop("text")
        if name in MODELS and outcome["status"] == 0:
            outcome |= json.loads(text.splitlines()[-1])
        elif options.json:
            outcome["report"] = json.loads(text) if text.startswith("{") else text
        else:
            print(text)
        outcomes[name] = outcome
        if not options.json:
            facts = ", ".join(f"{key} {value}" for key, value in outcome.items() if key != "right")
            verdict = "right" if outcome["right"] else "WRONG"
            print(f"{name}: {'not run' if 'left_out' in outcome else verdict}; {facts}", flush=True)
    return outcomes


def main() -> None:
    deadline, bundle = time.monotonic() + TOTAL_SECONDS, Path(__file__).parent
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", help="an index or part of a name")
    parser.add_argument("--only", action="append", default=[], help="as for `vkpte doctor`")
    parser.add_argument("--json", action="store_true", help="print the result as JSON")
    parser.add_argument("--model", choices=MODELS, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.model:
        print(json.dumps(MODELS[options.model](bundle)))
        return
    if not zipfile.is_zipfile(bundle):
        sys.exit("error: run the bundle that scripts/make_field_check.py writes, not this file")
    sys.stdout.reconfigure(errors="replace")
    with tempfile.TemporaryDirectory() as folder, zipfile.ZipFile(bundle) as archive:
        wanted, found = archive.read("python").decode(), "{}.{}".format(*sys.version_info)
        if wanted != found:
            sys.exit(f"error: this is for Python {wanted}; make it with --python-version {found}")
        archive.extractall(folder)
        outcomes = _run_all(Path(folder), options, deadline)
    if options.json:
        print(json.dumps(outcomes, indent=2))
    sys.exit(not all(outcome["right"] for outcome in outcomes.values()))


if __name__ == "__main__":
    main()
