"""The options of a call, and the tasks that each is for."""

from collections.abc import Collection
from dataclasses import asdict, dataclass
from numbers import Integral

from serialization.errors import InputError
from vkpte.tasks.entities import AGGREGATIONS
from vkpte.tasks.record import EMBEDDING, IMAGE_LABELS, TEXT_LABELS, TOKEN_LABELS
from vkpte.tasks.scores import ACTIVATIONS

TEXT_TO_TEXT, IMAGE_TO_TEXT, SPEECH_TO_TEXT = "text-to-text", "image-to-text", "speech-to-text"
"""The tasks of encoder-decoders, whose files store generation settings in place of a task."""

_TASKS = {
    "top_k": (TEXT_LABELS, IMAGE_LABELS),
    "activation": (TEXT_LABELS, IMAGE_LABELS),
    "aggregation": (TOKEN_LABELS,),
    "prompt_name": (EMBEDDING, TEXT_LABELS),
    "truncation": (EMBEDDING, TEXT_LABELS, TOKEN_LABELS, TEXT_TO_TEXT),
    "max_tokens": (TEXT_TO_TEXT, IMAGE_TO_TEXT, SPEECH_TO_TEXT),
    "language": (SPEECH_TO_TEXT,),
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

    def check(self, task: str, prompts: Collection[str], origin: str) -> None:
        known = {"activation": ACTIVATIONS, "aggregation": AGGREGATIONS, "prompt_name": prompts}
        for name, value in asdict(self).items():
            if value is None:
                continue
            if task not in _TASKS[name]:
                tasks = " and ".join(_TASKS[name])
                raise InputError(f"{name} is for {tasks}, and {origin} is for {task}")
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
