"""`find_task()`: which task a model has, and the sizes that the task needs."""

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from serialization.errors import ExportError, first_line
from serialization.extras.generation import TOKENIZER
from vkpte.sources.image_steps import image_steps
from vkpte.sources.made_up import SAMPLE_TOKENS, Tensors, image_shape
from vkpte.sources.preprocessors import AUDIO, IMAGES, TEXT, Preprocessors
from vkpte.sources.pretrained import Checkpoint
from vkpte.sources.pretrained.files import HubError
from vkpte.sources.tasks import text_steps
from vkpte.sources.tasks.pooling import SentenceHead, make_embedder
from vkpte.sources.tasks.sentence_modules import (
    TextSettings,
    later_modules,
    read_cross_encoder,
    read_modules,
)
from vkpte.sources.tasks.speech_steps import speech_steps
from vkpte.tasks.record import (
    EMBEDDING,
    IMAGE_LABELS,
    SPEECH,
    TASK,
    TEXT_LABELS,
    TOKEN_LABELS,
    TaskRecord,
)
from vkpte.tasks.texts import TextEncoder, TextSteps
from vulkan_backend.compat.quiet import quiet

# The bounds of a file for which none are given.
_BATCH = 8
_TOKENS = 2048
_SECONDS = 60

# For each task, transformers' table of the classes that have its head.
_HEADS = {
    TEXT_LABELS: "MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES",
    TOKEN_LABELS: "MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING_NAMES",
    IMAGE_LABELS: "MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES",
    SPEECH: "MODEL_FOR_CTC_MAPPING_NAMES",
}


@dataclass
class FoundTask:
    task: TaskRecord
    tokenizer: bytes | None = None
    inputs: set[str] = field(default_factory=set)
    """The inputs that the task makes, and that the answer depends on."""
    max_batch: int | None = None
    max_length: int | None = None
    notes: list[str] = field(default_factory=list)
    embedder: Any = None

    @property
    def objects(self) -> dict[str, bytes]:
        tokenizer = {TOKENIZER: self.tokenizer} if self.tokenizer else {}
        return {TASK: self.task.to_bytes(), **tokenizer}

    def for_inputs(self, sample: Tensors, max_length: int | None) -> "FoundTask":
        """This, or no task if a file that takes these inputs could not do it."""
        spare = {"attention_mask"} if self.task.audio else set()
        if self.task.name and sample.keys() - spare != self.inputs:
            return no_task(
                f"{self.task.name} gives the model {', '.join(sorted(self.inputs))}, and the file "
                f"takes {', '.join(sorted(sample))}",
            )
        if (steps := self.task.image) and (
            (size := list(sample["pixel_values"].shape[1:])) != [len(steps.scale), *steps.size]
        ):
            return no_task(f"its image processor makes images of {steps.size}, and not {size}")
        notes = list(self.notes)
        if self.task.text:
            notes += _length_notes(self.task.text, sample, max_length)
        if self.task.audio and not max_length:
            seconds = sample["input_values"].shape[-1] / self.task.audio.rate
            notes.append(f"its file takes audio of exactly {seconds:g} s; see --max-length")
        return dataclasses.replace(self, notes=notes)


def find_task(checkpoint: Checkpoint, model: Any, preprocessors: Preprocessors) -> FoundTask:
    """A model with no task gets a record of the reason. That is noted if it was meant for one."""
    try:
        with quiet(), torch.no_grad():
            if later_modules(checkpoint):
                return _embedding(checkpoint, model, preprocessors)
            if (name := _head(model)) == IMAGE_LABELS:
                return _image(model, preprocessors)
            if name == SPEECH:
                return _speech(checkpoint, model, preprocessors)
            if name:
                return _text_labels(checkpoint, name, model, preprocessors)
    except ExportError as error:
        return no_task(str(error))
    except (MemoryError, HubError):
        raise
    except Exception as error:  # Some preprocessors need more, such as a box for each word.
        return no_task(f"its preprocessing fails on a plain sample: {first_line(error)}")
    reason = (
        f"a {type(model).__name__} has no head for classification or CTC, and its checkpoint has "
        "no modules.json that says how to pool an embedding"
    )
    return FoundTask(TaskRecord(reason=reason))


def _length_notes(steps: TextSteps, sample: Tensors, max_length: int | None) -> Iterator[str]:
    limit, length = steps.max_tokens, max_length or sample["input_ids"].shape[-1]
    if limit and limit > length:
        yield f"it reads {limit} tokens, and its file takes {length}; see --max-length"
    if limit and max(limit, SAMPLE_TOKENS) < length:
        yield f"its file takes arrays of {length} tokens, but texts only up to its limit of {limit}"
    if steps.pad_id is None and not max_length:
        yield f"padding changes its answer, so its file takes no text shorter than {length} tokens"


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
    labels = [str(config.id2label.get(at, f"LABEL_{at}")) for at in range(config.num_labels)]
    return TaskRecord(name, labels=labels, activation=activation)


def _image(model: Any, preprocessors: Preprocessors) -> FoundTask:
    steps = image_steps(preprocessors.require(IMAGES), image_shape(model.config)[0])
    task = dataclasses.replace(_classifier(IMAGE_LABELS, model.config), image=steps)
    return FoundTask(task, inputs={"pixel_values"}, max_batch=_BATCH)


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
    return dataclasses.replace(found, notes=notes, embedder=embedder)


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
    # The bound also admits the sample, which is as long as a file without a task would take.
    length = max(min(steps.max_tokens or _TOKENS, _TOKENS), SAMPLE_TOKENS)
    length = min(length, text_steps.positions(model) or length)
    return FoundTask(task, content, set(row), _BATCH if takes_batches else None, length)
