"""`transcribe()`: a sound of any length, window by window."""

import dataclasses
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from time import perf_counter
from typing import Any

import numpy as np

from runtime_shim.generation import Completion, EncoderInput, Generator
from serialization import InputError
from vkpte.media.sounds import read_sound
from vkpte.speech.settings import OBJECT, SpeechSettings
from vkpte.speech.spectrogram import log_mel
from vkpte.speech.timestamps import Span, Timestamps


@dataclass(frozen=True)
class Utterance:
    start: float
    end: float
    """In seconds."""
    text: str


@dataclass(frozen=True)
class Transcript:
    text: str
    tokens: list[int]
    """As transformers' `generate` gives them: with timestamps, and without the end token."""
    language: str | None
    """Its code, whether it was chosen or detected. None for a model of one language."""
    segments: list[Utterance]
    """Without timestamps, one for the whole sound."""
    windows: list[Completion]
    """What the decoder did for each run of the encoder."""


def transcribe(
    generator: Generator,
    sound: Any,
    *,
    language: str | None = None,
    task: str | None = None,
    timestamps: bool | None = None,
    max_tokens: int | None = None,
    on_segment: Callable[[Utterance], object] | None = None,
    **sampling: Any,
) -> Transcript:
    """What is said in a sound file, or in an array at the model's rate.

    Args:
        language: a code or an English name. By default it is detected in the first window.
        task: "transcribe", or "translate" for English text.
        timestamps: find when each segment is said. A sound of over one window needs them.
        max_tokens: the most tokens for one window.
        on_segment: called with each segment as soon as it is known.
        sampling: `temperature`, `top_p`, `top_k`, `min_p`, `repetition_penalty` and `seed`.
    """
    if OBJECT not in generator.program.objects:
        raise InputError(f"{generator.origin} is no speech model of Whisper's kind")
    content = generator.program.objects[OBJECT]
    settings = SpeechSettings.from_bytes(content, generator.vocabulary, generator.origin)
    opening = settings.opening(language, task)
    samples = read_sound(sound, settings.rate)
    features = log_mel(samples, settings)
    job = _Job(generator, settings, features, _wants_timestamps(settings, features, timestamps))
    began = perf_counter()
    start = [job.detect_language() if token is None else token for token in opening]
    detecting = perf_counter() - began

    segments, tokens, windows, at = [], [], [], 0
    seconds, step = settings.hop / settings.rate, settings.frames_per_timestamp
    while at < features.shape[1]:
        windows.append(job.listen(at, start, max_tokens, sampling))
        spans, advance = job.spans(at, windows[-1])
        for span in spans:
            first, last = (round((at + time * step) * seconds, 2) for time in span[1:])
            last = last if job.has_timestamps else min(last, len(samples) / settings.rate)
            segments.append(Utterance(first, last, job.text_of(span.tokens)))
            tokens += span.tokens
            if on_segment:
                on_segment(segments[-1])
        at += advance
    # Detecting the language ran the encoder for the first window.
    windows[0] = dataclasses.replace(
        windows[0], prefill_seconds=windows[0].prefill_seconds + detecting
    )
    code = next((name for name, token in settings.languages.items() if token in start), None)
    return Transcript(job.text_of(tokens), tokens, code, segments, windows)


def _wants_timestamps(settings: SpeechSettings, features: np.ndarray, asked: bool | None) -> bool:
    is_long = features.shape[1] > settings.frames
    window = f"a sound of over {settings.frames * settings.hop / settings.rate:g} seconds"
    if is_long and asked is False:
        raise InputError(f"{window} needs timestamps, which say where each window ends")
    wanted = is_long or (settings.timestamps if asked is None else asked)
    if wanted and settings.no_timestamps is None:
        reason = f", which {window} needs" * is_long
        raise InputError(f"the model's generation config defines no timestamps{reason}")
    return wanted


@dataclass(frozen=True)
class _Job:
    generator: Generator
    settings: SpeechSettings
    features: np.ndarray
    has_timestamps: bool

    @property
    def _timestamps(self) -> Timestamps:
        off, ends = self.settings.no_timestamps, self.generator.settings.stop_tokens
        zero = sys.maxsize if off is None else off + 1
        return Timestamps(zero, min(ends, default=zero), self.settings.latest_start)

    def detect_language(self) -> int:
        tokens = sorted(set(self.settings.languages.values()))
        return tokens[self.generator.logits(self._window(0))[tokens].argmax()]

    def listen(
        self, at: int, opening: list[int], max_tokens: int | None, sampling: dict[str, Any]
    ) -> Completion:
        start = [*self.generator.settings.start_tokens, *opening]
        if not self.has_timestamps and self.settings.no_timestamps is not None:
            start.append(self.settings.no_timestamps)

        def restrict(ids: Sequence[int], logits: np.ndarray) -> None:
            self._timestamps.restrict(ids[len(start) :], logits)

        room = max(self.generator.context - len(start), 1)
        return self.generator.generate(
            dataclasses.replace(self._window(at), start=start),
            max_tokens=room if max_tokens is None else min(max_tokens, room),
            logits_processor=restrict if self.has_timestamps else None,
            **sampling,
        )

    def spans(self, at: int, window: Completion) -> tuple[list[Span], int]:
        """Its segments, and how many frames they cover."""
        tokens = window.tokens[:-1] if window.stop == "end" else window.tokens
        step = self.settings.frames_per_timestamp
        frames = min(self.features.shape[1] - at, self.settings.frames)
        spans, resume = self._timestamps.spans(tokens, frames // step)
        return spans, (resume or 0) * step or frames

    def text_of(self, tokens: list[int]) -> str:
        zero = self._timestamps.zero
        return self.generator.text_of([token for token in tokens if token < zero])

    def _window(self, at: int) -> EncoderInput:
        part = self.features[:, at : at + self.settings.frames]
        return EncoderInput(np.pad(part, [(0, 0), (0, self.settings.frames - part.shape[1])])[None])
