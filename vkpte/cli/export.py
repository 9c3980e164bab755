"""`vkpte export`."""

import contextlib
import dataclasses
import os
import secrets
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from serialization import ByteRange, ExportError, InputError, VkpteError
from serialization.io.atomic import write_errors
from serialization.pte.file_set import replacing
from vkpte.checking.verdict import Verdict
from vkpte.cli.export_jobs import Job, load_cached, load_plain, note_no_cache, open_source
from vkpte.cli.options import Exact, Inputs, Json, Revision, ShardSize, TrustCode
from vkpte.files.arrays import read_inputs, split_item
from vkpte.files.calibration_data import read_calibration_data
from vkpte.files.overwriting import check_kind, check_weights_kept, is_among
from vkpte.files.weight_files import open_weights
from vkpte.output import print_json, progress, say

if TYPE_CHECKING:
    from vkpte.checking.check import Check
    from vkpte.sources.pretrained import Checkpoint
    from vulkan_backend import ExportReport


def export(
    source: Annotated[str, typer.Argument(help="A Hugging Face name or folder, or a .pt2 file.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="The .pte file to write.")],
    inputs: Inputs = None,
    batch: Annotated[int | None, typer.Option(help="Batch size of the sample.")] = None,
    length: Annotated[int | None, typer.Option(help="Its length, in tokens or samples.")] = None,
    max_batch: Annotated[int | None, typer.Option(help="Allow any batch up to this.")] = None,
    max_length: Annotated[int | None, typer.Option(help="Allow any length up to this.")] = None,
    precision: Annotated[str, typer.Option(help="fp32, or fp16 for half storage.")] = "fp32",
    quantize: Annotated[
        str | None,
        typer.Option(help="int8 or int4, for linear layers, embeddings and convolutions."),
    ] = None,
    group_size: Annotated[
        int | None, typer.Option(help="How many int4 weights share a scale. Default: 32.")
    ] = None,
    target: Annotated[
        str, typer.Option(help="shim, or stock for a file that ExecuTorch's C++ runtime runs too.")
    ] = "shim",
    fast_math: Annotated[
        bool, typer.Option("--fast-math", help="With --target stock, allow its inexact kernels.")
    ] = False,
    max_context: Annotated[
        int | None, typer.Option(help="Tokens in a language model's cache. Default: up to 2048.")
    ] = None,
    cache: Annotated[bool, typer.Option(help="Give a language model a key-value cache.")] = True,
    weights: Annotated[Path | None, typer.Option(help="Put the weights in this .ptd.")] = None,
    shard_size: ShardSize = None,
    objects: Annotated[
        list[str] | None,
        typer.Option("--object", metavar="NAME=FILE", help="Store a file by name. Repeatable."),
    ] = None,
    debug_info: Annotated[
        bool, typer.Option(help="Store each call's module and source line, for `vkpte compare`.")
    ] = True,
    as_json: Json = False,
    check: Annotated[
        bool, typer.Option(help="Run the file against the model, and keep it only if they agree.")
    ] = True,
    cache_precision: Annotated[
        str | None, typer.Option(help="fp32 or fp16. Default: fp16 if the weights are quantised.")
    ] = None,
    lora_rank: Annotated[
        int | None, typer.Option(min=1, help="Leave room for LoRA adapters up to this rank.")
    ] = None,
    bits: Annotated[
        float | None, typer.Option(help="Quantise to this many bits a weight, from 3.5 to 8.5.")
    ] = None,
    calibrate: Annotated[
        bool,
        typer.Option("--calibrate", help="Round better, on a text that the model writes itself."),
    ] = False,
    calibration_data: Annotated[
        Path | None, typer.Option(help="Calibrate on this text, or these .npy or .npz samples.")
    ] = None,
    llm_runner: Annotated[
        bool,
        typer.Option("--llm-runner", help="Write the methods that ExecuTorch's LLM runner calls."),
    ] = False,
    drop_setting: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="Leave out this generation setting. Repeatable."),
    ] = None,
    revision: Revision = None,
    trust_code: TrustCode = False,
    exact: Exact = False,
    vision: Annotated[bool, typer.Option(help="Keep a chat model's vision tower.")] = True,
    max_predicted_size: Annotated[
        int | None,
        typer.Option(min=2, help="Bound a length that the model predicts. Default: 4096."),
    ] = None,
) -> None:
    """Export a model to a .pte file, and check the file against the model."""
    # Loading a model takes a while, so the cheap mistakes are caught first.
    positional, named = read_inputs(inputs or [])
    if positional and named:
        raise InputError("give the example inputs all by position or all by name")
    if inputs and not (positional or named):
        raise InputError(f"{inputs[0]} holds no arrays")
    object_files = _object_files(objects or [])
    sources = _sources(
        source, inputs or [], [*object_files.values(), *filter(None, [calibration_data])]
    )
    _check_output(output, ".pte", sources)
    if weights:
        _check_output(weights, ".ptd", sources)
    stored = {name: _read(path) for name, path in object_files.items()}
    calibrate |= calibration_data is not None
    if calibrate and quantize is None and bits is None:
        raise InputError("calibration improves quantised weights; add --quantize or --bits")
    data = read_calibration_data(calibration_data) if calibration_data else None

    shapes: dict[str, Any] = {
        "inputs": named or positional or None,
        "batch": batch,
        "length": length,
        "max_batch": max_batch,
        "max_length": max_length,
    }
    plain = ["--no-cache"] * (not cache)
    plain += [f"--{name.replace('_', '-')}" for name, value in shapes.items() if value is not None]
    # With any of these, a model that cannot have a cache is an error.
    for_cache = {
        "max-context": max_context,
        "cache-precision": cache_precision,
        "lora-rank": lora_rank,
        "drop-setting": drop_setting or None,
        "llm-runner": llm_runner or None,
    }
    needs_cache = next((f"--{name}" for name, value in for_cache.items() if value is not None), "")
    if plain and needs_cache:
        raise InputError(f"{needs_cache} needs a cache, and {plain[0]} exports without one")
    options: dict[str, Any] = {
        "precision": precision,
        "quantize": quantize,
        "group_size": group_size,
        "target": target,
        "fast_math": fast_math,
        "debug_info": debug_info,
        "cache_precision": cache_precision,
        "bits": bits,
        "exact": exact,
    }
    with progress(f"Loading {source}"):
        from vkpte.checking.check import Check
        from vulkan_backend.options import Options

        chosen = Options(**options)
        checkpoint, job = open_source(source, revision, trust_code, output.parent), None
        if checkpoint is None:
            if needs_cache:
                raise InputError(
                    f"{needs_cache} needs a model that generates, and {source} is none"
                )
            shapes |= {"revision": revision, "trust_code": trust_code}
        elif not plain:
            job = load_cached(
                checkpoint, max_context, stored, chosen, needs_cache, llm_runner, vision
            )
        is_cached = job is not None
        job = job or load_plain(checkpoint or source, shapes, target)

    with _hidden_folders(output, weights or output) as hidden, _advice_for(checkpoint):
        places = {"path": output.parent / hidden / output.name}
        places |= {"weights": weights.parent / hidden / weights.name} if weights else {}
        options |= {**places, "shard_bytes": shard_size, "objects": stored}
        options |= {"lora_rank": lora_rank} if lora_rank else {}
        options |= {"drop_settings": drop_setting} if drop_setting else {}
        options |= {"max_predicted_size": max_predicted_size} if max_predicted_size else {}

        def attempt(job: Job) -> tuple["Check | None", "ExportReport"]:
            samples = job.calibration(data) if calibrate else None
            try:
                with progress(f"Exporting to {output}") as advance:
                    pending = Check(job.reference(), chosen, calibrate) if check else None
                    samples = samples and dataclasses.replace(samples, progress=advance)
                    stages = {"calibration": samples, "on_stage": advance.start}
                    return pending, job.write(**options, **stages)
            except ExportError as error:
                if job.fallback is None:
                    raise
                return attempt(job.fallback(error))

        try:
            pending, report = attempt(job)
        except ExportError as error:
            if not is_cached or needs_cache:
                raise
            note_no_cache(source, error)
            pending, report = attempt(load_plain(checkpoint or source, shapes, target))
        del job  # The check frees the model before it loads the file.
        data_files = {file.parents[1] / file.name: file for file in report.data_files}
        for final, staged in data_files.items():
            # The shards' names are known only now.
            _check_output(final, ".ptd", sources)
            with open_weights(staged) as content:
                check_weights_kept(final, content, (), output)
        verdict = Verdict(reason="--no-check was given")
        if pending:
            with progress(f"Checking {output}"):
                verdict = _run_check(pending, report, output)
        with replacing(output, data_files) as group:
            for final, staged in (*data_files.items(), (output, report.path)):
                group.adopt(staged, final)

    cost = (pending and pending.cost) or report.cost
    report = dataclasses.replace(report, path=output, data_files=tuple(data_files), cost=cost)
    if verdict.reason:
        verdict = Verdict(reason=verdict.reason.replace(hidden + os.sep, ""))
    if as_json:
        print_json(dataclasses.asdict(report) | {"check": dataclasses.asdict(verdict)})
        return
    for line in (*str(report).splitlines(), f"  {verdict}"):
        say(line)


