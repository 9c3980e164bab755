"""`vkpte run`."""

import dataclasses
import itertools
import time
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

import runtime_shim
from runtime_shim import debugging
from serialization import InputError
from vkpte.cli.options import (
    Data,
    Device,
    Exact,
    Inputs,
    Json,
    MemoryBudget,
    MemoryLimit,
    Method,
    Pte,
    Verify,
    check_writable,
    parse_limit,
)
from vkpte.files.arrays import check_destination, read_arguments, write_arrays
from vkpte.output import note, print_json, print_table, progress, say, size_text, warnings_as_notes

_PREVIEW = 5


@warnings_as_notes()
def run(
    file: Pte,
    inputs: Inputs = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="Write the outputs to this .npz or .npy.")
    ] = None,
    method: Method = "forward",
    data: Data = None,
    device: Device = None,
    memory_budget: MemoryBudget = None,
    capture: Annotated[
        Path | None, typer.Option(help="Save every call's results here, for `vkpte compare`.")
    ] = None,
    verify: Verify = True,
    as_json: Json = False,
    text: Annotated[list[str] | None, typer.Option(help="A text to answer. Repeatable.")] = None,
    text_pair: Annotated[
        list[str] | None, typer.Option(help="The second text of a pair. Repeatable.")
    ] = None,
    image: Annotated[list[Path] | None, typer.Option(help="An image file. Repeatable.")] = None,
    audio: Annotated[list[Path] | None, typer.Option(help="An audio file. Repeatable.")] = None,
    top_k: Annotated[int | None, typer.Option(help="Give only this many labels.")] = None,
    activation: Annotated[
        str | None, typer.Option(help="softmax, sigmoid or none, in place of the model's own.")
    ] = None,
    aggregation: Annotated[
        str | None, typer.Option(help="Join tokens into entities: simple, first, max or average.")
    ] = None,
    prompt_name: Annotated[
        str | None, typer.Option(help="The checkpoint's prompt to put before each text.")
    ] = None,
    max_tokens: Annotated[
        int | None, typer.Option(help="The most tokens that an encoder-decoder writes.")
    ] = None,
    language: Annotated[
        str | None, typer.Option(help="The speech's language, for Whisper. Default: detect it.")
    ] = None,
    memory_limit: MemoryLimit = "auto",
    etdump: Annotated[
        Path | None, typer.Option(help="Write each call's time here, for ExecuTorch's Inspector.")
    ] = None,
    debug_buffer: Annotated[
        Path | None, typer.Option(help="With --etdump, run unfused and write each result here.")
    ] = None,
    truncation: Annotated[
        bool | None,
        typer.Option(help="Cut a long text, or refuse it. Default: as the model's library does."),
    ] = None,
    exact: Exact = False,
) -> None:
    """Run a .pte file on a text, an image or audio, or on arrays from .npy or .npz files."""
    loading: dict[str, Any] = {
        "data": data or (),
        "device": device,
        "verify": verify,
        "memory_budget": memory_budget,
        "memory_limit": parse_limit(memory_limit),
        "exact": exact,
    }
    choices = {
        "top_k": top_k,
        "activation": activation,
        "aggregation": aggregation,
        "prompt_name": prompt_name,
        "max_tokens": max_tokens,
        "language": language,
        "truncation": truncation,
    }
    items = {"text": _texts(text or [], text_pair or []), "image": image, "audio": audio}
    if debug_buffer and not etdump:
        raise InputError("--debug-buffer needs --etdump")
    if given := {kind: list(values) for kind, values in items.items() if values}:
        for_arrays = {"--inputs": inputs, "--method": method != "forward", "--capture": capture}
        for_arrays["--etdump"] = etdump
        flags = [f"--{kind}" for kind in given] + [name for name in for_arrays if for_arrays[name]]
        if len(flags) > 1:
            raise InputError(f"{flags[0]} and {flags[1]} cannot be given together")
        check_writable([output], [file, *(data or ())])
        _answer(file, loading, *given.popitem(), choices, output, as_json)
        return
    for name in (name for name, value in choices.items() if value is not None):
        raise InputError(f"--{name.replace('_', '-')} needs --text, --image or --audio")

    # The inputs are read first, so --output may replace one.
    check_writable([output], [file, *(data or ())])
    taken = [file, *(data or ()), *(inputs or ()), *filter(None, [output])]
    check_writable([capture, etdump, debug_buffer], taken)
    with runtime_shim.load(file, **loading) as program:
        signature = program.signature(method)
        if not inputs and (kind := _kind_taken(program, file)):
            raise InputError(
                f"{file} has nothing to run on; give --{kind}, or arrays with --inputs"
            )
        arguments = read_arguments(program, method, inputs or [], file)
        if output:
            check_destination(output, len(signature.outputs))
        # A method may write to its inputs.
        originals = [np.array(argument) for argument in arguments] if capture else []
        started = time.perf_counter()
        with progress(f"Running {file.name}"):
            if etdump:
                recorder = debugging.ETDumpRecorder(program, None if debug_buffer else 0)
                results = recorder.run(arguments, method)
            else:
                results = program.run(*arguments, method=method)
        seconds = time.perf_counter() - started
        if etdump:
            recorder.write(etdump, debug_buffer)
        chosen, stats = program.device, program.stats
        if capture:
            with progress(f"Capturing to {capture}"):
                debugging.capture(program, originals, capture, method=method)
    outputs = {spec.name: array for spec, array in zip(signature.outputs, results, strict=True)}
    if output:
        write_arrays(output, outputs)

    if as_json:
        print_json(
            {
                "device": dataclasses.asdict(chosen) if chosen else None,
                "seconds": seconds,
                "stats": dataclasses.asdict(stats),
                "outputs": [
                    {"name": name, "dtype": a.dtype.name, "shape": a.shape, "first": _first(a)}
                    for name, a in outputs.items()
                ],
            }
        )
        return
    if chosen and chosen.kind == "software":
        note(f"{chosen.name} is a software device; a GPU is much faster")
    print_table(
        ["Output", "Type", "First values"],
        [(name, f"{a.dtype.name}{list(a.shape)}", _preview(a)) for name, a in outputs.items()],
    )
    say(
        f"{seconds:.2f} s on {chosen.name if chosen else 'the CPU'}, loading included; "
        f"{size_text(stats.peak_device_bytes)} of device memory"
    )


