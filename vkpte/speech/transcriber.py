"""`transcribe()`: audio of any length, window by window."""

import dataclasses
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from numbers import Real
from time import perf_counter
from typing import Any

import numpy as np

from runtime_shim.generation import Completion, EncoderInput, Generator
from runtime_shim.generation.sampling import check_sampling
from runtime_shim.media.audio import read_audio
from serialization import InputError
from vkpte.speech.fallback import Likelihood, compression_ratio, log_softmax
from vkpte.speech.settings import OBJECT, SpeechSettings
from vkpte.speech.spectrogram import log_mel
from vkpte.speech.timestamps import Span, Timestamps

_HOT = 0.5
"""Text that was sampled at this temperature or above is no prompt for the next window."""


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
    """Without timestamps, one for the whole audio. A window that is judged silent has none."""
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
    temperature: float | Sequence[float] | None = None,
    compression_ratio_threshold: float | None = None,
    logprob_threshold: float | None = None,
    no_speech_threshold: float | None = None,
    condition_on_prev_tokens: bool | None = None,
    **sampling: Any,
) -> Transcript:
    """What is said in an audio file, or in an array at the model's rate.

    An option that is None takes the value in the model's generation config.

    Args:
        language: a code or an English name. By default it is detected in the first window.
        task: "transcribe", or "translate" for English text.
        timestamps: find when each segment is said. Audio of over one window needs them.
        max_tokens: the most tokens for one window.
        on_segment: called with each segment as soon as it is known.
        temperature: 0 is greedy. With several, a window that fails a threshold is decoded again
            at the next.
        compression_ratio_threshold: a window fails if its tokens compress better than this.
        logprob_threshold: a window fails if its tokens' mean log-probability is below this.
        no_speech_threshold: such a window is left out if silence is likelier than this.
        condition_on_prev_tokens: give each window the text before it as a prompt.
        sampling: `top_p`, `top_k`, `min_p`, `repetition_penalty`, `seed` and `num_beams`.
    """
    if OBJECT not in generator.program.objects:
        raise InputError(f"{generator.origin} is no speech model of Whisper's kind")
    content = generator.program.objects[OBJECT]
    settings = SpeechSettings.for_model(content, generator.vocabulary, generator.origin)
    settings = _with_options(
        settings,
        temperature,
        condition_on_prev_tokens,
        compression_ratio_threshold=compression_ratio_threshold,
        logprob_threshold=logprob_threshold,
        no_speech_threshold=no_speech_threshold,
    )
    opening = settings.opening(language, task)
    samples = read_audio(sound, settings.rate)
    features = log_mel(samples, settings)
    has_timestamps = _wants_timestamps(settings, features, timestamps)
    job = _Job(generator, settings, features, has_timestamps, max_tokens, sampling)
    began = perf_counter()
    start = [job.detect_language() if token is None else token for token in opening]
    detecting = perf_counter() - began

    segments: list[Utterance] = []
    tokens, windows, at = [], [], 0
    seconds, step = settings.hop / settings.rate, settings.frames_per_timestamp
    earlier: list[int] = []
    is_conditioned = False
    while at < features.shape[1]:
        prompt = job.prompt(earlier) if is_conditioned and segments else []
        window, used_temperature, is_silent = job.listen(at, prompt, start)
        windows.append(window)
        is_conditioned = settings.condition_on_prev_tokens and used_temperature < _HOT
        spans, advance = ([], settings.frames) if is_silent else job.spans(at, window)
        for span in spans:
            first, last = (round((at + time * step) * seconds, 2) for time in span[1:])
            last = last if job.has_timestamps else min(last, len(samples) / settings.rate)
            segments.append(Utterance(first, last, job.text_of(span.tokens)))
            tokens += span.tokens
            earlier += job.without_repeated_timestamp(span.tokens)
            if on_segment:
                on_segment(segments[-1])
        at += advance
    # Detecting the language ran the encoder for the first window.
    windows[0] = dataclasses.replace(
        windows[0], prefill_seconds=windows[0].prefill_seconds + detecting
    )
    code = next((name for name, token in settings.languages.items() if token in start), None)
    return Transcript(job.text_of(tokens), tokens, code, segments, windows)


