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
from serialization.io.atomic import check_target
from vkpte.cli.answers import as_plain, output_table, print_answers, summaries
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
from vkpte.files.arrays import check_destination, read_arguments, write_arrays, write_wav
from vkpte.output import note, print_json, print_table, progress, say, size_text, warnings_as_notes

_WAVEFORM = "waveform"


@warnings_as_notes()
def run(
    file: Pte,
    inputs: Inputs = None,
    output: Annotated[
        Path | None,
        typer.Option(
            "--output",
            "-o",
            help="Write arrays to .npz or .npy, a drawing to .png, speech to .wav.",
        ),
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
    threshold: Annotated[
        float | None, typer.Option(help="The score that an object must pass. Default: 0.5.")
    ] = None,
    label: Annotated[
        list[str] | None, typer.Option(help="A text to score for the image. Repeatable.")
    ] = None,
    template: Annotated[
        str | None, typer.Option(help="The sentence in which each label takes the place of {}.")
    ] = None,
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
        "threshold": threshold,
        "labels": label or None,
        "template": template,
    }
    items = {"text": _texts(text or [], text_pair or []), "image": image, "audio": audio}
    if debug_buffer and not etdump:
        raise InputError("--debug-buffer needs --etdump")
    if given := {kind: list(values) for kind, values in items.items() if values}:
        for_arrays = {"--inputs": inputs, "--method": method != "forward", "--capture": capture}
        for_arrays["--etdump"] = etdump
        for flag in (flag for flag in for_arrays if for_arrays[flag]):
            raise InputError(f"--{next(iter(given))} and {flag} cannot be given together")
        check_writable([output], [file, *(data or ()), *(image or ())])
        _answer(file, loading, given, choices, output, as_json)
        return
    for name in (name for name, value in choices.items() if value is not None):
        flag = "label" if name == "labels" else name.replace("_", "-")
        raise InputError(f"--{flag} needs --text, --image or --audio")

    # The inputs are read first, so --output may replace one.
    check_writable([output], [file, *(data or ())])
    taken = [file, *(data or ()), *(inputs or ()), *filter(None, [output])]
    check_writable([capture, etdump, debug_buffer], taken)
    with runtime_shim.load(file, **loading) as program:
        signature = program.signature(method)
        if not inputs and (flags := _flags_taken(program, file)):
            raise InputError(f"{file} has nothing to run on; give {flags}, or arrays with --inputs")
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
                "outputs": summaries(outputs),
            }
        )
        return
    if chosen and chosen.kind == "software":
        note(f"{chosen.name} is a software device; a GPU is much faster")
    print_table(*output_table(outputs))
    say(
        f"{seconds:.2f} s on {chosen.name if chosen else 'the CPU'}, loading included; "
        f"{size_text(stats.peak_device_bytes)} of device memory"
    )


def _flags_taken(program: runtime_shim.Program, file: Path) -> str:
    from vkpte.tasks.record import TASK, TaskRecord

    if TASK not in program.objects:
        return ""
    task = TaskRecord.from_bytes(program.objects[TASK], str(file))
    return _flags(task.name, task.takes)


def _flags(task: str, kinds: tuple[str, ...]) -> str:
    return (" or " if task else " and ").join(f"--{kind}" for kind in kinds)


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
    given: dict[str, list[Any]],
    choices: dict[str, Any],
    output: Path | None,
    as_json: bool,
) -> None:
    from vkpte.tasks import TaskPipeline, drawing

    with TaskPipeline(file, **loading) as pipeline:
        task, kinds = pipeline.task, pipeline.kinds
        names, items = _items(file, task, kinds, given)
        draws = output is not None and output.suffix.lower() in drawing.FORMATS
        speaks = output is not None and output.suffix.lower() == ".wav"
        if output and speaks:
            rate = _waveform_rate(file, pipeline.program)
            check_target(output)
        elif output and draws:
            if task not in drawing.DRAWN:
                raise InputError(f"{output}: only objects, masks and depth can be drawn")
            if len(items) > 1:
                raise InputError(f"{output} shows one image, and {len(items)} are given")
            check_target(output)
        elif output:
            count = _count_arrays(file, pipeline, choices)
            check_destination(output, count)
        with progress(f"Running {file.name}"):
            answers = pipeline(items, **choices)
    if output and speaks:
        write_wav(output, np.concatenate([answer[_WAVEFORM].ravel() for answer in answers]), rate)
    elif output and draws:
        drawing.draw(items[0], answers[0], output)
    elif output:
        write_arrays(output, _stacked(answers, output))
    if not as_json:
        print_answers(names, answers, is_cut=choices["top_k"] is not None, has_task=bool(task))
        return
    plain = [as_plain(answer) if task else {"outputs": summaries(answer)} for answer in answers]
    print_json(plain if len(plain) > 1 else plain[0])


def _waveform_rate(file: Path, program: runtime_shim.Program) -> int:
    from vkpte.tasks.record import TASK, TaskRecord

    stored = program.objects.get(TASK)
    rate = stored and TaskRecord.from_bytes(stored, str(file)).waveform_rate
    if rate and any(spec.name == _WAVEFORM for spec in program.signature().outputs):
        return rate
    raise InputError(f"{file} gives no waveform to write as a .wav")


def _items(
    file: Path, task: str, kinds: tuple[str, ...], given: dict[str, list[Any]]
) -> tuple[list[Any], list[Any]]:
    """What to call each item in a table, and the items as the pipeline takes them."""
    extra = [f"--{kind}" for kind in given if kind not in kinds]
    if extra or (not task and len(given) < len(kinds)):
        purpose = f"is for {task}" if task else "has no task"
        others = f", not {extra[0]}" if extra else ""
        raise InputError(f"{file} {purpose}; give {_flags(task, kinds)}{others}")
    names = [item for items in given.values() for item in items]
    if len(kinds) == 1:
        return names, names
    if task:
        return names, [{kind: item} for kind, items in given.items() for item in items]
    if len(set(map(len, given.values()))) > 1:
        raise InputError(f"{file} needs as many of each of {_flags(task, kinds)}")
    rows = zip(*given.values(), strict=True)
    return given[kinds[0]], [dict(zip(given, row, strict=True)) for row in rows]


def _count_arrays(file: Path, pipeline: Any, choices: dict[str, Any]) -> int:
    from vkpte.tasks import record

    if not pipeline.task:
        return len(pipeline.program.signature().outputs)
    embeds = record.EMBEDDING, record.IMAGE_EMBEDDING, record.IMAGE_AND_TEXT
    if pipeline.task not in (*embeds, record.SEGMENTS, record.DEPTH) or choices["labels"]:
        remedy = "--json, or a .png" if pipeline.task == record.OBJECTS else "--json"
        raise InputError(
            f"--output writes embeddings and maps, and {file} gives none; use {remedy}"
        )
    return 1


def _stacked(answers: list[dict[str, Any]], output: Path) -> dict[str, np.ndarray]:
    """The answers' arrays, with a first axis for the items."""
    names = [
        name for name, value in answers[0].items() if isinstance(value, np.ndarray | np.generic)
    ]
    for name in (name for name in names if len({each[name].shape for each in answers}) > 1):
        raise InputError(f"{output} is not written: the items' {name!r} differ in size; give one")
    return {name: np.stack([each[name] for each in answers]) for name in names}
