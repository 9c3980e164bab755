"""`find_task()`: which task a model has, and the sizes that the task needs."""

import dataclasses
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from runtime_shim.media.images import ImageSteps
from serialization.errors import ExportError, first_line
from serialization.extras.generation import TOKENIZER
from vkpte.sources import media
from vkpte.sources.image_steps import image_steps
from vkpte.sources.made_up import SAMPLE_TOKENS, Tensors, image_shape, is_two_tower
from vkpte.sources.preprocessors import AUDIO, IMAGES, TEXT, Preprocessors
from vkpte.sources.pretrained import Checkpoint
from vkpte.sources.pretrained.files import HubError
from vkpte.sources.tasks import image_tasks, text_steps, two_towers
from vkpte.sources.tasks.pooling import SentenceHead, make_embedder
from vkpte.sources.tasks.sentence_modules import (
    TextSettings,
    later_modules,
    read_cross_encoder,
    read_modules,
)
from vkpte.sources.tasks.speech_steps import audio_steps, speech_steps
from vkpte.tasks.record import (
    DEPTH,
    EMBED_METHOD,
    EMBEDDING,
    IMAGE_EMBEDDING,
    IMAGE_LABELS,
    OBJECTS,
    SEGMENTS,
    SPEECH,
    TASK,
    TEXT_LABELS,
    TOKEN_LABELS,
    TOWER_METHODS,
    TaskRecord,
)
from vkpte.tasks.texts import TextEncoder, TextSteps
from vulkan_backend.compat.programs import attributes_restored
from vulkan_backend.compat.quiet import quiet

# The bounds of a file for which none are given.
BATCH = 8
_TOKENS = 2048
_SECONDS = 60
_TASKLESS_TOKENS = 512
"""Such a model may give a whole vocabulary for each token."""
_WIDEST = 3
"""The aspect ratio, where a processor sets no bound on the longer side."""

# For each task, transformers' table of the classes that have its head.
_HEADS = {
    TEXT_LABELS: "MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES",
    TOKEN_LABELS: "MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING_NAMES",
    IMAGE_LABELS: "MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES",
    SPEECH: "MODEL_FOR_CTC_MAPPING_NAMES",
    OBJECTS: "MODEL_FOR_OBJECT_DETECTION_MAPPING_NAMES",
    SEGMENTS: "MODEL_FOR_SEMANTIC_SEGMENTATION_MAPPING_NAMES",
    DEPTH: "MODEL_FOR_DEPTH_ESTIMATION_MAPPING_NAMES",
}
_POST_PROCESSED = {
    OBJECTS: image_tasks.detection,
    SEGMENTS: image_tasks.segmentation,
    DEPTH: image_tasks.depth,
}
_POOLED = "image_embeds", "pooler_output"
_FILLED = {"attention_mask", "pixel_mask"}
"""Inputs that the model may be given, and that are all ones for an item on its own."""


