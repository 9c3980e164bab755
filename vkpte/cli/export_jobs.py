"""What `vkpte export` makes of a source: how to write it, calibrate it and check it.

torch is imported only when a source is loaded, so that the command's own errors come at once.
"""

import dataclasses
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from serialization import ExportError, FileError, InputError
from serialization.extras.generation import TOKENIZER
from vkpte.files.calibration_data import CalibrationData
from vkpte.output import note, progress

if TYPE_CHECKING:
    from vkpte.causal.exporter import Cached
    from vkpte.checking.references import CheckReference
    from vkpte.sources import Source
    from vkpte.sources.pretrained import Checkpoint
    from vulkan_backend import Calibration, ExportReport
    from vulkan_backend.options import Options


class Job(NamedTuple):
    write: Callable[..., "ExportReport"]
    reference: Callable[[], "CheckReference"]
    calibration: Callable[[CalibrationData], "Calibration"]
    fallback: "Callable[[ExportError], Job] | None" = None
    """Makes a lesser job if this one cannot be written, and tells the user why."""


def open_source(
    source: str, revision: str | None, trust_code: bool, folder: Path
) -> "Checkpoint | None":
    """None if the source names a file."""
    from vkpte.sources.loader import open_checkpoint
    from vkpte.sources.pretrained.checkpoint import names_a_file

    return None if names_a_file(source) else open_checkpoint(source, revision, trust_code, folder)


def load_cached(
    checkpoint: "Checkpoint",
    context: int | None,
    stored: dict[str, bytes],
    options: "Options",
    needed_by: str,
    llm_runner: bool,
    vision: bool,
) -> Job | None:
    """None if the checkpoint is no model that generates, or if it cannot be given a cache."""
    from vkpte.sources.tasks.sentence_modules import is_embedder, static_folder, unapplied_modules

    is_model = static_folder(checkpoint) is None
    try:
        if is_model and checkpoint.causal_class and (needed_by or not is_embedder(checkpoint)):
            job, tokenizer = _load_causal(checkpoint, context, options, llm_runner, vision)
        elif llm_runner:
            raise InputError(f"--llm-runner needs a decoder-only model, and {checkpoint} is none")
        elif is_model and checkpoint.is_seq2seq:
            job, tokenizer = _load_seq2seq(checkpoint, context, options.target)
        elif not needed_by:
            return None
        else:
            raise InputError(f"{needed_by} needs a model that generates, and {checkpoint} is none")
    except ExportError as error:
        if needed_by:
            raise
        checkpoint.take_notes()  # Loading the plain model makes its own.
        note_no_cache(checkpoint.name, error)
        return None
    for line in (*checkpoint.take_notes(), *unapplied_modules(checkpoint)):
        note(line)
    if tokenizer is None and TOKENIZER not in stored:
        note(
            f"{checkpoint} has no usable tokenizer; to generate text, add --object {TOKENIZER}=FILE"
        )
    return job


def _load_causal(
    checkpoint: "Checkpoint",
    context: int | None,
    options: "Options",
    llm_runner: bool,
    vision: bool,
) -> tuple[Job, Any]:
    """A model that cannot be given images still generates from text."""
    from vkpte.causal.exporter import NO_IMAGES_IN_CPP, Cached
    from vkpte.sources.pretrained.checkpoint import towers_left_out, towers_of
    from vkpte.sources.pretrained.files import HubError
    from vkpte.sources.vision_steps import vision_steps

    def for_text(cause: object = None) -> tuple[Job, Any]:
        model = checkpoint.causal_model()
        cause = f": {str(cause).removeprefix(f'{checkpoint}: ')}" if cause else ""
        checkpoint.notes += [
            f"{checkpoint}: {n}{cause}" for n in towers_left_out(checkpoint.config)
        ]
        cached = Cached.of(model, context, options.target)
        tokenizer = checkpoint.generation_tokenizer()
        return _causal_job(model, cached, tokenizer, options, llm_runner), tokenizer

    def fallback(error: ExportError) -> Job:
        job, _ = for_text(error)
        for line in checkpoint.take_notes():
            note(line)
        return job

    if not (vision and "vision" in towers_of(checkpoint.config)):
        return for_text()
    if llm_runner or options.target == "stock":
        return for_text(NO_IMAGES_IN_CPP)
    try:
        processor = checkpoint.chat_processor()
        steps = vision_steps(processor, checkpoint.config)
        model = checkpoint.causal_model(whole=True)
        cached = Cached.of(model, context, options.target).seeing(processor, steps)
    except HubError:
        raise
    except (ExportError, FileError) as error:
        return for_text(error)
    checkpoint.notes += [f"{checkpoint}: {n}" for n in towers_left_out(checkpoint.config, True)]
    job = _causal_job(model, cached, processor.tokenizer, options, llm_runner)
    return job._replace(fallback=fallback), processor.tokenizer


