"""The sizes to which image processors resize an image whose aspect ratio they keep.

A side that is off by one pixel moves every sample, so each rule rounds exactly where its
processors do. Export takes a rule only after comparing it with the checkpoint's own processor.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Literal

from msgspec import Meta

Size = tuple[int, int]
"""A height and a width."""
_Bound = Annotated[int, Meta(gt=0, le=2**40)]
Side = Annotated[int, Meta(gt=0, le=2**14)]


def _within_edges(height: int, width: int, shorter: int, longer: int, step: int) -> Size:
    """As for DETR: the shorter side becomes `shorter`, unless the other would pass `longer`."""
    short, long = sorted((height, width))
    exact = longer * short / long if long / short * shorter > longer else shorter
    if round(exact) != short:
        short, long = round(exact), int(exact * long / short)
    short, long = short // step * step, long // step * step
    return (long, short) if width < height else (short, long)


def _least_scaled(height: int, width: int, to_height: int, to_width: int, step: int) -> Size:
    """As for DPT: of the two scales that bring one side to its target, the one nearer to 1."""
    scale = min(to_height / height, to_width / width, key=lambda each: abs(1 - each))
    return round(scale * height / step) * step, round(scale * width / step) * step


def _within_area(height: int, width: int, least: int, most: int, step: int) -> Size:
    """As for Qwen: whole steps, with the count of pixels brought between the bounds."""
    rows, columns = round(height / step), round(width / step)
    if rows * columns * step**2 > most:
        shrink = math.sqrt(height * width / most)
        rows, columns = (max(1, math.floor(side / shrink / step)) for side in (height, width))
    elif rows * columns * step**2 < least:
        grow = math.sqrt(least / (height * width))
        rows, columns = (math.ceil(side * grow / step) for side in (height, width))
    return rows * step, columns * step


def _enlarged_within_area(height: int, width: int, least: int, most: int, step: int) -> Size:
    """As for GLM-4V: the same, once a side that is under one step has been brought up to that."""
    scale = max(step / height, step / width, 1)
    return _within_area(int(height * scale), int(width * scale), least, most, step)


def _longer_side(height: int, width: int, _: int, longer: int, step: int) -> Size:
    """As for SmolVLM: the longer side becomes `longer`, and the other is rounded up to a step."""
    other = max(math.ceil(other_side(height, width, longer) / step) * step, 1)
    return (other, longer) if width >= height else (longer, other)


def other_side(height: int, width: int, longer: int) -> int:
    """The shorter side of this shape, once its longer side is `longer`."""
    ratio = width / height
    return int(longer / ratio if width >= height else longer * ratio)


_RULES: dict[str, Callable[[int, int, int, int, int], Size]] = {
    "edges": _within_edges,
    "scale": _least_scaled,
    "area": _within_area,
    "enlarged-area": _enlarged_within_area,
    "longer": _longer_side,
}


@dataclass(frozen=True)
class Sizing:
    rule: Literal["edges", "scale", "area", "enlarged-area", "longer"]
    bounds: tuple[_Bound, _Bound]
    """The rule's two numbers."""
    step: Side = 1
    """The sides are multiples of this."""

    def size_for(self, height: int, width: int) -> Size:
        return _RULES[self.rule](height, width, *self.bounds, self.step)
