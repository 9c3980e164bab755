"""Answers with one run of the model: prepares items, batches them, and reads the outputs."""

import dataclasses
import os
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from runtime_shim import Program
from serialization.errors import FormatError, InputError
from serialization.extras.generation import TOKENIZER
from vkpte.tasks.batching import Batcher, Row
from vkpte.tasks.choices import Choices
from vkpte.tasks.entities import as_labels, find_entities
from vkpte.tasks.record import EMBEDDING, SPEECH, TAKES, TASK, TEXT_LABELS, TOKEN_LABELS, TaskRecord
from vkpte.tasks.scores import best_first, scores_of
from vkpte.tasks.texts import TextEncoder, read_texts, token_inputs

Answer = dict[str, Any]
_Prepared = tuple[Row, Callable[[np.ndarray], Answer]]
"""An item's inputs, and what turns its output into its answer."""

_MAIN_INPUTS = {"text": "input_ids", "image": "pixel_values", "audio": "input_values"}
_WINDOW = 128
"""How many items are prepared at a time, so that a long list of images fits in memory."""


class OnePass:
    def __init__(self, program: Program, task: TaskRecord, origin: str) -> None:
        self.program, self._task, self._origin = program, task, origin
        self.task, self.takes = task.name, TAKES[task.name]
        self.prompts = task.text.prompts if task.text else {}
        self._batcher = Batcher(program, _MAIN_INPUTS[self.takes], task.output, origin)
        self._require_fit()
        if task.text:
            content, steps = program.objects[TOKENIZER], task.text
            if steps.cuts is None:
                steps = dataclasses.replace(steps, cuts=task.name != TEXT_LABELS)
            self._encoder = TextEncoder(content, steps, self._batcher.longest, origin)

    def answer(self, items: Sequence[tuple[str, Any]], choices: Choices) -> list[Answer]:
        """Each item comes after what to call it in a message."""
        prepare = {"text": self._text, "image": self._image, "audio": self._audio}[self.takes]
        pad_id = self._task.text.pad_id if self._task.text else None
        answers = []
        for first in range(0, len(items), _WINDOW):
            prepared = [prepare(*item, choices) for item in items[first : first + _WINDOW]]
            outputs = self._batcher.run([row for row, _ in prepared], pad_id)
            answers += [read(output) for (_, read), output in zip(prepared, outputs, strict=True)]
        return answers

    def close(self) -> None:
        self.program.close()

    def _require_fit(self) -> None:
        task, shape = self._task, self._batcher.output_shape
        problem = ""
        if task.text and TOKENIZER not in self.program.objects:
            problem = f"needs the object {TOKENIZER!r}"
        elif len(shape) != (3 if task.name in (TOKEN_LABELS, SPEECH) else 2):
            problem = f"is for {task.name}, and the output {task.output!r} is {list(shape)}"
        elif task.name != EMBEDDING and len(task.labels) != shape[-1]:
            problem = f"has {len(task.labels)} labels for {shape[-1]} scores"
        if problem:
            raise FormatError(
                f"{self._origin}: the object {TASK!r} {problem}; export the model again"
            )

    def _text(self, name: str, item: Any, choices: Choices) -> _Prepared:
        steps = self._encoder.steps
        text, *pair = read_texts(item, name, steps.keeps_empty_pair)
        if pair and self.task != TEXT_LABELS:
            raise InputError(
                f"{name} is a pair, and {self._origin} is for {self.task}, which takes single "
                "texts; several go in a list"
            )
        chosen = choices.prompt_name
        prompt = steps.default_prompt if chosen is None else steps.prompts[chosen]
        encoding = self._encoder.encode((prompt + text, *pair), name, choices.truncation)
        if steps.pad_id is None and len(encoding) < self._batcher.shortest:
            raise InputError(
                f"{name} has {len(encoding)} tokens, and {self._origin} takes no fewer than "
                f"{self._batcher.shortest}; padding would change this model's answer, so export "
                "it with --max-length"
            )

        def read(output: np.ndarray) -> Answer:
            if self.task == EMBEDDING:
                return {"embedding": output}
            if self.task == TEXT_LABELS:
                return self._labels(output, choices)
            scores, labels = scores_of(output, self._task.activation), self._task.labels
            aggregation = choices.aggregation or "none"
            found = find_entities(self._encoder, text, encoding, scores, labels, aggregation)
            return {"labels": as_labels(found), "entities": found}

        return token_inputs(encoding), read

    def _image(self, name: str, item: Any, choices: Choices) -> _Prepared:
        assert self._task.image
        pixels = self._task.image.apply(item)
        return {"pixel_values": pixels}, lambda output: self._labels(output, choices)

    def _audio(self, name: str, item: Any, choices: Choices) -> _Prepared:
        steps, shortest, longest = self._task.audio, self._batcher.shortest, self._batcher.longest
        assert steps
        samples = steps.samples(item)
        if not shortest <= len(samples) <= longest:
            name = os.fspath(item) if isinstance(item, str | os.PathLike) else name
            has, low, high = (f"{n / steps.rate:g}" for n in (len(samples), shortest, longest))
            takes = f"exactly {low}" if shortest == longest else f"from {low} to {high}"
            remedy = f"; export it with --max-length {max(len(samples), longest)}"
            raise InputError(
                f"{name} lasts {has} s, and {self._origin} takes {takes} s"
                + remedy * (len(samples) > longest or shortest == longest)
            )
        row = {"input_values": samples, "attention_mask": np.ones(len(samples), np.int32)}
        return row, lambda output: {"text": steps.transcript(output.argmax(-1), self._task.labels)}

    def _labels(self, logits: np.ndarray, choices: Choices) -> Answer:
        scores = scores_of(logits, choices.activation or self._task.activation)
        return {"labels": best_first(scores, self._task.labels, choices.top_k)}
