"""From a model's outputs to what it found in an image, in that image's own pixels."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from runtime_shim.media.sizing import Size
from vkpte.tasks.record import BOXES, TaskRecord
from vkpte.tasks.scores import scores_of

Outputs = Mapping[str, np.ndarray]
"""One item's outputs, without the batch axis."""
Taps = tuple[np.ndarray, np.ndarray]
"""For each new sample, the indices of the old ones that it reads, and their weights."""

THRESHOLD = 0.5
CORNERS = "xmin", "ymin", "xmax", "ymax"
_BAND = 1 << 17
"""How many pixels are resampled at a time, since each may have hundreds of scores."""
_CUBIC = -0.75


def objects_in(outputs: Outputs, task: TaskRecord, size: Size, threshold: float) -> dict[str, Any]:
    scores = scores_of(outputs[task.output], task.activation)
    if task.most_objects:
        best = np.argsort(-scores, axis=None, kind="stable")[: task.most_objects]
        boxes, labels = np.unravel_index(best, scores.shape)
    else:
        boxes = np.argsort(-scores[:, :-1].max(axis=1), kind="stable")
        labels = scores[boxes, :-1].argmax(axis=1)
    centres, halves = outputs[BOXES][:, :2], outputs[BOXES][:, 2:] / 2
    corners = np.hstack([centres - halves, centres + halves]) * np.array(size[::-1] * 2, np.float32)
    found = [
        {
            "label": task.labels[label],
            "score": float(scores[box, label]),
            "box": dict(zip(CORNERS, map(int, corners[box]), strict=True)),
        }
        for box, label in zip(boxes, labels, strict=True)
        if scores[box, label] > threshold
    ]
    return {"objects": found}


def segments_in(outputs: Outputs, task: TaskRecord, size: Size) -> dict[str, Any]:
    """Each pixel gets the label whose bilinearly enlarged score is the highest."""
    logits, mask = outputs[task.output], np.empty(size, np.int32)
    rows, columns = (
        _taps(*sides, _linear, 1) for sides in zip(logits.shape[1:], size, strict=True)
    )
    for band in _bands(size):
        lines = _resampled(logits, (rows[0][band], rows[1][band]), axis=1)
        # Between two columns, a label cannot win if it stays below another's lower end.
        pairs = lines[..., np.unique(columns[0], axis=0)]
        rivals = np.flatnonzero((pairs.max(-1) >= pairs.min(-1).max(0)).any(axis=(1, 2)))
        mask[band] = rivals[_resampled(lines[rivals], columns, axis=2).argmax(0)]
    shares = np.bincount(mask.ravel()) / mask.size
    labels = [
        {"label": task.labels[at], "id": int(at), "share": float(shares[at])}
        for at in np.argsort(-shares, kind="stable")
        if shares[at]
    ]
    return {"mask": mask, "labels": labels}


def depth_in(outputs: Outputs, task: TaskRecord, size: Size) -> dict[str, Any]:
    """The model's map, enlarged bicubically."""
    depth = outputs[task.output]
    for axis, side in enumerate(size):
        depth = _resampled(depth, _taps(depth.shape[axis], side, _cubic, 2), axis)
    return {"depth": depth}


def _bands(size: Size) -> Iterator[slice]:
    step = max(_BAND // size[1], 1)
    return (slice(top, top + step) for top in range(0, size[0], step))


def _linear(distance: np.ndarray) -> np.ndarray:
    return 1 - distance


def _cubic(x: np.ndarray) -> np.ndarray:
    inner = 1 + x**2 * ((_CUBIC + 2) * x - _CUBIC - 3)
    return np.where(x <= 1, inner, _CUBIC * (x - 1) * (x - 2) ** 2)


def _taps(old: int, new: int, kernel: Callable[[np.ndarray], np.ndarray], reach: int) -> Taps:
    """As torch interpolates: centres align, edges repeat, and shrinking does not filter."""
    centres = (np.arange(new) + 0.5) * old / new - 0.5
    indices = np.floor(centres).astype(np.intp)[:, None] + np.arange(1 - reach, 1 + reach)
    return indices.clip(0, old - 1), kernel(np.abs(indices - centres[:, None])).astype(np.float32)


def _resampled(values: np.ndarray, taps: Taps, axis: int) -> np.ndarray:
    along = (-1, *[1] * (values.ndim - axis - 1))
    terms = zip(taps[0].T, taps[1].T, strict=True)
    return np.asarray(sum(values.take(at, axis) * weights.reshape(along) for at, weights in terms))
