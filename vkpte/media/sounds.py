"""Reads a sound as one channel of float32 samples."""

import io
import os
from typing import Any

import numpy as np

from serialization.errors import FormatError, InputError
from serialization.io.byte_range import StrPath
from vkpte.media.reading import library, opened

_MOST_CHANNELS = 8
_BLOCK = 2**20


def read_sound(item: Any, rate: int) -> np.ndarray:
    """The sound as float32 [samples] at this rate. Several channels give their mean.

    Args:
        item: the path of a WAV, FLAC, MP3 or Ogg file, or an array of floats that is already at
            this rate: [samples], [samples, channels] or [channels, samples].
    """
    if isinstance(item, str | os.PathLike):
        name, (samples, found) = os.fspath(item), _decode(item)
    else:
        name, samples, found = "the sound", _mono(item), rate
    if not np.isfinite(samples).all():
        raise InputError(f"{name} has samples that are not finite")
    if found != rate:
        samples = library("soxr").resample(samples, found, rate)
    if not samples.size:
        raise InputError(f"{name} has no samples")
    return np.ascontiguousarray(samples, np.float32)


def _decode(path: StrPath) -> tuple[np.ndarray, int]:
    soundfile = library("soundfile")
    with opened(path) as file:
        content = io.BytesIO(file.read())  # The decoder seeks, which a pipe cannot.
    try:
        with soundfile.SoundFile(content) as sound:
            # A header may give any length, so memory is taken only for what is decoded.
            blocks = [np.empty(0, np.float32)]
            while len(block := sound.read(_BLOCK, "float32", always_2d=True)):
                blocks.append(block.mean(axis=1))
            return np.concatenate(blocks), sound.samplerate
    except soundfile.LibsndfileError as error:
        raise FormatError(
            f"{os.fspath(path)}: not a WAV, FLAC, MP3 or Ogg sound, or a damaged one: "
            f"{error.error_string}"
        ) from None


def _mono(item: Any) -> np.ndarray:
    if not hasattr(item, "__array__"):
        raise InputError(f"a sound is a path or an array, and this is a {type(item).__name__}")
    array = np.asarray(item)
    if array.dtype.kind != "f":
        raise InputError(f"the sound has dtype {array.dtype.name}; give floats from -1 to 1")
    if array.ndim == 2 and 0 < min(array.shape) <= _MOST_CHANNELS:
        array = array.mean(axis=int(np.argmin(array.shape)))
    if array.ndim != 1:
        raise InputError(
            f"the sound has shape {list(array.shape)}; give [samples], or two axes of which one "
            f"has up to {_MOST_CHANNELS} channels"
        )
    return array.astype(np.float32)
