"""Describes an image processor as `ImageSteps`, and shows that the two agree.

A processor's settings only suggest how it resizes. Its results decide, and give the rest.
"""

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np
from PIL import Image

from runtime_shim.media.images import RESAMPLINGS, ImageSteps
from runtime_shim.media.sizing import Size, Sizing
from serialization.errors import ExportError, first_line
from vulkan_backend.compat.quiet import quiet

SHAPES = ((333, 500), (487, 301), (97, 120), (250, 259))
"""Wide, tall and small, with margins that halve in every way."""
MORE_SHAPES = ((131, 707), (1403, 1051), (450, 450), (811, 223))
"""These reach the bounds of a size that depends on the image."""
_LEVELS = 2.5
"""How far a pixel may be off, out of 255. torchvision's filters round apart from Pillow's."""
_USUAL_CROP = 224 / 256
_YOLOS_STEP = 16

_Candidate = TypeVar("_Candidate")


def image_steps(image_processor: Any, channels: int = 3) -> ImageSteps:
    """Raises ExportError if the processor does something that the steps cannot describe.

    Args:
        channels: 1 for a model that takes grey images.
    """
    kind = type(image_processor).__name__

    def process(pixels: np.ndarray) -> np.ndarray:
        image = Image.fromarray(pixels).convert("L" if channels == 1 else "RGB")
        try:
            with quiet():
                made = image_processor(images=image, return_tensors="pt")["pixel_values"]
        except MemoryError:
            raise
        except Exception as error:
            raise ExportError(f"its {kind} gives no pixel_values: {first_line(error)}") from error
        return np.asarray(made[0], np.float32)

    images = noise(SHAPES)
    expected = list(map(process, images))
    if len(shape := expected[0].shape) != 3 or shape[0] not in (1, 3):
        raise ExportError(f"its {kind} gives {list(shape)}, which is no RGB or grey image")
    settings = settings_of(image_processor)
    base = colour_steps(kind, lambda image: middle(process(image)))
    if all(each.shape == shape for each in expected):
        candidates = fixed_candidates(settings, base, shape[1:])
    else:
        images += (more := noise(MORE_SHAPES))
        expected += map(process, more)
        candidates = sized_candidates(settings, base)
    return nearest(kind, candidates, ImageSteps.apply, images, expected, base)


def noise(shapes: Iterable[Size]) -> list[np.ndarray]:
    """Noise shows a shift of one pixel, or another filter, as a large error."""
    random = np.random.default_rng(0)
    return [random.integers(256, size=(*shape, 3), dtype=np.uint8) for shape in shapes]


def settings_of(processor: Any) -> dict[str, Any]:
    settings = dict(getattr(processor, "data_config", None) or vars(processor))  # timm's is first.
    return settings | {"size": dict(settings.get("size") or {})}


def middle(pixels: np.ndarray) -> np.ndarray:
    """Each channel's value at the centre."""
    return pixels[:, pixels.shape[1] // 2, pixels.shape[2] // 2]


def colour_steps(kind: str, values_of: Callable[[np.ndarray], np.ndarray]) -> ImageSteps:
    """Steps that resize nothing. `values_of` gives what an image of one colour becomes."""
    black, white, red = (
        values_of(np.full((*SHAPES[0], 3), colour, np.uint8)).astype(np.float64)
        for colour in (0, 255, (255, 0, 0))
    )
    try:
        if (white == black).any():
            raise ValueError("it gives black and white the same value")
        colours = "L" if len(black) == 1 else "BGR" if red[0] == black[0] else "RGB"
        return ImageSteps([], [], ((white - black) / 255).tolist(), black.tolist(), colours=colours)
    except ValueError as cause:
        raise ExportError(f"its {kind} cannot be described: {cause}") from None


def nearest(
    kind: str,
    candidates: Iterable[_Candidate],
    apply: Callable[[_Candidate, np.ndarray], np.ndarray],
    images: Sequence[np.ndarray],
    expected: Sequence[np.ndarray],
    base: ImageSteps,
) -> _Candidate:
    """The candidate that makes the `expected` of the images. Raises ExportError if none does."""
    level = max(map(abs, base.scale))

    def error(candidate: _Candidate) -> float:
        worst = 0.0
        for image, wanted in zip(images, expected, strict=True):
            if (got := apply(candidate, image)).shape != wanted.shape:
                return math.inf
            if not (worst := max(float(np.abs(got - wanted).max()) / level, worst)) <= _LEVELS:
                break
        return worst

    try:
        errors = [(error(candidate), candidate) for candidate in candidates]
    except ValueError as cause:
        raise ExportError(f"its {kind} cannot be described: {cause}") from None
    if not errors or (best := min(errors, key=lambda pair: pair[0]))[0] == math.inf:
        raise ExportError(
            f"the size that its {kind} gives depends on the image, by a rule that is not handled"
        )
    if not best[0] <= _LEVELS:
        raise ExportError(
            f"its {kind} does more than resize, crop, rescale and normalise: the nearest such "
            f"steps leave a pixel {best[0]:.0f} levels off"
        )
    return best[1]


def resamplings(settings: Mapping[str, Any]) -> Sequence[str]:
    chosen = settings.get("interpolation", settings.get("resample"))
    chosen = RESAMPLINGS[chosen] if chosen in range(len(RESAMPLINGS)) else chosen
    return [chosen] if chosen in RESAMPLINGS else RESAMPLINGS


def fixed_candidates(
    settings: Mapping[str, Any], base: ImageSteps, result: Sequence[int]
) -> Iterator[ImageSteps]:
    """Many processors resize to more than their `size`, so that the crop is a share of it."""
    size = settings["size"]
    named: list[list[Any]] = [[size.get("height"), size.get("width")], [size.get("shortest_edge")]]
    sizes = [each for each in (*named, result, result[:1]) if all(each)]
    shares = 1, settings.get("crop_pct") or _USUAL_CROP
    resizes = [tuple(int(side / share) for side in each) for share in shares for each in sizes]
    options = itertools.product(dict.fromkeys([*resizes, ()]), resamplings(settings), (False, True))
    for resize, resample, rounds in options:
        yield dataclasses.replace(
            base, size=list(result), resize=list(resize), resample=resample, rounds_margin=rounds
        )


def sized_candidates(settings: Mapping[str, Any], base: ImageSteps) -> Iterator[ImageSteps]:
    """Steps that keep the image's aspect ratio."""
    size, sizings = settings["size"], []
    if all(edges := (size.get("shortest_edge"), size.get("longest_edge"))):
        sizings += [Sizing("edges", edges, step) for step in (1, _YOLOS_STEP)]
    if all(sides := (size.get("height"), size.get("width"))):
        sizings.append(Sizing("scale", sides, settings.get("ensure_multiple_of") or 1))
    for sizing, resample in itertools.product(sizings, resamplings(settings)):
        yield dataclasses.replace(base, sizing=sizing, resample=resample)