@dataclass
class FoundTask:
    task: TaskRecord
    tokenizer: bytes | None = None
    inputs: set[str] = field(default_factory=set)
    """The inputs that the task makes, and that the answer depends on."""
    max_batch: int | None = None
    max_length: int | None = None
    notes: list[str] = field(default_factory=list)
    methods: dict[str, Any] = field(default_factory=dict)
    """The modules of the methods that the task needs besides `forward`."""

    @property
    def sides(self) -> range | None:
        """The sides that an image may have once it is resized, if those depend on the image."""
        if not (sizing := self.task.image and self.task.image.sizing):
            return None
        most = sizing.bounds[1] if sizing.rule == "edges" else _WIDEST * max(sizing.bounds)
        least = max(min(most // _WIDEST**2, sizing.bounds[0] // 2) // sizing.step, 2)
        return range(least * sizing.step, most + 1, sizing.step)

    @property
    def objects(self) -> dict[str, bytes]:
        tokenizer = {TOKENIZER: self.tokenizer} if self.tokenizer else {}
        return {TASK: self.task.to_bytes(), **tokenizer}

    def for_inputs(self, sample: Tensors, max_length: int | None, sides_vary: bool) -> "FoundTask":
        """This, or a record that takes only arrays if a file with these inputs could not do it."""
        task, spare = self.task, _FILLED - self.inputs
        if task.takes and sample.keys() - spare != self.inputs:
            return self._for_arrays(
                f"{task.name or 'its preprocessing'} gives the model "
                f"{', '.join(sorted(self.inputs))}, and the file takes {', '.join(sorted(sample))}",
            )
        notes = list(self.notes)
        if steps := task.image:
            size = list(sample["pixel_values"].shape[1:])
            if size != [len(steps.scale), *(steps.size or size[1:])]:
                return self._for_arrays(
                    f"its image processor makes images of {steps.size}, and not {size}"
                )
            if not (steps.size or sides_vary):
                notes.append(f"its file takes only images that its processor resizes to {size[1:]}")
        if self.task.text:
            notes += _length_notes(self.task.text, sample, max_length, bool(task.name))
        if self.task.audio and not max_length:
            seconds = sample["input_values"].shape[-1] / self.task.audio.rate
            notes.append(f"its file takes audio of exactly {seconds:g} s; see --max-length")
        return dataclasses.replace(self, notes=notes)

    def _for_arrays(self, reason: str) -> "FoundTask":
        """The tokenizer stays, for the caller who makes those."""
        return dataclasses.replace(no_task(reason), tokenizer=self.tokenizer)


def find_task(checkpoint: Checkpoint, model: Any, preprocessors: Preprocessors) -> FoundTask:
    """A model with no task gets a record of the reason, and of its preprocessing if that fits."""
    try:
        return _trying(_task, checkpoint, model, preprocessors)
    except ExportError as error:
        reason = str(error)
    try:
        return _trying(_preprocessing, reason, model, preprocessors)
    except ExportError as error:
        return no_task(reason if str(error) == reason else f"{reason}; and {error}")


def _trying(find: Callable[..., FoundTask], *arguments: Any) -> FoundTask:
    try:
        with quiet(), torch.no_grad():
            return find(*arguments)
    except (ExportError, MemoryError, HubError):
        raise
    except Exception as error:  # Some preprocessors need more, such as a box for each word.
        cause = first_line(error)
        raise ExportError(f"its preprocessing fails on a plain sample: {cause}") from error


def _task(checkpoint: Checkpoint, model: Any, preprocessors: Preprocessors) -> FoundTask:
    if later_modules(checkpoint):
        return _embedding(checkpoint, model, preprocessors)
    if (name := _head(model)) == SPEECH:
        return _speech(checkpoint, model, preprocessors)
    if name in (TEXT_LABELS, TOKEN_LABELS):
        return _text_labels(checkpoint, name, model, preprocessors)
    if not name and is_two_tower(model) and two_towers.has_two_towers(model):
        return _image_and_text(model, preprocessors)
    if name or (model.main_input_name == "pixel_values" and not model.config.is_encoder_decoder):
        return _image(name, model, preprocessors)
    raise _no_head(model)


def _no_head(model: Any) -> ExportError:
    reason = f"a {type(model).__name__} has no head for one"
    if model.main_input_name == "input_ids":
        reason += ", and its checkpoint has no modules.json that says how to pool an embedding"
    return ExportError(reason)


def _preprocessing(reason: str, model: Any, preprocessors: Preprocessors) -> FoundTask:
    """Items come one at a time and unpadded, so that the outputs are the model's own."""
    main, found = model.main_input_name, FoundTask(TaskRecord(reason=reason))
    if main == "input_ids":
        tokenizer = preprocessors.require(TEXT)
        found.task.text = steps = _text_steps(model, tokenizer, TextSettings(), cuts=False)
        found.tokenizer = text_steps.stored_tokenizer(tokenizer, steps, False)
        found.inputs = set(text_steps.sample_row(model, tokenizer))
        found.max_length = _length_bound(model, steps, _TASKLESS_TOKENS)
        found.task.waveform_rate = getattr(model.config, "sampling_rate", None)
    if main == "pixel_values" or is_two_tower(model):
        found.task.image = _image_steps(model, preprocessors)
        found.inputs.add("pixel_values")
    if main not in ("input_ids", "pixel_values"):
        found.task.audio = audio = audio_steps(preprocessors.require(AUDIO))
        found.inputs, found.max_length = {"input_values"}, _SECONDS * audio.rate
    flags = " and ".join(f"--{kind}" for kind in found.task.takes)
    found.notes.append(f"its file has no task, so {flags} gives its outputs by name: {reason}")
    return found


def _length_notes(
    steps: TextSteps, sample: Tensors, max_length: int | None, has_task: bool
) -> Iterator[str]:
    limit, length = steps.max_tokens, max_length or sample["input_ids"].shape[-1]
    if limit and limit > length:
        yield f"it reads {limit} tokens, and its file takes {length}; see --max-length"
    if limit and max(limit, SAMPLE_TOKENS) < length:
        yield f"its file takes arrays of {length} tokens, but texts only up to its limit of {limit}"
    if steps.pad_id is None and not max_length:
        cause = "padding changes its answer" if has_task else "it is not padded"
        yield f"{cause}, so its file takes no text shorter than {length} tokens"


def no_task(reason: str) -> FoundTask:
    note = f"its file has no task, and takes only arrays: {reason}"
    return FoundTask(TaskRecord(reason=reason), notes=[note])


def _head(model: Any) -> str:
    from transformers.models.auto import modeling_auto

    for name, table in _HEADS.items():
        for classes in getattr(modeling_auto, table).values():
            if type(model).__name__ in ([classes] if isinstance(classes, str) else classes):
                return name
    return ""


def _classifier(name: str, config: Any) -> TaskRecord:
    """The activation is the one that transformers' pipelines choose."""
    activation = "softmax"
    if name != TOKEN_LABELS and config.problem_type == "regression":
        activation = "none"
    elif name != TOKEN_LABELS and (
        config.problem_type == "multi_label_classification" or config.num_labels == 1
    ):
        activation = "sigmoid"
    return TaskRecord(name, labels=image_tasks.labels_of(config), activation=activation)


def _image_steps(model: Any, preprocessors: Preprocessors) -> ImageSteps:
    return image_steps(preprocessors.require(IMAGES), image_shape(model.config)[0])


def _pixels(steps: ImageSteps) -> torch.Tensor:
    return torch.from_numpy(steps.apply(media.image(0, 96, 96)))[None]


def _image(name: str, model: Any, preprocessors: Preprocessors) -> FoundTask:
    """Images whose sizes differ are not batched."""
    steps = _image_steps(model, preprocessors)
    if name == IMAGE_LABELS:
        task = _classifier(name, model.config)
    else:
        with attributes_restored(model):
            outputs = model(pixel_values=_pixels(steps))
        if name:
            task = _POST_PROCESSED[name](model, preprocessors.require(IMAGES), outputs)
        elif pooled := next((key for key in _POOLED if key in outputs), None):
            task = TaskRecord(IMAGE_EMBEDDING, output=pooled, activation="none")
        else:
            raise _no_head(model)
    batch = BATCH if steps.size and name not in _POST_PROCESSED else None
    return FoundTask(dataclasses.replace(task, image=steps), None, {"pixel_values"}, batch)


def _image_and_text(model: Any, preprocessors: Preprocessors) -> FoundTask:
    tokenizer, towers = preprocessors.require(TEXT), two_towers.towers_of(model)
    image, steps = (
        _image_steps(model, preprocessors),
        _text_steps(model, tokenizer, TextSettings(), False),
    )
    row = text_steps.sample_row(model, tokenizer)
    task = two_towers.scoring(model, towers, row, _pixels(image))
    task = dataclasses.replace(task, image=image, text=steps)
    content = text_steps.stored_tokenizer(tokenizer, steps, False)
    if two_towers.is_siglip(model):
        pads = {"pad_id": tokenizer.pad_token_id, "always_pads": True, "cuts": True}
        task.text = dataclasses.replace(steps, **pads)
        found = FoundTask(task, content, set(row), BATCH)
    else:
        found = _with_batching(towers["text"], tokenizer, task, content)
    found.inputs = {*row, "pixel_values"}
    found.methods = {TOWER_METHODS[kind]: tower for kind, tower in towers.items()}
    return found


def _speech(checkpoint: Checkpoint, model: Any, preprocessors: Preprocessors) -> FoundTask:
    """Audio is not batched, since padding changes the answer of most of these models."""
    extractor = preprocessors.require(AUDIO)
    if not checkpoint.files.get("vocab.json"):
        raise ExportError("it has no vocab.json, which names its tokens")
    if (tokenizer := checkpoint.tokenizer()) is None:
        raise ExportError("it has no usable tokenizer")
    steps, tokens = speech_steps(extractor, tokenizer, model.config.vocab_size)
    task = TaskRecord(SPEECH, labels=tokens, activation="none", audio=steps)
    found = FoundTask(task, inputs={"input_values"}, max_length=_SECONDS * steps.rate)
    if checkpoint.files.get("alphabet.json"):
        found.notes.append("there is no beam search, so its n-gram language model is not used")
    return found


def _text_labels(
    checkpoint: Checkpoint, name: str, model: Any, preprocessors: Preprocessors
) -> FoundTask:
    tokenizer, config = preprocessors.require(TEXT), model.config
    task = _classifier(name, config)
    if name == TEXT_LABELS and (cross_encoder := read_cross_encoder(checkpoint, config)):
        settings, task = (
            cross_encoder.text,
            dataclasses.replace(task, activation=cross_encoder.activation),
        )
        steps = _text_steps(model, tokenizer, settings, cuts=True)
        steps = dataclasses.replace(steps, keeps_empty_pair=True)
    else:
        # Of transformers' pipelines only that for tokens cuts, and only at the tokenizer's limit.
        settings, limit = TextSettings(), tokenizer.model_max_length
        cuts = name == TOKEN_LABELS and text_steps.token_limit(model, limit) == limit
        steps = _text_steps(model, tokenizer, settings, cuts)
    content = text_steps.stored_tokenizer(tokenizer, steps, settings.lower_case)
    return _with_batching(model, tokenizer, dataclasses.replace(task, text=steps), content)


def _embedding(checkpoint: Checkpoint, model: Any, preprocessors: Preprocessors) -> FoundTask:
    modules, tokenizer, notes = read_modules(checkpoint), preprocessors.require(TEXT), []
    if model.config.is_encoder_decoder and hasattr(model.base_model, "decoder"):
        raise ExportError(f"only the encoder of a {type(model).__name__} would make the embedding")
    prompts = modules.text.prompts
    if not modules.pools_prompt:
        # The graph leaves out a fixed number of tokens.
        prompts = {
            name: text for name, text in prompts.items() if text == modules.text.default_prompt
        }
        if others := [name for name in modules.text.prompts if name not in prompts]:
            notes.append(
                f"pooling leaves out its prompt, so only the default one is stored, and not "
                f"{', '.join(others)}"
            )
    steps = _text_steps(
        model, tokenizer, dataclasses.replace(modules.text, prompts=prompts), cuts=True
    )
    content = text_steps.stored_tokenizer(tokenizer, steps, modules.text.lower_case)
    skipped = 0
    if modules.text.default_prompt and not modules.pools_prompt:
        ids = (
            TextEncoder(content, steps, _TOKENS, checkpoint.name)
            .tokenizer.encode(steps.default_prompt)
            .ids
        )
        skipped = len(ids) - (ids[-1] in tokenizer.all_special_ids)
    head = SentenceHead(modules.modes, modules.layers, skipped, modules.width)
    embedder = make_embedder(model.base_model, head)
    try:
        embedder(**text_steps.sample_row(model, tokenizer))
    except (RuntimeError, TypeError, ValueError, IndexError) as error:
        raise ExportError(f"its modules do not fit the model: {first_line(error)}") from error
    task = TaskRecord(
        EMBEDDING, output=EMBEDDING, activation="none", pooling=modules.steps, text=steps
    )
    found = _with_batching(embedder, tokenizer, task, content)
    return dataclasses.replace(found, notes=notes, methods={EMBED_METHOD: embedder})


def _text_steps(model: Any, tokenizer: Any, settings: TextSettings, cuts: bool) -> TextSteps:
    return TextSteps(
        max_tokens=text_steps.token_limit(model, settings.max_tokens or tokenizer.model_max_length),
        cuts=cuts,
        prompts=settings.prompts,
        default_prompt=settings.default_prompt,
        cut_side=tokenizer.truncation_side,
        unknown_id=tokenizer.unk_token_id,
        splits_special_tokens=bool(tokenizer.split_special_tokens),
    )


def _with_batching(model: Any, tokenizer: Any, task: TaskRecord, content: bytes) -> FoundTask:
    assert task.text
    row = text_steps.sample_row(model, tokenizer)
    pad_id = text_steps.harmless_padding(model, tokenizer, row, task.output)
    task = dataclasses.replace(task, text=(steps := dataclasses.replace(task.text, pad_id=pad_id)))
    twice = {name: values.repeat(2, 1) for name, values in row.items()}
    takes_batches = text_steps.answer(model, twice, task.output) is not None
    length = _length_bound(model, steps, _TOKENS)
    return FoundTask(task, content, set(row), BATCH if takes_batches else None, length)


def _length_bound(model: Any, steps: TextSteps, most: int) -> int:
    """The bound also admits the sample, which is as long as a file of fixed sizes would take."""
    length = max(min(steps.max_tokens or most, most), SAMPLE_TOKENS)
    return min(length, text_steps.positions(model) or length)
