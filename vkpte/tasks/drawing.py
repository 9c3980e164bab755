"""Draws an answer for people to look at: a detector's boxes, a mask, or a map of depth."""

import colorsys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from runtime_shim.media.images import read_image
from runtime_shim.media.reading import library
from serialization.io.atomic import atomic_write
from vkpte.tasks.images import CORNERS
from vkpte.tasks.record import DEPTH, OBJECTS, SEGMENTS

DRAWN = OBJECTS, SEGMENTS, DEPTH
FORMATS = {".png": "PNG", ".jpg": "JPEG", ".jpeg": "JPEG"}
_Colour = tuple[int, ...]
_Tag = tuple[str, float, float, _Colour]
"""A text, its place, and the colour behind it."""
_GOLDEN = 0.618034
_DEPTH_COLOURS = (10, 5, 40), (110, 25, 110), (220, 80, 60), (250, 190, 50), (255, 255, 215)
_NAMED_SHARE = 0.005
"""A label with less of the image is not named in it."""


def draw(item: Any, answer: Mapping[str, Any], path: Path) -> None:
    if "depth" in answer:
        image = _depth(answer["depth"])
    elif "mask" in answer:
        image = _mask(read_image(item), answer["mask"], answer["labels"])
    else:
        image = _boxes(read_image(item), answer["objects"])
    with atomic_write(path) as file:
        image.save(file, FORMATS[path.suffix.lower()])


def _colour(number: int) -> _Colour:
    """Light, so that black text reads on it, and far from its neighbours in hue."""
    rgb = colorsys.hsv_to_rgb(number * _GOLDEN % 1, 0.65 - 0.25 * (number // 5 % 2), 1)
    return tuple(round(255 * value) for value in rgb)


def _write(image: Any, tags: Sequence[_Tag], anchor: str) -> None:
    """Each tag moves into the image, and down past the earlier ones that it would cover."""
    pen = library("PIL.ImageDraw").Draw(image)
    font = library("PIL.ImageFont").load_default(max(12, max(image.size) // 50))
    taken: list[tuple[float, ...]] = []
    for label, x, y, colour in tags:
        text = f" {' '.join(label.split())} "
        left, top, right, bottom = np.add(pen.textbbox((x, y), text, font, anchor), (0, -2, 0, 2))
        dx = max(-left, min(0, image.width - right))
        dy = max(-top, min(0, image.height - bottom))
        for x0, y0, x1, y1 in sorted(taken, key=lambda box: box[1]):
            if left + dx < x1 and x0 < right + dx and top + dy < y1 and y0 < bottom + dy:
                dy = y1 - top
        taken.append((left + dx, top + dy, right + dx, bottom + dy))
        pen.rectangle(taken[-1], colour)
        pen.text((x + dx, y + dy), text, "black", font, anchor)


def _boxes(image: Any, objects: Sequence[Mapping[str, Any]]) -> Any:
    names = list(dict.fromkeys(each["label"] for each in objects))
    pen, width = library("PIL.ImageDraw").Draw(image), max(2, max(image.size) // 300)
    tags: list[_Tag] = []
    for each in reversed(objects):  # The best are drawn last, on top.
        corners = np.reshape([each["box"][name] for name in CORNERS], (2, 2))
        left, top, right, bottom = np.sort(corners, 0).clip(0, np.subtract(image.size, 1)).flat
        colour = _colour(names.index(each["label"]))
        pen.rectangle((left, top, right, bottom), outline=colour, width=width)
        tags.append((f"{each['label']} {each['score']:.2f}", left, top, colour))
    _write(image, tags[::-1], "lb")
    return image


def _mask(image: Any, mask: np.ndarray, labels: Sequence[Mapping[str, Any]]) -> Any:
    pillow, palette = library("PIL.Image"), np.zeros((mask.max() + 1, 3), np.uint8)
    palette[[each["id"] for each in labels]] = [_colour(at) for at in range(len(labels))]
    image = pillow.blend(image, pillow.fromarray(palette[mask]), 0.55)
    tags: list[_Tag] = []
    for at, each in enumerate(labels):
        if each["share"] >= _NAMED_SHARE:
            # The middle of the label's longest run lies inside it, which its centroid may not.
            inside = mask == each["id"]
            y = int(np.median(np.nonzero(inside)[0]).round())
            y = y if inside[y].any() else int(inside.sum(axis=1).argmax())
            runs = np.flatnonzero(np.diff(inside[y], prepend=False, append=False)).reshape(-1, 2)
            tags.append((each["label"], runs[np.diff(runs).argmax()].mean(), y, _colour(at)))
    _write(image, tags, "mm")
    return image


def _depth(depth: np.ndarray) -> Any:
    """From dark at the least value to light at the greatest."""
    levels = np.linspace(depth.min(), depth.max(), len(_DEPTH_COLOURS))
    channels = [np.interp(depth, levels, c).astype(np.uint8) for c in np.transpose(_DEPTH_COLOURS)]
    return library("PIL.Image").fromarray(np.stack(channels, axis=-1))
