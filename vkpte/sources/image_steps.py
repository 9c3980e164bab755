"""Describes an image processor as `ImageSteps`, and shows that the two agree."""

import dataclasses
import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
from PIL import Image

from serialization.errors import ExportError, first_line
from vkpte.media.images import RESAMPLINGS, ImageSteps
from vulkan_backend.compat.quiet import quiet

# Wide, tall and small, with margins that halve in every way.
_SHAPES = ((333, 500), (487, 301), (97, 120), (250, 259))
_LEVELS = 2.5
"""How far a pixel may be off, out of 255. torchvision's filters round apart from Pillow's."""
_USUAL_CROP = 224 / 256


def image_steps(image_processor: Any, channels: int = 3) -> ImageSteps:
    """Raises ExportError if the processor does something that the steps cannot describe.

    Its settings only suggest how it resizes. Its results decide, and give the rest.

    Args:
        channels: 1 for a model that takes grey images.
    """
    kind = type(image_processor).__name__
    # Noise shows a shift of one pixel, or another filter, as a large error.
    random = np.random.default_rng(0)
    images = [random.integers(256, size=(*shape, 3), dtype=np.uint8) for shape in _SHAPES]
    expected = [_process(image_processor, image, channels) for image in images]
    if len(shapes := {each.shape for each in expected}) > 1:
        raise ExportError(f"the size that its {kind} gives depends on the image")
    if len(shape := shapes.pop()) != 3 or shape[0] not in (1, 3):
        raise ExportError(f"its {kind} gives {list(shape)}, which is no RGB or grey image")

    def error(steps: ImageSteps) -> float:
        level = np.abs(steps.scale).reshape(-1, 1, 1)
        pairs = zip(images, expected, strict=True)
        return max(float(np.max(np.abs(steps.apply(a) - b) / level)) for a, b in pairs)

    try:
        base = _colour_steps(image_processor, shape, channels)
        errors = [(error(steps), steps) for steps in _candidates(image_processor, base)]
    except ValueError as cause:
        raise ExportError(f"its {kind} cannot be described: {cause}") from None
    least, best = min(errors, key=lambda pair: pair[0])
    if not least <= _LEVELS:
        raise ExportError(
            f"its {kind} does more than resize, crop, rescale and normalise: the nearest such "
            f"steps leave a pixel {least:.0f} levels off"
        )
    return best


def _process(processor: Any, pixels: np.ndarray, channels: int) -> np.ndarray:
    image = Image.fromarray(pixels).convert("L" if channels == 1 else "RGB")
    try:
        with quiet():
            made = processor(images=image, return_tensors="pt")["pixel_values"]
    except MemoryError:
        raise
    except Exception as error:
        raise ExportError(
            f"its {type(processor).__name__} gives no pixel_values: {first_line(error)}"
        ) from error
    return np.asarray(made[0], np.float64)


def _colour_steps(processor: Any, shape: tuple[int, ...], channels: int) -> ImageSteps:
    """Images of one colour show what becomes of each channel's values."""

    def middle(*colour: int) -> np.ndarray:
        made = _process(processor, np.full((*_SHAPES[0], 3), colour, np.uint8), channels)
        return made[:, shape[1] // 2, shape[2] // 2]

    black, white, red = middle(0, 0, 0), middle(255, 255, 255), middle(255, 0, 0)
    if (white == black).any():
        raise ValueError("it gives black and white the same value")
    colours = "L" if shape[0] == 1 else "BGR" if red[0] == black[0] else "RGB"
    scale = (white - black) / 255
    return ImageSteps(list(shape[1:]), [], scale.tolist(), black.tolist(), colours=colours)


def _candidates(processor: Any, base: ImageSteps) -> Iterator[ImageSteps]:
    """Many processors resize to more than their `size`, so that the crop is a share of it."""
    settings = getattr(processor, "data_config", None) or vars(processor)  # timm has the first.
    size = dict(settings.get("size") or {})
    named: list[list[Any]] = [[size.get("height"), size.get("width")], [size.get("shortest_edge")]]
    sizes = [each for each in (*named, base.size, base.size[:1]) if all(each)]
    shares = 1, settings.get("crop_pct") or _USUAL_CROP
    resizes = [tuple(int(side / share) for side in each) for share in shares for each in sizes]
    chosen = settings.get("interpolation", settings.get("resample"))
    chosen = RESAMPLINGS[chosen] if chosen in range(len(RESAMPLINGS)) else chosen
    resamplings = [chosen] if chosen in RESAMPLINGS else RESAMPLINGS
    options = itertools.product(dict.fromkeys([*resizes, ()]), resamplings, (False, True))
    for resize, resample, rounds in options:
        yield dataclasses.replace(
            base, resize=list(resize), resample=resample, rounds_margin=rounds
        )
