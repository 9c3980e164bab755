"""`TaskPipeline`: opens a file, finds its task, and answers one item or a list."""

import contextlib
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import runtime_shim
from runtime_shim.generation import Generator
from serialization.errors import UnsupportedError
from serialization.extras.generation import ENCODER, SETTINGS
from serialization.model import Source
from vkpte.tasks.choices import Choices
from vkpte.tasks.one_pass import OnePass, answerer_for
from vkpte.tasks.record import TASK, TaskRecord
from vkpte.tasks.writing import TextWriter


class TaskPipeline:
    """A file that knows its task; get one from `vkpte.pipeline()`. Threads may share it."""

    def __init__(self, path: Source, **options: Any) -> None:
        self._origin = os.fspath(path) if isinstance(path, str | os.PathLike) else "<bytes>"
        self._answerer = _open(path, self._origin, options)

    @property
    def task(self) -> str:
        """The task's name, such as "embedding" or "image-classification". Empty if it has none."""
        return self._answerer.task

    @property
    def takes(self) -> str:
        """The kind of item that it takes, such as "text", "audio" or "image or text"."""
        return (" or " if self.task else " and ").join(self.kinds)

    @property
    def kinds(self) -> tuple[str, ...]:
        return self._answerer.kinds

    @property
    def program(self) -> runtime_shim.Program:
        """The loaded file, for its device, its statistics and its other outputs."""
        return self._answerer.program

    def __call__(
        self,
        items: Any,
        *,
        top_k: int | None = None,
        activation: str | None = None,
        aggregation: str | None = None,
        prompt_name: str | None = None,
        max_tokens: int | None = None,
        language: str | None = None,
        truncation: bool | None = None,
        threshold: float | None = None,
        labels: Sequence[str] | None = None,
        template: str | None = None,
    ) -> Any:
        """The answer to one item, or a list of answers to a list of items.

        An answer is a dict that holds `embedding`, `labels`, `text`, `objects`, `mask` or `depth`.
        Token classification also gives `entities`. A file with no task gives its outputs by name.

        Args:
            items: a text is a string, or a tuple of two. An image is a path, a PIL image or an
                array of bytes. Audio is a path, or an array at the model's rate. A file of
                several kinds also takes a dict, such as {"image": "cat.jpg"}.
            top_k: give only this many labels.
            activation: "softmax", "sigmoid" or "none", in place of the model's own.
            aggregation: "simple", "first", "max" or "average", to join tokens into entities.
            prompt_name: which of the checkpoint's prompts to put before each text.
            max_tokens: the most tokens that an encoder-decoder writes.
            language: the speech's language, which Whisper otherwise detects.
            truncation: True cuts a text that is too long, and False refuses it. By default it is
                cut only where the model's own library cuts it.
            threshold: the score that a detected object must pass. The default is 0.5.
            labels: the texts to score for an image, in a model of images and text.
            template: the sentence in which each of those takes the place of "{}".
        """
        options = top_k, activation, aggregation, prompt_name, max_tokens, language, truncation
        choices = Choices(*options, threshold, labels, template)
        choices.check(self.task, self._answerer.prompts, self._origin)
        many = items if isinstance(items, list) else [items]
        named = [
            (f"item {at}" if len(many) > 1 else f"the {self.takes}", item)
            for at, item in enumerate(many, 1)
        ]
        answers = self._answerer.answer(named, choices)
        return answers if many is items else answers[0]

    def close(self) -> None:
        """Release the device memory and the files. Closing twice is harmless."""
        self._answerer.close()

    def __enter__(self) -> "TaskPipeline":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<TaskPipeline {self._origin!r} for {self.task or 'no task'}>"


def _open(path: Source, origin: str, options: dict[str, Any]) -> OnePass | TextWriter:
    if isinstance(options.get("data"), Iterator):
        options = options | {"data": list(options["data"])}  # The file may be opened twice.
    with contextlib.ExitStack() as stack:
        program = stack.enter_context(runtime_shim.load(path, **options))
        if SETTINGS in program.objects and ENCODER in program.methods:
            return TextWriter(Generator(path, **options))
        answerer = answerer_for(program, _read_task(program.objects, origin), origin)
        stack.pop_all()
        return answerer


def _read_task(objects: Mapping[str, bytes], origin: str) -> TaskRecord:
    """Raises UnsupportedError, with the reason, for a file that takes only arrays."""
    if TASK in objects:
        task = TaskRecord.from_bytes(objects[TASK], origin)
        if task.takes:
            return task
        reason = task.reason
    elif SETTINGS in objects:
        raise UnsupportedError(
            f"{origin} is a causal language model; use `vkpte generate`, or in Python "
            "runtime_shim.generation.Generator"
        )
    else:
        reason = (
            "`vkpte export` stores one with a Hugging Face model, and this file was made another "
            "way or by an earlier release"
        )
    raise UnsupportedError(f"{origin} has no task, so it takes only arrays: {reason}")