@contextlib.contextmanager
def _hidden_folders(*targets: Path) -> Iterator[str]:
    """The name of a folder beside each target, where new files wait until they are checked."""
    name = f".vkpte-{secrets.token_hex(4)}.tmp"
    try:
        for target in targets:
            with write_errors(target):
                target.with_name(name).mkdir(0o700, exist_ok=True)
        yield name
    except VkpteError as error:
        error.args = (str(error).replace(name + os.sep, ""),)
        raise
    finally:
        for target in targets:
            shutil.rmtree(target.with_name(name), ignore_errors=True)


@contextlib.contextmanager
def _advice_for(checkpoint: "Checkpoint | None") -> Iterator[None]:
    """A library's quantised layers may hold anything, and the original's are plain."""
    from vkpte.sources.pretrained.checkpoint import USE_THE_ORIGINAL

    try:
        yield
    except ExportError as error:
        if not (method := checkpoint and checkpoint.quantisation):
            raise
        raise ExportError(
            f"{error}; its weights are quantised with {method}, so {USE_THE_ORIGINAL}"
        ) from error


def _run_check(pending: "Check", report: "ExportReport", output: Path) -> Verdict:
    try:
        return pending.run(report.path, list(report.data_files))
    except ExportError as error:
        raise ExportError(
            f"{output} is not written, because it does not agree with the model: {error}; "
            "--no-check writes it, and `vkpte compare` then finds the layer"
        ) from error


def _object_files(items: list[str]) -> dict[str, Path]:
    files: dict[str, Path] = {}
    for item in items:
        name, _, path = item.partition("=")
        if not (name and path):
            raise InputError(f"--object is {item!r}; give NAME=FILE")
        if name in files:
            raise InputError(f"--object gives {name!r} twice")
        files[name] = Path(path)
    return files


def _read(path: Path) -> bytes:
    with contextlib.closing(ByteRange.open(path)) as file:
        return file.read()


def _sources(source: str, inputs: list[str], objects: Iterable[Path]) -> list[Path]:
    """Every file that is read. An earlier export may lie in the checkpoint's folder."""
    held = Path(source).glob("*") if os.path.isdir(source) else ()
    files = [file for file in held if file.suffix not in (".pte", ".ptd")]
    return [Path(source), *files, *(Path(split_item(item)[1]) for item in inputs), *objects]


def _check_output(path: Path, kind: str, sources: list[Path]) -> None:
    check_kind(path, kind)
    if is_among(path, sources):
        raise InputError(f"{path} is one of this export's inputs; choose another name")
