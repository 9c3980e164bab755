"""Whisper's log-mel spectrogram."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from vkpte.speech.settings import SpeechSettings

_DECADES = 8
"""How far below the loudest point the spectrogram reaches."""


def log_mel(samples: np.ndarray, settings: SpeechSettings) -> np.ndarray:
    """float32 [filters, frames]. Silence fills the audio up to one window."""
    fft, hop = settings.fft, settings.hop
    samples = np.pad(samples, (0, max(settings.frames * hop - len(samples), 0)))
    frames = sliding_window_view(np.pad(samples, fft // 2, "reflect"), fft)[::hop][:-1]
    taper = np.hanning(fft + 1)[:-1]
    result = np.empty((len(settings.filters), len(frames)), np.float32)
    for start in range(0, len(frames), settings.frames):
        part = slice(start, start + settings.frames)
        power = np.abs(np.fft.rfft(frames[part] * taper)) ** 2
        for row, mel in zip(result, settings.filters, strict=True):
            energy = power[:, mel.first : mel.first + len(mel.weights)] @ mel.weights
            row[part] = np.log10(np.maximum(energy, 1e-10))
    np.maximum(result, result.max() - _DECADES, out=result)
    result /= 4
    result += 1
    return result
