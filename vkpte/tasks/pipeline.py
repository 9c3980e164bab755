"""`TaskPipeline`: opens a file, finds its task, and answers one item or a list."""

import contextlib
import os
from collections.abc import Iterator, Mapping
from typing import Any

import runtime_shim
from runtime_shim.generation import Generator
from serialization.errors import UnsupportedError
from serialization.extras.generation import ENCODER, SETTINGS
from serialization.model import Source
from vkpte.tasks.choices import Choices
from vkpte.tasks.one_pass import OnePass
from vkpte.tasks.record import TASK, TaskRecord
from vkpte.tasks.writing import TextWriter


class TaskPipeline:
    """A file that knows its task; get one from `vkpte.pipeline()`. Threads may share it."""

    def __init__(self, path: Source, **options: Any) -> None:
        self._origin = os.fspath(path) if isinstance(path, str | os.PathLike) else "<bytes>"
        self._answerer = _open(path, self._origin, options)

    @property
    def task(self) -> str:
        """The task's name, such as "embedding" or "image-classification"."""
        return self._answerer.task

    @property
    def takes(self) -> str:
        """The kind of item that it takes: "text", "image" or "audio"."""
        return self._answerer.takes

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
    ) -> Any:
        """The answer to one item, or a list of answers to a list of items.

        An answer is a dict that holds `embedding`, `labels` or `text`. Token classification also
        gives `entities`.

        Args:
            items: a text is a string, or a tuple of two. An image is a path, a PIL image or an
                array of bytes. Audio is a path, or an array at the model's rate.
            top_k: give only this many labels.
            activation: "softmax", "sigmoid" or "none", in place of the model's own.
            aggregation: "simple", "first", "max" or "average", to join tokens into entities.
            prompt_name: which of the checkpoint's prompts to put before each text.
            max_tokens: the most tokens that an encoder-decoder writes.
            language: the speech's language, which Whisper otherwise detects.
            truncation: True cuts a text that is too long, and False refuses it. By default it is
                cut only where the model's own library cuts it.
        """
        choices = Choices(
            top_k, activation, aggregation, prompt_name, max_tokens, language, truncation
        )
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
        return f"<TaskPipeline {self._origin!r} for {self.task}>"


def _open(path: Source, origin: str, options: dict[str, Any]) -> OnePass | TextWriter:
    if isinstance(options.get("data"), Iterator):
        options = options | {"data": list(options["data"])}  # The file may be opened twice.
    with contextlib.ExitStack() as stack:
        program = stack.enter_context(runtime_shim.load(path, **options))
        if SETTINGS in program.objects and ENCODER in program.methods:
            return TextWriter(Generator(path, **options))
        answerer = OnePass(program, _read_task(program.objects, origin), origin)
        stack.pop_all()
        return answerer


def _read_task(objects: Mapping[str, bytes], origin: str) -> TaskRecord:
    """Raises UnsupportedError, with the reason, for a file that has no task."""
    if TASK in objects:
        task = TaskRecord.from_bytes(objects[TASK], origin)
        if task.name:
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
