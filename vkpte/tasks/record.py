"""The object in which a file says what it is for, and how to prepare its inputs."""

from dataclasses import dataclass, field
from typing import Annotated, NamedTuple

from msgspec import Meta

from runtime_shim.media.images import ImageSteps
from serialization.errors import UnsupportedError
from serialization.io.records import JsonRecord
from vkpte.tasks.ctc import SpeechSteps
from vkpte.tasks.scores import ACTIVATIONS
from vkpte.tasks.texts import TextSteps

TASK = "task.json"

EMBEDDING = "embedding"
TEXT_LABELS = "text-classification"
TOKEN_LABELS = "token-classification"
IMAGE_LABELS = "image-classification"
SPEECH = "speech-recognition"
OBJECTS = "object-detection"
SEGMENTS = "semantic-segmentation"
DEPTH = "depth-estimation"
IMAGE_EMBEDDING = "image-embedding"
IMAGE_AND_TEXT = "image-and-text"

MAIN_INPUTS = {"text": "input_ids", "image": "pixel_values", "audio": "input_values"}
"""By the kind of item, which is also the name of its field in the record and of its flag."""


class TaskKind(NamedTuple):
    takes: tuple[str, ...]
    """The kinds of item."""
    ranks: tuple[int, ...]
    """How many axes its output may have."""
    label_axis: int | None = None
    """The axis of that output that has a score for each label."""


TASKS = {
    EMBEDDING: TaskKind(("text",), (2,)),
    TEXT_LABELS: TaskKind(("text",), (2,), -1),
    TOKEN_LABELS: TaskKind(("text",), (3,), -1),
    IMAGE_LABELS: TaskKind(("image",), (2,), -1),
    SPEECH: TaskKind(("audio",), (3,), -1),
    OBJECTS: TaskKind(("image",), (3,), -1),
    SEGMENTS: TaskKind(("image",), (4,), 1),
    DEPTH: TaskKind(("image",), (3,)),
    IMAGE_EMBEDDING: TaskKind(("image",), (2, 3, 4)),
    IMAGE_AND_TEXT: TaskKind(("image", "text"), (2,)),
}

FULL_METHOD = "forward_full"
"""In a file for C++, the method that takes the optional inputs too."""
EMBED_METHOD = "embed"
"""It gives the embedding. One more output of `forward` would break those who unpack them."""
TOWER_METHODS = {"image": "embed_image", "text": "embed_text"}
"""The same for each half of a model of images and text."""
TASK_METHODS = (EMBED_METHOD, *TOWER_METHODS.values())
BOXES = "pred_boxes"
"""A detector's second output: each box's centre and size, as shares of the image's sides."""

_Finite = Annotated[float, Meta(gt=-1e30, lt=1e30)]


@dataclass
class TaskRecord(JsonRecord):
    NOUN = f"object {TASK!r}"

    name: str = ""
    """One of `TASKS`, or empty for a file with no task."""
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
    most_objects: Annotated[int, Meta(gt=0)] | None = None
    """A detector with this keeps so many pairs of a box and a label. One without gives each box its
    best label, and its last score stands for no object."""
    logit_scale: _Finite = 1.0
    logit_bias: _Finite = 0.0
    """With `logit_scale`, it turns the cosine of an image and a text into their logit."""

    waveform_rate: Annotated[int, Meta(gt=0, le=768_000)] | None = None
    """The samples a second of the output `waveform`, in a model that speaks."""

    @property
    def takes(self) -> tuple[str, ...]:
        """The kinds of item. A file with no task needs one of each, and may take only arrays."""
        if self.name:
            return TASKS[self.name].takes
        return tuple(kind for kind in MAIN_INPUTS if getattr(self, kind))

    def validate(self) -> None:
        if self.name and self.name not in TASKS:
            raise UnsupportedError(
                f"the file's {self.NOUN} names the task {self.name!r:.80}, which this vkpte does "
                "not know; upgrade vkpte"
            )
        if self.activation not in ACTIVATIONS:
            raise ValueError(f"its activation is {self.activation!r:.80}")
        for kind in (kind for kind in self.takes if getattr(self, kind) is None):
            raise ValueError(f"it does not say how to prepare the {kind}")