def _kind_taken(program: runtime_shim.Program, file: Path) -> str | None:
    from vkpte.tasks.record import TAKES, TASK, TaskRecord

    if TASK not in program.objects:
        return None
    return TAKES.get(TaskRecord.from_bytes(program.objects[TASK], str(file)).name)


def _texts(texts: list[str], pairs: list[str]) -> list[Any]:
    """One text is paired with each second text, as a query is with its passages."""
    if not pairs:
        return texts
    if len(texts) not in (1, len(pairs)):
        raise InputError(
            f"there are {len(texts)} of --text and {len(pairs)} of --text-pair; give one --text, "
            "or one for each --text-pair"
        )
    return list(zip(itertools.cycle(texts), pairs))


def _answer(
    file: Path,
    loading: dict[str, Any],
    kind: str,
    items: list[Any],
    choices: dict[str, Any],
    output: Path | None,
    as_json: bool,
) -> None:
    from vkpte.cli.answers import print_answers
    from vkpte.tasks import TaskPipeline
    from vkpte.tasks.record import EMBEDDING

    with TaskPipeline(file, **loading) as pipeline:
        if kind != pipeline.takes:
            raise InputError(
                f"{file} is for {pipeline.task}; give --{pipeline.takes}, not --{kind}"
            )
        if output and pipeline.task != EMBEDDING:
            raise InputError(f"--output writes embeddings, and {file} gives none; use --json")
        if output:
            check_destination(output, 1)
        with progress(f"Running {file.name}"):
            answers = pipeline(items, **choices)
    if output:
        write_arrays(output, {EMBEDDING: np.stack([answer[EMBEDDING] for answer in answers])})
    if not as_json:
        print_answers(items, answers, is_cut=choices["top_k"] is not None)
        return
    if EMBEDDING in answers[0]:
        answers = [{EMBEDDING: answer[EMBEDDING].tolist()} for answer in answers]
    print_json(answers if len(answers) > 1 else answers[0])


def _first(array: np.ndarray) -> list[Any]:
    """JSON has no infinity or NaN, so those are text."""
    return [
        str(value) if isinstance(value, float) and not np.isfinite(value) else value
        for value in array.flat[:_PREVIEW].tolist()
    ]


def _preview(array: np.ndarray) -> str:
    values = [f"{value:.5g}" if isinstance(value, float) else str(value) for value in _first(array)]
    return " ".join(values + ["..."] * (array.size > _PREVIEW))
