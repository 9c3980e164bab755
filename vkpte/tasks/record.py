"""The object in which a file says what it is for, and how to prepare its inputs.

Adding a field that a reader may pass over keeps the version. Any other change raises it.
"""

import dataclasses
import json
from dataclasses import dataclass, field
from typing import Any

from serialization.errors import FormatError, UnsupportedError
from serialization.io.json_records import from_json
from vkpte.media.images import ImageSteps
from vkpte.tasks.ctc import SpeechSteps
from vkpte.tasks.scores import ACTIVATIONS
from vkpte.tasks.texts import TextSteps

TASK = "task.json"
VERSION = 1

EMBEDDING = "embedding"
TEXT_LABELS = "text-classification"
TOKEN_LABELS = "token-classification"
IMAGE_LABELS = "image-classification"
SPEECH = "speech-recognition"

TAKES = {
    EMBEDDING: "text",
    TEXT_LABELS: "text",
    TOKEN_LABELS: "text",
    IMAGE_LABELS: "image",
    SPEECH: "audio",
}
"""Each task's kind of input, which is also the name of its field and of its flag."""

FULL_METHOD = "forward_full"
"""In a file for C++, the method that takes the optional inputs too."""
EMBED_METHOD = "embed"
"""It gives the embedding. One more output of `forward` would break those who unpack them."""


@dataclass(frozen=True)
class TaskRecord:
    name: str = ""
    """One of `TAKES`, or empty for a file with no task."""
    reason: str = ""
    """Why it has none."""
    output: str = "logits"
    """The output that holds the answer."""
    labels: list[str] = field(default_factory=list)
    """The name of each score of that output. For speech, these are the tokens."""
    activation: str = "softmax"
    pooling: list[str] = field(default_factory=list)
    """The steps by which the graph makes the embedding, for people to read."""
    text: TextSteps | None = None
    image: ImageSteps | None = None
    audio: SpeechSteps | None = None

    def to_bytes(self) -> bytes:
        return json.dumps({"version": VERSION, **dataclasses.asdict(self)}).encode()

    @classmethod
    def from_bytes(cls, content: bytes, origin: str) -> "TaskRecord":
        where = f"{origin}: the object {TASK!r}"
        try:
            found = from_json(dict[str, Any], json.loads(content), "it")
            if (version := from_json(int, found.get("version"), "version")) > VERSION:
                raise UnsupportedError(
                    f"{where} has version {version}, and this vkpte reads up to {VERSION}; "
                    "upgrade vkpte"
                )
            task: TaskRecord = from_json(cls, found, "it")
            if task.name and task.name not in TAKES:
                raise UnsupportedError(
                    f"{where} names the task {task.name!r:.80}, which this vkpte does not know; "
                    "upgrade vkpte"
                )
            _require_parts(task)
        except (ValueError, TypeError, RecursionError, FormatError) as error:
            raise FormatError(f"{where} is damaged: {error}; export the model again") from None
        return task


def _require_parts(task: TaskRecord) -> None:
    if task.activation not in ACTIVATIONS:
        raise FormatError(f"its activation is {task.activation!r:.80}")
    if task.name and getattr(task, TAKES[task.name]) is None:
        raise FormatError(f"it does not say how to prepare the {TAKES[task.name]}")
