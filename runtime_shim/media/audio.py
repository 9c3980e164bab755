"""Reads audio as one channel of float32 samples."""

import io
import itertools
import os
from collections.abc import Iterator
from numbers import Integral
from typing import Any

import numpy as np

from runtime_shim.media.reading import library, opened
from serialization.errors import FormatError, InputError
from serialization.io.byte_range import StrPath

_MOST_CHANNELS = 8
HIGHEST_RATE = 768_000


def read_audio(item: Any, rate: int) -> np.ndarray:
    """The audio as float32 [samples] at this rate. Several channels give their mean.

    Args:
        item: the path of a file that FFmpeg decodes, or an array of floats that is already at
            this rate: [samples], [samples, channels] or [channels, samples].
    """
    if not isinstance(rate, Integral) or not 0 < int(rate) <= HIGHEST_RATE:
        raise InputError(f"the rate is {rate!r}; give samples a second, from 1 to {HIGHEST_RATE}")
    if isinstance(item, str | os.PathLike):
        name, samples = os.fspath(item), _decode(item, int(rate))
    else:
        name, samples = "the audio", _mono(item)
    if not np.isfinite(samples).all():
        raise InputError(f"{name} has samples that are not finite")
    if not samples.size:
        raise InputError(f"{name} has no samples")
    return np.ascontiguousarray(samples, np.float32)


def _decode(path: StrPath, rate: int) -> np.ndarray:
    av, name = library("av"), os.fspath(path)
    with opened(path) as file:
        content = io.BytesIO(file.read())  # The decoder seeks, which a pipe cannot.
    try:
        # With no protocol allowed, a playlist cannot make FFmpeg open other files or addresses.
        options = {"protocol_whitelist": "none"}
        with av.open(content, container_options=options, metadata_errors="ignore") as container:
            if not container.streams.audio:
                raise FormatError(f"{name} holds no audio")
            frames = _frames(av, container)
            blocks = [frame.to_ndarray().mean(axis=0) for frame in _resampled(av, frames, rate)]
    except av.FFmpegError as error:
        raise FormatError(
            f"{name}: not an audio file, or a damaged one: {error.strerror}"
        ) from None
    return np.concatenate([np.empty(0, np.float32), *blocks])


def _frames(av: Any, container: Any) -> Iterator[Any]:
    for packet in container.demux(container.streams.best("audio")):
        try:
            yield from packet.decode()
        except av.InvalidDataError:
            # An MP3 may have tags between its frames, as joined files do. FFmpeg skips them too.
            if container.format.name != "mp3":
                raise


def _resampled(av: Any, frames: Iterator[Any], rate: int) -> Iterator[Any]:
    """Files that were joined may change their rate or channels, which takes a new resampler."""
    for _, alike in itertools.groupby(frames, lambda f: (f.rate, f.layout.name, f.format.name)):
        resampler = av.AudioResampler(format="fltp", rate=rate)
        for frame in itertools.chain(alike, [None]):
            yield from resampler.resample(frame)


def _mono(item: Any) -> np.ndarray:
    if not hasattr(item, "__array__"):
        raise InputError(f"audio is a path or an array, and this is a {type(item).__name__}")
    array = np.asarray(item)
    if array.dtype.kind != "f":
        raise InputError(f"the audio has dtype {array.dtype.name}; give floats from -1 to 1")
    if array.ndim == 2 and 0 < min(array.shape) <= _MOST_CHANNELS:
        array = array.mean(axis=int(np.argmin(array.shape)))
    if array.ndim != 1:
        raise InputError(
            f"the audio has shape {list(array.shape)}; give [samples], or two axes of which one "
            f"has up to {_MOST_CHANNELS} channels"
        )
    return array.astype(np.float32)
