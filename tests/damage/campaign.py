"""Load and run damaged files: `python -m tests.damage.campaign [COUNT] [--table] [--first N]`.

A mutant is a function of its number. Half are loaded with the digest on, and must then be refused
or answer exactly as the whole file does. All must end soon, in an answer or a VkpteError.
A sample with flags in place of calls goes through the command line, as text, picture or sound, and
a saved conversation goes on. They run in a child process, so a crash or a hang is a finding too.
"""

import argparse
import contextlib
import faulthandler
import functools
import io
import json
import random
import subprocess
import sys
import tempfile
import traceback
from collections import Counter
from pathlib import Path

import numpy as np

import runtime_shim
from runtime_shim.player.device.instance import validation_messages
from serialization import VkpteError
from tests.compatibility.samples import (
    RELEASES,
    Call,
    flags_of,
    load_calls,
    load_record,
    resume,
    save_calls,
)
from tests.damage.mutations import ConversationVictim, ModelVictim
from vkpte.cli import app

STORED = RELEASES.parent
PATIENCE_S = 60
GOOD = ("refused by its digest or a check", "unchanged", "refused unverified", "ran unverified")


def samples(folder=STORED):
    """The models that have calls or flags, and the saved conversations."""
    models = sorted(folder.rglob("*.pte"))
    usable = [p for p in models if p.with_suffix(".npz").exists() or "flags" in load_record(p)]
    return usable + sorted(folder.rglob("*.conversation"))


@contextlib.contextmanager
def _on_disk(path, content):
    """A scratch file, while the sample's folder is the current one."""
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(path.parent):
        (file := Path(scratch, path.name)).write_bytes(content)
        yield file


def printed(path, files, _):
    """The command line always verifies, so only a file that was written again gets past it."""
    command = "run" if path.parent.name == "answering" else "generate"
    with _on_disk(path, files[0]) as file, contextlib.redirect_stdout(io.StringIO()) as text:
        app([command, str(file), *flags_of(path, file.parent)], standalone_mode=False)
    return text.getvalue().replace(str(file.parent), "")


def resumed(path, files, _):
    with _on_disk(path, files[0]) as file:
        return resume(path, file).tokens


def answers(calls, files, verify):
    with runtime_shim.load(files[0], data=files[1:], verify=verify) as program:
        outputs = [program.run(*call.inputs, method=call.method) for call in calls]
        arrays = [(each.shape, each.dtype, each.tobytes()) for own in outputs for each in own]
        return arrays, dict(program.objects)


@functools.cache
def _sample(path):
    if path.suffix == ".conversation":
        victim, use = ConversationVictim(path), functools.partial(resumed, path)
    elif "flags" in load_record(path):
        victim, use = ModelVictim(path), functools.partial(printed, path)
    else:
        victim, use = ModelVictim(path), functools.partial(answers, load_calls(path))
    return victim, use


def try_mutant(number, paths):
    """What became of it, and what it was."""
    generator = random.Random(number)
    victim, use = _sample(path := generator.choice(paths))
    verify = number % 2 == 0 and victim.sealed
    groups = [victim.accidents()] if verify else [victim.rewrites()]
    if not verify and use.func is answers:  # Only `load` can be told not to verify.
        groups.insert(0, victim.accidents())
    mutation = generator.choice(generator.choice(groups))
    what = f"{path.relative_to(path.parents[1])}, {mutation.__name__}"
    files = mutation(generator)
    try:
        answer = use(files, verify)
    except VkpteError:
        outcome = GOOD[0 if verify else 2]
    except Exception:
        return "another kind of error", f"{what}\n{traceback.format_exc(-3)}"
    else:
        outcome = GOOD[1 if verify else 3]
        # A scatter adds floats in no fixed order, so the whole file may have several answers.
        if verify and answer not in (use(victim.files, True) for _ in range(100)):
            outcome = "a wrong answer"
    if validation_messages:
        outcome, what = "a misuse of Vulkan", f"{what}\n{validation_messages[0]}"
        validation_messages.clear()
    return outcome, what


def run(numbers, folder=STORED):
    """The count of each outcome, and a line for each finding."""
    counts, findings, number = Counter(), [], numbers.start
    while number < numbers.stop:
        command = [sys.executable, "-m", __spec__.name, str(numbers.stop - number)]
        command += ["--first", str(number), "--child", str(folder)]
        child = subprocess.run(command, capture_output=True, text=True, cwd=RELEASES.parents[2])
        results = [json.loads(line) for line in child.stdout.splitlines()]
        if child.returncode:
            results.append(["a crash or a hang", child.stderr[:1500]])
        for outcome, what in results:
            counts[outcome] += 1
            if outcome not in GOOD:
                findings.append(f"mutant {number}: {outcome}: {what}")
            number += 1
    return counts, findings


def write_table_samples(folder):
    """Every case of the operator table, so that each operator's arguments get damaged."""
    import vulkan_backend
    from tests.harness import Function
    from tests.operators.cases import CASES

    folder.mkdir(parents=True, exist_ok=True)
    for name, case in CASES.items():
        if "bfloat16" in str(case.inputs) or (path := folder / f"{name}.pte").exists():
            continue  # An .npz cannot hold bfloat16.
        vulkan_backend.export(Function(case.function, case.weights), case.inputs, path)
        save_calls(path, [Call("forward", [np.asarray(x) for x in case.inputs], [])])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("count", type=int, nargs="?", default=10_000)
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--table", action="store_true", help="damage the operator table's files")
    parser.add_argument("--folder", type=Path, default=STORED, help="damage the samples in it")
    parser.add_argument("--keep", type=Path, help="keeps the table's files between runs")
    parser.add_argument("--child", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    numbers = range(args.first, args.first + args.count)
    if args.child:
        paths = samples(args.child)
        faulthandler.enable()
        for number in numbers:
            faulthandler.dump_traceback_later(PATIENCE_S, exit=True)
            print(json.dumps(try_mutant(number, paths)), flush=True)
        return
    with tempfile.TemporaryDirectory() as scratch:
        folder = (args.keep or Path(scratch)) if args.table else args.folder.resolve()
        if args.table:
            write_table_samples(folder)
        counts, findings = run(numbers, folder)
    print(*findings, *(f"{count:7} {outcome}" for outcome, count in counts.items()), sep="\n")
    sys.exit(bool(findings))


if __name__ == "__main__":
    main()
