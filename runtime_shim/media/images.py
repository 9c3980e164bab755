"""Reads an image, and prepares it as a model's image processor would."""

import io
import math
import os
import warnings
from dataclasses import dataclass
from typing import Any, BinaryIO

import numpy as np

from runtime_shim.media.reading import library, opened
from runtime_shim.media.sizing import Sizing
from runtime_shim.notes import InputNote
from serialization.errors import FormatError, InputError, first_line

RESAMPLINGS = ("nearest", "lanczos", "bilinear", "bicubic", "box", "hamming")
"""Pillow's filters, in the order of the numbers that configurations give them."""

_COLOURS = {"RGB": 3, "BGR": 3, "L": 1}
_LONGEST_SIDE = 2**14
_MOST_PIXELS = 2**28


@dataclass(frozen=True)
class ImageSteps:
    """Resize, crop the middle, then turn each channel's bytes into `byte * scale + offset`."""

    size: list[int]
    """The result's height and width, or nothing to keep the resized image's. An image that is
    smaller after resizing gets black edges."""
    resize: list[int]
    """A height and a width, or one length for the shorter side, or nothing."""
    scale: list[float]
    offset: list[float]
    """With `scale`, this is rescaling and normalising in one."""
    resample: str = "bilinear"
    colours: str = "RGB"
    """The result's channels: RGB, BGR, or L for grey."""
    rounds_margin: bool = False
    """An odd margin is halved to the nearest even number, as in torchvision, and not downwards."""
    sizing: Sizing | None = None
    """In place of `resize`, a rule by which the size depends on the image's."""

    def __post_init__(self) -> None:
        channels = _COLOURS.get(self.colours)
        valid = {
            "size": len(self.size) in (0, 2) and all(0 < s <= _LONGEST_SIDE for s in self.size),
            "resize": len(self.resize) <= 2 and all(0 < s <= _LONGEST_SIDE for s in self.resize),
            "resample": self.resample in RESAMPLINGS,
            "colours": channels is not None,
            "scale": len(self.scale) == channels and all(map(math.isfinite, self.scale)),
            "offset": len(self.offset) == channels and all(map(math.isfinite, self.offset)),
        }
        for name in (name for name in valid if not valid[name]):
            raise ValueError(f"the image's {name} is invalid: {getattr(self, name)!r:.80}")

    def apply(self, item: Any) -> np.ndarray:
        """float32 [channels, height, width], from whatever `read_image` takes."""
        image = self.resized(item)
        if self.size:
            height, width = self.size
            left, top = self._margin(image.width - width), self._margin(image.height - height)
            image = image.crop((left, top, left + width, top + height))
        return self.normalise(image)

    def resized(self, item: Any) -> Any:
        """The PIL image, before the crop."""
        image = read_image(item)
        if self.colours == "L":
            image = image.convert("L")
        return self.resample_to(image, *self.resized_size(image.height, image.width))

    def resample_to(self, image: Any, height: int, width: int) -> Any:
        return image.resize((width, height), RESAMPLINGS.index(self.resample))

    def normalise(self, image: Any) -> np.ndarray:
        pixels = np.atleast_3d(np.asarray(image))
        if self.colours == "BGR":
            pixels = pixels[..., ::-1]
        values = pixels * np.array(self.scale) + np.array(self.offset)
        return np.ascontiguousarray(values.transpose(2, 0, 1), np.float32)

    def resized_size(self, height: int, width: int) -> tuple[int, int]:
        if self.sizing:
            size = self.sizing.size_for(height, width)
        elif len(self.resize) == 1:
            short = self.resize[0]
            long = int(short * max(width, height) / min(width, height))
            size = (long, short) if width <= height else (short, long)
        else:
            return (self.resize[0], self.resize[1]) if self.resize else (height, width)
        if not 0 < math.prod(size) <= _MOST_PIXELS:
            raise InputError(
                f"an image of {width} by {height} pixels is too narrow to be resized to "
                f"{size[1]} by {size[0]}; crop it"
            )
        return size

    def _margin(self, spare: int) -> int:
        if not self.rounds_margin:
            return spare // 2
        return round(spare / 2) if spare >= 0 else -(-spare // 2)


def read_image(item: Any) -> Any:
    """An upright RGB image. As in transformers' pipelines, transparency is left out.

    Args:
        item: a path, a file in a BytesIO, a PIL image, or uint8 [height, width] or
            [height, width, channels].
    """
    pillow = library("PIL.Image")
    if isinstance(item, str | os.PathLike):
        with opened(item) as file:
            return _decode(file, os.fspath(item))
    if isinstance(item, io.BytesIO):
        return _decode(item, "the image")
    if not isinstance(item, pillow.Image):
        item = _from_array(item)
    return _upright_rgb(item, "the image")


def _decode(file: BinaryIO, name: str) -> Any:
    pillow = library("PIL.Image")
    library("pillow_heif").register_heif_opener()
    try:
        image = pillow.open(file)
    except pillow.UnidentifiedImageError:
        raise FormatError(f"{name}: not an image in a format that Pillow reads") from None
    except (OSError, ValueError, pillow.DecompressionBombError) as error:
        raise FormatError(f"{name}: cannot read the image: {first_line(error)}") from None
    return _upright_rgb(image, name)


def _upright_rgb(image: Any, name: str) -> Any:
    turn = library("PIL.ImageOps").exif_transpose
    if not (image.width and image.height):
        raise InputError(f"{name} has no pixels")
    try:
        image = turn(image)  # This is where the pixels are decoded.
    except (OSError, ValueError, SyntaxError, EOFError, RuntimeError) as error:
        raise FormatError(f"{name} is damaged or cut short: {first_line(error)}") from None
    # Pillow clips deeper greys at 255, which makes most such images white.
    if image.mode.startswith("I;16"):
        message = f"{name} has 16-bit greys, which are scaled to 8 bits; transformers clips them"
        warnings.warn(message, InputNote, stacklevel=2)
        image = _from_array((np.asarray(image) >> 8).astype(np.uint8))
    elif image.mode in ("I", "F"):
        raise InputError(f"{name} has 32-bit pixels, which have no fixed range; save it in 8 bits")
    elif image.mode == "P":
        image = image.convert("RGBA")  # Pillow warns if a palette's transparency goes at once.
    return image.convert("RGB")


def _from_array(item: Any) -> Any:
    if not hasattr(item, "__array__"):
        raise InputError(
            f"an image is a path, a PIL image or an array, and this is a {type(item).__name__}"
        )
    array = np.asarray(item)
    if array.ndim == 3 and array.shape[2] == 1:
        array = array[..., 0]
    if array.dtype != np.uint8 or array.ndim < 2 or array.shape[2:] not in ((), (3,), (4,)):
        raise InputError(
            f"the image is {array.dtype.name}{list(array.shape)}; give uint8 [height, width], "
            "or [height, width, channels] with 1, 3 or 4 channels"
        )
    return library("PIL.Image").fromarray(array)