def _with_options(
    settings: SpeechSettings, temperature: Any, is_conditioned: bool | None, **thresholds: Any
) -> SpeechSettings:
    given = {name: value for name, value in thresholds.items() if value is not None}
    for name, value in given.items():
        if not isinstance(value, Real) or np.isnan(float(value)):
            raise InputError(f"{name} is {value!r}; give a number")
    if temperature is not None:
        several = temperature if isinstance(temperature, list | tuple) else [temperature]
        if not several or None in several:
            raise InputError(f"the temperature is {temperature!r}; give one number or more")
        given["temperatures"] = [check_sampling(t, None, None)["temperature"] for t in several]
    if is_conditioned is not None:
        given["condition_on_prev_tokens"] = is_conditioned
    settings = dataclasses.replace(settings, **given)
    settings.check_thresholds()
    return settings


def _wants_timestamps(settings: SpeechSettings, features: np.ndarray, asked: bool | None) -> bool:
    is_long = features.shape[1] > settings.frames
    window = f"audio of over {settings.frames * settings.hop / settings.rate:g} seconds"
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
    max_tokens: int | None
    sampling: dict[str, Any]

    @property
    def _timestamps(self) -> Timestamps:
        off, ends = self.settings.no_timestamps, self.generator.settings.stop_tokens
        zero = sys.maxsize if off is None else off + 1
        return Timestamps(zero, min(ends, default=zero), self.settings.latest_start)

    def detect_language(self) -> int:
        tokens = sorted(set(self.settings.languages.values()))
        return tokens[self.generator.logits(self._window(0))[tokens].argmax()]

    def prompt(self, earlier: list[int]) -> list[int]:
        """The end of the earlier text, which may take half of the context."""
        first = self.settings.previous_start
        return [*([] if first is None else [first]), *earlier[1 - self.generator.context // 2 :]]

    def without_repeated_timestamp(self, tokens: list[int]) -> list[int]:
        return tokens[:-1] if len(tokens) > 2 and tokens[-2] >= self._timestamps.zero else tokens

    def listen(
        self, at: int, prompt: list[int], opening: list[int]
    ) -> tuple[Completion, float, bool]:
        """A window's text, the temperature that gave it, and whether the window is silent."""
        settings, window = self.settings, self._window(at)
        first = [*prompt, *self.generator.settings.start_tokens]
        start = [*first, *opening]
        if not self.has_timestamps and settings.no_timestamps is not None:
            start.append(settings.no_timestamps)
        for temperature in settings.temperatures:
            text, is_unlikely = self._decode(dataclasses.replace(window, start=start), temperature)
            if is_unlikely and self._is_silent(dataclasses.replace(window, start=first)):
                return text, temperature, True
            limit, vocabulary = settings.compression_ratio_threshold, self.generator.vocabulary
            is_loop = limit is not None and compression_ratio(text.tokens, vocabulary) > limit
            if not (is_unlikely or is_loop):
                break
        return text, temperature, False

    def _decode(self, window: EncoderInput, temperature: float) -> tuple[Completion, bool]:
        """The text, and whether it is below the `logprob_threshold`."""
        generator, threshold = self.generator, self.settings.logprob_threshold
        cuts = {
            n: v for n in ("top_p", "top_k", "min_p") if (v := self.sampling.get(n)) is not None
        }
        own = generator.settings
        likelihood = Likelihood(dataclasses.replace(own, temperature=temperature, **cuts))

        def process(ids: Sequence[int], logits: np.ndarray) -> None:
            if self.has_timestamps:
                self._timestamps.restrict(ids[len(window.start) :], logits)
            if threshold is not None:
                likelihood.watch(ids, logits)

        room = max(generator.context - len(window.start), 1)
        most = self.max_tokens
        if most is None:
            most = own.max_new_tokens or own.max_length or room
        # As in transformers, a window that falls back to sampling has one beam.
        sampling: dict[str, Any] = self.sampling | ({"num_beams": 1} if temperature else {})
        text = generator.generate(
            window,
            max_tokens=min(most, room),
            temperature=temperature,
            logits_processor=process,
            **sampling,
        )
        ids = [*window.start, *text.tokens]
        return text, threshold is not None and likelihood.mean(ids) < threshold

    def _is_silent(self, window: EncoderInput) -> bool:
        """The token for no speech comes just before the one that turns timestamps off."""
        threshold, off = self.settings.no_speech_threshold, self.settings.no_timestamps
        if threshold is None or off is None:
            return False
        return bool(np.exp(log_softmax(self.generator.logits(window))[off - 1]) > threshold)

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
