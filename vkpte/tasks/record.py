"""The object in which a file says what it is for, and how to prepare its inputs."""

from dataclasses import dataclass, field

from serialization.errors import UnsupportedError
from serialization.io.records import JsonRecord
from vkpte.media.images import ImageSteps
from vkpte.tasks.ctc import SpeechSteps
from vkpte.tasks.scores import ACTIVATIONS
from vkpte.tasks.texts import TextSteps

TASK = "task.json"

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


@dataclass
class TaskRecord(JsonRecord):
    NOUN = f"object {TASK!r}"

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

    def validate(self) -> None:
        if self.name and self.name not in TAKES:
            raise UnsupportedError(
                f"the file's {self.NOUN} names the task {self.name!r:.80}, which this vkpte does "
                "not know; upgrade vkpte"
            )
        if self.activation not in ACTIVATIONS:
            raise ValueError(f"its activation is {self.activation!r:.80}")
        if self.name and getattr(self, TAKES[self.name]) is None:
            raise ValueError(f"it does not say how to prepare the {TAKES[self.name]}")