def _causal_job(
    model: Any, cached: "Cached", tokenizer: Any, options: "Options", llm_runner: bool
) -> Job:
    from vkpte.checking.references import for_causal, with_images
    from vkpte.sources.calibration import as_windows

    sizes = cached.recipe.chunk, cached.forward_lengths, cached.context

    def reference() -> "CheckReference":
        plain = for_causal(model, tokenizer, *sizes, bool(options.quantize), llm_runner)
        return with_images(plain, model, cached.sight, sizes[0]) if cached.sight else plain

    def calibration(data: CalibrationData) -> "Calibration":
        with progress("Reading the text" if data else "Writing a text to calibrate on") as advance:
            windows = cached.windows(as_windows(data), tokenizer, advance)
            return cached.calibration(windows, forward=not llm_runner)

    write = partial(cached.export, tokenizer, llm_runner=llm_runner)
    return Job(write, reference, calibration)


def _load_seq2seq(checkpoint: "Checkpoint", context: int | None, target: str) -> tuple[Job, Any]:
    """The plain `forward` stays beside the two methods that generate."""
    from vkpte.checking.references import with_decoder
    from vkpte.seq2seq.exporter import EncoderDecoder
    from vkpte.sources import load_source

    loaded = load_source(checkpoint)
    pair = EncoderDecoder.from_checkpoint(checkpoint, loaded.model, context)
    job = _plain_job(
        checkpoint.name, dataclasses.replace(loaded, model=pair.model), target, pair.export
    )
    return job._replace(reference=lambda: with_decoder(job.reference(), pair)), pair.tokenizer


def note_no_cache(source: str, reason: ExportError) -> None:
    note(f"{source} gets no cache, so `vkpte generate` cannot run its file: {reason}")


def load_plain(source: "str | Checkpoint", options: dict[str, Any], target: str) -> Job:
    """`options` are those of `load_source`."""
    import vulkan_backend
    from vkpte.sources import load_source

    # C++ takes the memory for a file's largest sizes at once, so none is dynamic unasked.
    loaded = load_source(source, **options, task=True, dynamic=target != "stock")
    return _plain_job(str(source), loaded, target, vulkan_backend.export)


def _plain_job(
    name: str, loaded: "Source", target: str, export: Callable[..., "ExportReport"]
) -> Job:
    from vkpte.checking.references import for_module, for_program
    from vkpte.sources.calibration import calibration_of
    from vkpte.tasks.record import FULL_METHOD
    from vulkan_backend.frontend.interface import is_optional

    for line in loaded.notes:
        note(line)
    if (inputs := loaded.inputs) is None:
        samples = partial(calibration_of, name, loaded)
        return Job(partial(export, loaded.model, None), partial(for_program, loaded.model), samples)
    methods = {"forward": inputs}
    required = {name: each for name, each in inputs.items() if not is_optional(each)}
    if target == "stock" and len(required) < len(inputs):
        # A C++ caller passes a fixed number of inputs, so each number gets a method.
        methods = {"forward": required, FULL_METHOD: inputs}
        optional = " and ".join(name for name in inputs if name not in required)
        note(f"C++ has no optional inputs, so to pass {optional}, call the method {FULL_METHOD}")
    methods |= {method: loaded.inputs_of(method) for method in loaded.methods}

    def write(source: "Source", *, objects: dict[str, bytes], **options: Any) -> "ExportReport":
        def by_method(values: Any) -> dict[str, Any]:
            return {key: values and {n: values[n] for n in methods[key]} for key in methods}

        return export(
            {method: source.module(method) for method in methods},
            by_method(source.inputs),
            dynamic_shapes=by_method(source.dynamic_shapes),
            objects={**source.objects, **objects},
            **options,
        )

    samples = partial(calibration_of, name, loaded)
    return Job(
        partial(_with_fallback, write, loaded), partial(for_module, loaded, methods), samples
    )


def _with_fallback(
    write: Callable[..., "ExportReport"], loaded: "Source", **options: Any
) -> "ExportReport":
    """Sizes that nobody asked to be dynamic must not cost the file."""
    try:
        return write(loaded, **options)
    except ExportError as error:
        if loaded.fallback is None:
            raise
        cause = str(error)
    report = write(loaded.fallback, **options)
    note(f"sizes are fixed unless --max-batch or --max-length is given; with dynamic ones, {cause}")
    return report
