"""What the sweeps over architectures share: the call of `vkpte export`, and the table."""

import argparse
import collections
import contextlib
import io
import json
import tempfile
import textwrap
from pathlib import Path

import torch
import transformers

from vkpte.cli import run_app


def export(*arguments):
    """What `vkpte export` reports, or None, and its notes or its error."""
    with (
        contextlib.redirect_stdout(io.StringIO()) as out,
        contextlib.redirect_stderr(io.StringIO()) as err,
        contextlib.suppress(SystemExit),
    ):
        run_app(["export", *map(str, arguments), "--json"])
    return json.loads(out.getvalue() or "null"), err.getvalue()


def main(description, names, verdict, dtype):
    """`verdict` takes a name, a folder and a dtype, and gives an outcome and its detail."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("names", nargs="*", default=list(names))
    parser.add_argument("--dtype", default=dtype, choices=["float32", "bfloat16"])
    options, groups = parser.parse_args(), collections.defaultdict(list)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    for name in options.names:
        with tempfile.TemporaryDirectory() as folder:
            outcome, detail = verdict(name, Path(folder), getattr(torch, options.dtype))
        groups[outcome].append(name)
        print(f"{name}: {outcome}: {textwrap.shorten(detail, 400)}", flush=True)
    print("\n| Outcome | Count | `model_type` |\n|---|---|---|")
    for outcome, group in sorted(groups.items(), key=lambda item: -len(item[1])):
        print(f"| {outcome[0].upper() + outcome[1:]} | {len(group)} | {', '.join(sorted(group))} |")
