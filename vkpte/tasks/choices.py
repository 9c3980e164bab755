"""The options of a call, and the tasks that each is for."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from numbers import Integral, Real

from serialization.errors import InputError
from vkpte.tasks.entities import AGGREGATIONS
from vkpte.tasks.record import (
    EMBEDDING,
    IMAGE_AND_TEXT,
    IMAGE_LABELS,
    OBJECTS,
    TEXT_LABELS,
    TOKEN_LABELS,
)
from vkpte.tasks.scores import ACTIVATIONS

TEXT_TO_TEXT, IMAGE_TO_TEXT, SPEECH_TO_TEXT = "text-to-text", "image-to-text", "speech-to-text"
"""The tasks of encoder-decoders, whose files store generation settings in place of a task."""

LABEL_TEMPLATE = "This is a photo of {}."
"""That of transformers' zero-shot pipeline."""
NO_TASK = ""

_TASKS = {
    "top_k": (TEXT_LABELS, IMAGE_LABELS, IMAGE_AND_TEXT),
    "activation": (TEXT_LABELS, IMAGE_LABELS, IMAGE_AND_TEXT),
    "aggregation": (TOKEN_LABELS,),
    "prompt_name": (EMBEDDING, TEXT_LABELS),
    "truncation": (EMBEDDING, TEXT_LABELS, TOKEN_LABELS, TEXT_TO_TEXT, IMAGE_AND_TEXT, NO_TASK),
    "max_tokens": (TEXT_TO_TEXT, IMAGE_TO_TEXT, SPEECH_TO_TEXT),
    "language": (SPEECH_TO_TEXT,),
    "threshold": (OBJECTS,),
    "labels": (IMAGE_AND_TEXT,),
    "template": (IMAGE_AND_TEXT,),
}


@dataclass(frozen=True)
class Choices:
    """None leaves a choice to the file."""

    top_k: int | None
    activation: str | None
    aggregation: str | None
    prompt_name: str | None
    max_tokens: int | None
    language: str | None
    truncation: bool | None
    threshold: float | None
    labels: Sequence[str] | None
    template: str | None

    def check(self, task: str, prompts: Collection[str], origin: str) -> None:
        known = {"activation": ACTIVATIONS, "aggregation": AGGREGATIONS, "prompt_name": prompts}
        for name, value in vars(self).items():
            if value is None:
                continue
            if task not in _TASKS[name]:
                tasks = " and ".join(filter(None, _TASKS[name]))
                own = f"is for {task}" if task else "has no task"
                raise InputError(f"{name} is for {tasks}, and {origin} {own}")
            if task == IMAGE_AND_TEXT and self.labels is None and name != "truncation":
                raise InputError(f"{name} is for scoring labels, and no labels are given")
            if name == "threshold" and not (isinstance(value, Real) and 0 <= float(value) <= 1):
                raise InputError(f"threshold is {value!r}; give a score from 0 to 1")
            if name == "labels" and not (
                isinstance(value, list | tuple) and value and all(isinstance(v, str) for v in value)
            ):
                raise InputError(f"labels is {value!r:.80}; give a list of one or more strings")
            if name == "template" and not (isinstance(value, str) and "{}" in value):
                raise InputError(f"template is {value!r:.80}; give a text with {{}} for the label")
            if name in known and value not in list(known[name]):
                remedy = f"choose from {', '.join(known[name])}"
                remedy = remedy if known[name] else f"{origin} stores no prompts"
                raise InputError(f"{name} is {value!r}; {remedy}")
            if name == "truncation" and not isinstance(value, bool):
                raise InputError(f"truncation is {value!r}; give True or False")
            if name in ("top_k", "max_tokens") and not (
                isinstance(value, Integral) and int(value) > 0
            ):
                raise InputError(f"{name} is {value!r}; give a whole number from 1 up")
