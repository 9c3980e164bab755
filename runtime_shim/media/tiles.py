"""Cuts an image into what one run of a vision tower takes: tiles, or a grid of patches."""

import math
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import numpy as np
from msgspec import Meta

from runtime_shim.media.images import ImageSteps
from runtime_shim.media.sizing import Side, Size, other_side

_Count = Annotated[int, Meta(gt=0, le=64)]


@dataclass(frozen=True)
class Tiling:
    """Square tiles, row by row. If there are several, the whole image follows as one more."""

    rule: Literal["cover", "nearest"]
    """As for SmolVLM, enough tiles to cover the resized image; or as for InternVL, the arrangement
    whose aspect ratio is nearest to the image's."""
    side: Side
    counts: tuple[_Count, _Count] = (1, 64)
    """The fewest and the most tiles of an arrangement that is chosen as the nearest."""

    def arrangement(self, height: int, width: int) -> Size:
        """The rows and columns for a resized image of this size."""
        if self.rule == "cover":
            long = math.ceil(max(height, width) / self.side)
            short = max(math.ceil(other_side(height, width, long * self.side) / self.side), 1)
            return (short, long) if width >= height else (long, short)
        least, most = self.counts
        shapes = [
            (count // columns, columns)
            for count in range(min(least, most), most + 1)
            for columns in range(1, count + 1)
            if count % columns == 0
        ]
        gaps = [abs(width / height - columns / rows) for rows, columns in shapes]
        nearest = [shape for shape, gap in zip(shapes, gaps, strict=True) if gap == min(gaps)]
        # Of arrangements with one ratio, it takes the largest that the image half fills.
        filled = [(r, c) for r, c in nearest if 2 * height * width > r * c * self.side**2]
        return filled[-1] if filled else nearest[0]

    def cut(self, image: Any, steps: ImageSteps) -> tuple[Size, list[np.ndarray]]:
        """The arrangement, and each tile as float32 [channels, side, side]."""
        side, (rows, columns) = self.side, self.arrangement(image.height, image.width)
        canvas = steps.resample_to(image, rows * side, columns * side)
        corners = [(x * side, y * side) for y in range(rows) for x in range(columns)]
        tiles = [canvas.crop((x, y, x + side, y + side)) for x, y in corners]
        if len(tiles) > 1:
            tiles.append(steps.resample_to(canvas if self.rule == "cover" else image, side, side))
        return (rows, columns), [steps.normalise(tile) for tile in tiles]


@dataclass(frozen=True)
class Patching:
    """The whole image as flat patches. Each square of `merge` by `merge` becomes one token."""

    side: Side
    merge: _Count
    frames: _Count
    """A tower that also reads video takes each patch this many times."""

    def cut(self, pixels: np.ndarray) -> tuple[Size, np.ndarray]:
        """The rows and columns of tokens, and float32 [tokens, a token's patches, values]."""
        (channels, height, width), side, merge = pixels.shape, self.side, self.merge
        rows, columns = height // (side * merge), width // (side * merge)
        blocks = pixels.reshape(channels, 1, rows, merge, side, columns, merge, side)
        patches = blocks.transpose(2, 5, 3, 6, 0, 1, 4, 7).repeat(self.frames, axis=5)
        return (rows, columns), patches.reshape(rows * columns, merge * merge, -1)
