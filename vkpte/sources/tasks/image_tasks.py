"""Describes what a model finds in an image, and shows that its processor reads it the same way."""

import dataclasses
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from serialization.errors import ExportError
from vkpte.tasks import images
from vkpte.tasks.record import BOXES, DEPTH, OBJECTS, SEGMENTS, TaskRecord

_SIZE = 97, 131
_TOP_KS = 100, 300
"""What processors keep by default, besides as many objects as the model has queries."""


def labels_of(config: Any) -> list[str]:
    return [str(config.id2label.get(at, f"LABEL_{at}")) for at in range(config.num_labels)]


def detection(model: Any, processor: Any, outputs: Any) -> TaskRecord:
    ours, theirs = _random(outputs, "logits", BOXES)
    found = _post_process(processor, "object_detection", theirs, threshold=0.0)
    order = found["scores"].argsort(descending=True)
    expected = torch.column_stack([found[key][order] for key in ("scores", "labels", "boxes")])
    queries, scores = ours["logits"].shape
    for most in None, queries, *_TOP_KS:
        numbers = [str(at) for at in range(scores - (most is None))]
        activation = "sigmoid" if most else "softmax"
        task = TaskRecord(OBJECTS, labels=numbers, activation=activation, most_objects=most)
        got = [
            [each["score"], int(each["label"]), *each["box"].values()]
            for each in images.objects_in(ours, task, _SIZE, 0.0)["objects"]
        ]
        # Boxes are whole pixels here.
        if np.shape(got) == expected.shape and np.allclose(
            got, expected, 0, [1e-5, 0, *[1.01] * 4]
        ):
            names = labels_of(model.config)
            names += [f"LABEL_{at}" for at in range(len(names), len(numbers))]
            return dataclasses.replace(task, labels=names[: len(numbers)])
    raise _differs(processor, "object_detection")


def segmentation(model: Any, processor: Any, outputs: Any) -> TaskRecord:
    ours, theirs = _random(outputs, "logits")
    task = TaskRecord(SEGMENTS, labels=labels_of(model.config), activation="none")
    expected = _post_process(processor, "semantic_segmentation", theirs).numpy()
    # Rounding may decide a tie between two labels.
    if np.mean(images.segments_in(ours, task, _SIZE)["mask"] != expected) > 1e-3:
        raise _differs(processor, "semantic_segmentation")
    return task


def depth(model: Any, processor: Any, outputs: Any) -> TaskRecord:
    task = TaskRecord(DEPTH, output="predicted_depth", activation="none")
    ours, theirs = _random(outputs, task.output)
    expected = _post_process(processor, "depth_estimation", theirs)[task.output]
    if not np.allclose(images.depth_in(ours, task, _SIZE)["depth"], expected, 0, 1e-2):
        raise _differs(processor, "depth_estimation")
    return task


def _random(outputs: Any, *names: str) -> tuple[dict[str, np.ndarray], Any]:
    """Noise in the outputs' shapes, for each side. A model's own may be flat, and hide a fault."""
    for name in (name for name in names if outputs.get(name) is None):
        raise ExportError(f"it has no output {name!r}")
    random = torch.Generator().manual_seed(0)
    made = {name: torch.rand(outputs[name].shape, generator=random) for name in names}
    made |= {name: 6 * made[name] - 5 for name in names[:1]}
    return {name: made[name][0].numpy() for name in names}, SimpleNamespace(**made)


def _post_process(processor: Any, what: str, outputs: Any, **options: Any) -> Any:
    if (method := getattr(processor, f"post_process_{what}", None)) is None:
        raise ExportError(f"its {type(processor).__name__} has no post_process_{what}")
    return method(outputs, target_sizes=[_SIZE], **options)[0]


def _differs(processor: Any, what: str) -> ExportError:
    kind = type(processor).__name__
    return ExportError(f"post_process_{what} of its {kind} works in a way that is not handled")
