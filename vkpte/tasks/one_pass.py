"""Answers with one run of the model: prepares items, batches them, and reads the outputs."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from runtime_shim import Program
from serialization.errors import FormatError, InputError
from vkpte.tasks import images, record
from vkpte.tasks.batching import Batcher, Row
from vkpte.tasks.choices import LABEL_TEMPLATE, Choices
from vkpte.tasks.entities import as_labels, find_entities
from vkpte.tasks.preparing import Prepared, Preparer
from vkpte.tasks.record import BOXES, EMBEDDING, MAIN_INPUTS, TASK, TASKS, TaskRecord
from vkpte.tasks.scores import best_first, scores_of

Answer = dict[str, Any]
Items = Sequence[tuple[str, Any]]
"""Each item comes after what to call it in a message."""

_WINDOW = 128
"""How many items are prepared at a time, so that a long list of images fits in memory."""


class OnePass:
    """For a file with one kind of item and a task. Its subclasses serve the others."""

    def __init__(self, program: Program, task: TaskRecord, origin: str) -> None:
        self.program, self._task, self._origin = program, task, origin
        self.task, self.kinds = task.name, task.takes
        self.prompts = task.text.prompts if task.text else {}
        outputs = [task.output, *[BOXES] * (task.name == record.OBJECTS)] if task.name else None
        self._batchers = {
            kind: Batcher(program, self._method(kind), MAIN_INPUTS[kind], outputs, origin)
            for kind in self.kinds
        }
        for batcher in self._batchers.values() if task.name else ():
            self._require_fit(batcher)
        self._preparer = Preparer(task, self._batchers, program.objects, origin)

    def answer(self, items: Items, choices: Choices) -> list[Answer]:
        (kind,) = self.kinds
        return self._answers(kind, items, choices)

    def close(self) -> None:
        self.program.close()

    def _method(self, kind: str) -> str:
        if self._task.output == EMBEDDING:
            return record.EMBED_METHOD
        return record.FULL_METHOD if record.FULL_METHOD in self.program.methods else "forward"

    def _require_fit(self, batcher: Batcher) -> None:
        task, row = self._task, TASKS[self.task]
        shape, problem = batcher.output(task.output).shape or (), ""
        spare = self.task == record.OBJECTS and not task.most_objects
        if len(shape) not in row.ranks or (spare and shape[-1] < 2):
            problem = f"is for {task.name}, and the output {task.output!r} is {list(shape)}"
        elif row.label_axis and len(task.labels) + spare != shape[row.label_axis]:
            problem = f"has {len(task.labels)} labels for {shape[row.label_axis]} scores"
        elif self.task == record.OBJECTS and batcher.output(BOXES).shape != (*shape[:2], 4):
            problem = f"needs four numbers for each box in {BOXES!r}"
        if problem:
            raise FormatError(
                f"{self._origin}: the object {TASK!r} {problem}; export the model again"
            )

    def _answers(self, kind: str, items: Items, choices: Choices) -> list[Answer]:
        pad_id = self._task.text.pad_id if self._task.text and kind == "text" else None
        answers = []
        for first in range(0, len(items), _WINDOW):
            window = items[first : first + _WINDOW]
            prepared = [self._preparer.prepare(kind, *item, choices) for item in window]
            results = self._batchers[kind].run([each.row for each in prepared], pad_id)
            if not all(np.isfinite(array).all() for row in results for array in row.values()):
                raise InputError("the model's answer to this input is not finite")
            answers += [self._read(*pair, choices) for pair in zip(prepared, results, strict=True)]
        return answers

    def _read(self, item: Prepared, outputs: Row, choices: Choices) -> Answer:
        task, output = self._task, outputs[self._task.output]
        match task.name:
            case record.TEXT_LABELS | record.IMAGE_LABELS:
                return self._labels(output, task.labels, choices)
            case record.TOKEN_LABELS:
                scores, joining = scores_of(output, task.activation), choices.aggregation or "none"
                tokens = self._preparer.encoder, item.text, item.encoding
                found = find_entities(*tokens, scores, task.labels, joining)
                return {"labels": as_labels(found), "entities": found}
            case record.SPEECH if task.audio:
                return {"text": task.audio.transcript(output.argmax(-1), task.labels)}
            case record.OBJECTS:
                least = images.THRESHOLD if choices.threshold is None else choices.threshold
                return images.objects_in(outputs, task, item.size, least)
            case record.SEGMENTS:
                return images.segments_in(outputs, task, item.size)
            case record.DEPTH:
                return images.depth_in(outputs, task, item.size)
        return {EMBEDDING: output.ravel()}

    def _labels(self, logits: np.ndarray, labels: Sequence[str], choices: Choices) -> Answer:
        scores = scores_of(logits, choices.activation or self._task.activation)
        return {"labels": best_first(scores, labels, choices.top_k)}


class TwoTowers(OnePass):
    """Embeds an image or a text, or scores labels for an image by their embeddings."""

    def answer(self, items: Items, choices: Choices) -> list[Answer]:
        by_kind: dict[str, dict[int, tuple[str, Any]]] = {kind: {} for kind in self.kinds}
        for at, (name, item) in enumerate(items):
            kind = "text" if isinstance(item, str) and choices.labels is None else "image"
            if isinstance(item, Mapping):
                if len(item) != 1 or not item.keys() <= by_kind.keys():
                    raise InputError(f"{name} is a dict, so it must hold one 'image' or one 'text'")
                ((kind, item),) = item.items()
            if kind == "text" and choices.labels is not None:
                raise InputError(f"labels are for images, and {name} is a text")
            by_kind[kind][at] = name, item
        found: dict[int, Answer] = {}
        for kind, own in by_kind.items():
            found.update(zip(own, self._answers(kind, list(own.values()), choices), strict=True))
        answers = [found[at] for at in range(len(items))]
        return answers if choices.labels is None else self._scored(answers, choices)

    def _method(self, kind: str) -> str:
        return record.TOWER_METHODS[kind]

    def _scored(self, embedded: list[Answer], choices: Choices) -> list[Answer]:
        task, labels, template = (
            self._task,
            choices.labels or (),
            choices.template or LABEL_TEMPLATE,
        )
        texts = [(f"the label {label!r:.40}", template.replace("{}", label)) for label in labels]
        table = np.stack([each[EMBEDDING] for each in self._answers("text", texts, choices)])
        return [
            self._labels(
                table @ each[EMBEDDING] * task.logit_scale + task.logit_bias, labels, choices
            )
            for each in embedded
        ]


class NamedOutputs(OnePass):
    """For a file with no task. Items run alone, since nothing says which outputs mix a batch."""

    def answer(self, items: Items, choices: Choices) -> list[Answer]:
        answers: list[Answer] = []
        for name, item in items:
            parts = item if len(self.kinds) > 1 else {self.kinds[0]: item}
            if not isinstance(parts, Mapping) or parts.keys() != set(self.kinds):
                raise InputError(f"{name} must be a dict of {' and '.join(map(repr, self.kinds))}")
            row: dict[str, np.ndarray] = {}
            for kind in reversed(self.kinds):  # A text's attention mask comes before audio's.
                row |= self._preparer.prepare(kind, name, parts[kind], choices).row
            answers += map(dict, self._batchers[self.kinds[0]].run([row], None))
        return answers


def answerer_for(program: Program, task: TaskRecord, origin: str) -> OnePass:
    kinds = {"": NamedOutputs, record.IMAGE_AND_TEXT: TwoTowers}
    return kinds.get(task.name, OnePass)(program, task, origin)
